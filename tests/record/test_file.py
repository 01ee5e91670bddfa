import codecs
import csv
import gzip
import io
from pathlib import Path

import duckdb
import pytest

from ttft.errors import InputError
from ttft.inputs.records import read_run
from ttft.record.file import RecordWriter
from ttft.record.record import Failure, FailureKind, Record, ServerTimings

RECORDS = [
    Record(
        id="a", due_at=1.5, ttft_ms=0.5, cached_tokens=0, token_gaps_ms=[10, 30], output_tokens=5
    ),
    Record(id="b", due_at=2.0, model="=cmd()\n", server=ServerTimings(queue_ms=3.0)),
    Record(id="c", due_at=3.0, failure=Failure(FailureKind.CUT, "@cut, é")),
]


@pytest.fixture
def path(tmp_path):
    with RecordWriter(tmp_path / "run.jsonl") as writer:
        for record in RECORDS:
            writer.write(record)
    return writer.path


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data,
        lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data.decode().encode("utf-16"),
        gzip.compress,
    ],
)
def test_records_come_back_whole(path, resave):
    path.write_bytes(resave(path.read_bytes()))
    run = read_run(path)
    assert (run.records, run.warnings) == (RECORDS, [])


def test_a_last_line_torn_anywhere_is_skipped_with_a_warning(path):
    data = path.read_bytes()
    for cut in range(data.rindex(b'{"type"') + 1, len(data) - 1):
        path.write_bytes(data[:cut])
        run = read_run(path)
        assert run.records == RECORDS[:2] and "line 3" in run.warnings[0]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("\n", "\nnotes\n", 1), "line 2: not valid JSON"),
        (lambda text: text.replace('"version":1', '"version":2'), "Upgrade ttft"),
        (lambda text: '{"prompt": "hi"}', "line 1: not a ttft record"),
        (lambda text: "[" * 100_000, "no ttft records"),
        (lambda text: "", "no ttft records"),
    ],
)
def test_a_bad_file_names_the_cause(path, edit, message):
    path.write_text(edit(path.read_text()))
    with pytest.raises(InputError, match=message):
        read_run(path)


def test_an_earlier_run_is_moved_aside_not_lost(path):
    with RecordWriter(path) as writer:
        assert read_run(writer.moved_to).records == RECORDS


def test_every_format_exports_the_same_rows(cli, rows, path):
    found = rows(path)
    assert (found[0]["ttft_ms"], found[0]["cached_tokens"], found[0]["itl_ms"]) == (0.5, 0, 10)
    assert (found[1]["cached_tokens"], found[1]["server_queue_ms"], found[2]["ok"]) == (
        None,
        3,
        False,
    )
    cli("export", path, "--to", "parquet", "--out", "run.parquet")
    assert duckdb.read_parquet("run.parquet").fetchall() == [tuple(row.values()) for row in found]
    cells = list(csv.DictReader(io.StringIO(cli("export", path, "--to", "csv").out)))
    assert (cells[1]["model"], cells[2]["failure_message"]) == ("'=cmd() ", "'@cut, é")
    assert cli("export", path, "--to", "csv", "--out", path).status == 2


@pytest.mark.parametrize("name", ["bench", "doctor"])
def test_files_of_format_1_still_open(cli, name):
    """These were written by the first release. Never regenerate them."""
    path = Path(__file__).with_name("format-1") / f"{name}.jsonl"
    result = cli("report", path, "--json").json
    assert result["requests"] == path.read_text().count('"request"') - path.read_text().count(
        '"warmup":true'
    )
    assert result["ttft_ms"]["p50"] > 0
    assert name == "bench" or result["findings"][0]["cause"] == "no-prefix-cache"
