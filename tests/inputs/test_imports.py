import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import duckdb
import numpy as np
import pytest

from tests.support import traffic
from ttft.inputs.formats import own
from ttft.record.record import MARKS

START_S = 1_780_000_000
OFFSETS_MS = (0, 10, 190, 200, 230, 1150, 1530, 1620, 4820)
SPELLINGS = {
    "seconds": lambda s: f"{s:.3f}",
    "ms": lambda s: str(round(s * 1e3)),
    "µs": lambda s: str(round(s * 1e6)),
    "ns": lambda s: f"{round(s * 1e6)}000",
    "iso": lambda s: datetime.fromtimestamp(s, UTC).isoformat().replace("+00:00", "Z"),
    "zoned": lambda s: datetime.fromtimestamp(
        s, timezone(timedelta(hours=round(s * 1e3) % 7))
    ).isoformat(),
    "german": lambda s: f"{datetime.fromtimestamp(s, UTC):%d.%m.%Y %H:%M:%S,%f}",
    "american": lambda s: f"{datetime.fromtimestamp(s, UTC):%m/%d/%Y %I:%M:%S.%f %p}",
    "comma": lambda s: f"{s:.3f}".replace(".", ","),
}


def marks_rows(spell=float):
    return [
        {
            name: spell(START_S + 60 * row + ms / 1000)
            for name, ms in zip(MARKS, OFFSETS_MS, strict=True)
        }
        | {"prompt_tokens": 4808, "output_tokens": 101, "region": "eu"}
        for row in range(3)
    ]


def as_csv(found, delimiter=";"):
    return "".join(
        delimiter.join(map(str, row)) + "\r\n" for row in (found[0], *map(dict.values, found))
    )


def check(found):
    assert len(found) == 3 and found[1]["due_at"] == START_S + 60
    wanted = {"ttft_ms": 1620, "server_queue_ms": 920, "server_prefill_ms": 380, "network_ms": 120}
    wanted |= {"stage:retrieval": 180, "application_ms": 20, "itl_ms": 32, "input_tokens": 4808}
    assert {name: found[2][name] for name in wanted} == pytest.approx(wanted, abs=0.01)
    assert found[0]["region"] == "eu"


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spreadsheet_of_marks_reads_however_it_spells_time(rows, tmp_path, spelling):
    table = (
        as_csv(marks_rows(SPELLINGS[spelling]))
        .replace("4808", "4.808")
        .replace("region", " Region ")
    )
    (tmp_path / "it's [1].csv").write_text(f"Latency; May\r\n\r\n{table};;;\r\n", "utf-16")
    check(rows("it's [1].csv"))


def test_json_parquet_gzip_folders_and_our_own_exports(cli, rows, tmp_path):
    found = marks_rows()
    nested = [{"marks": {name: row.pop(name) for name in MARKS}, **row} for row in marks_rows()]
    (tmp_path / "array.json").write_text(json.dumps(nested, indent=1), "utf-8-sig")
    (tmp_path / "plain.json").write_text(json.dumps(nested))
    (folder := tmp_path / "logs").mkdir()
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(json.dumps(found[2]).encode()))
    (folder / "b.csv").write_text(as_csv(found[:2], ","))
    (folder / "settings.json").write_text("{}")
    typed = ", ".join(f"to_timestamp(marks.{name}) AS {name}" for name in MARKS)
    duckdb.sql(f"SELECT {typed}, * EXCLUDE marks FROM 'plain.json'").write_parquet("typed.parquet")
    for kind in ("csv", "jsonl", "parquet"):
        cli("export", "array.json", "--to", kind, "--out", f"again.{kind}")
    for name in (
        "array.json",
        "logs",
        "typed.parquet",
        "again.csv",
        "again.jsonl",
        "again.parquet",
    ):
        check(rows(name))
    assert cli("report", "logs", "logs/b.csv", "array.json", "--json").json["requests"] == 6
    assert cli("compare", "logs", "array.json", "--json").json["verdict"] == "not distinguishable"


def test_impossible_rows_are_counted_and_named(cli, tmp_path):
    found = [row | {"id": f"r{n}", "error": ""} for n, row in enumerate(marks_rows() * 2)]
    found[0] |= dict.fromkeys(MARKS, START_S)
    found[1]["inference_started_at"] -= 5
    found[2]["prompt_ready_at"] = "soon"
    found[3] |= {"first_token_received_at": "", "error": "timeout"}
    (tmp_path / "a.csv").write_text(as_csv(found))
    result = cli("report", "a.csv", "--json").json
    assert (result["requests"], result["failed"], sum(result["skipped"].values())) == (3, 1, 3)
    for reason in (
        "zero or less: r0",
        "before inference_queued_at): r1",
        "unreadable prompt_ready_at: r2",
    ):
        assert reason in " ".join(result["warnings"])


def test_other_column_names_are_mapped_and_a_lack_is_named(cli, tmp_path):
    (tmp_path / "a.csv").write_text('wait,size\n0.25,"1,200"\n0.75,900\n')
    assert "Its columns are: wait, size" in cli("diagnose", "a.csv").words
    assert "no column 'wiat'" in cli("diagnose", "a.csv", "--column", "ttft_s=wiat").words
    flags = ("--column", "ttft_s=wait", "--column", "input_tokens=size", "--to", "jsonl")
    first = json.loads(cli("export", "a.csv", *flags).out.splitlines()[0])
    assert (first["ttft_ms"], first["input_tokens"], first["due_at"]) == (250, 1200, None)
    (tmp_path / "b.csv").write_text("TTFT\n0.25\n0.75\n")
    result = cli("diagnose", "b.csv", "--json", "--html", "b.html").json
    assert result["wait_ms"]["p50"] == 500 and "read as seconds" in result["warnings"][0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PAR1 cut", "can't be read as a table"),
        (b"PK\3\4\0", "Save a spreadsheet as CSV"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b"ttft_ms\n", "no rows"),
        (b"ttft_ms\n0\n", "No row can be used"),
        (b'{"num_prompts": 5, "mean_ttft_ms": 3}', "--save-detailed"),
        (b'{"ttfts": [1, 2], "errors": [""]}', "not as vllm bench serve writes it"),
        (b'{"benchmarks": [{"requests": {"successful": []}}]}', "only GuideLLM's summaries"),
        (b'{"resourceSpans": []}', "no span of a model call"),
    ],
)
def test_a_file_that_cannot_be_used_gets_one_message(cli, tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    outcome = cli("diagnose", "file")
    assert outcome.status == 2 and message in outcome.words


def test_other_load_testers_results(rows, tmp_path):
    def metrics(**values):
        return {
            name: {"value": v, "unit": "ms" if v == 250 else "tokens"} for name, v in values.items()
        }

    vllm = {"ttfts": [0.25, 0.0, 0.0], "input_lens": [7] * 3, "errors": ["", "", "Traceback"]}
    aiperf = [
        {
            "metadata": {"x_request_id": "a", "timestamp_ns": 1e18},
            "metrics": metrics(ttft=250, input_sequence_length=7),
        },
        {"metadata": {"request_start_ns": 2e18}, "metrics": {}, "error": {"code": 429}},
        {
            "metadata": {"request_start_ns": 1, "benchmark_phase": "warmup"},
            "metrics": metrics(time_to_first_token=250),
        },
    ]
    good = {"request_start_time": 1e9, "time_to_first_token_ms": 250, "prompt_tokens": 7}
    guidellm = {
        "benchmarks": [{"requests": {"successful": [good], "errored": [{}], "incomplete": [{}]}}]
    }
    for documents in ([vllm], aiperf, [guidellm]):
        (tmp_path / "result").write_text("\n".join(map(json.dumps, documents)))
        found = [(row["ok"], row["ttft_ms"], row["input_tokens"]) for row in rows("result")]
        assert found[0] == (True, 250, 7) and [row[:2] for row in found[1:]] == [(False, None)]


def test_otlp_of_a_framework_inside_a_long_running_program(cli, rows, tmp_path):
    def span(name, parent, start_ms, end_ms, kind=None, **more):
        times = (str((START_S * 1000 + ms) * 10**6) for ms in (start_ms, end_ms))
        attributes = [{"key": "openinference.span.kind", "value": {"stringValue": kind}}] * bool(
            kind
        )
        fields = {"traceId": "t", "spanId": name, "parentSpanId": parent, "name": name, **more}
        return fields | {
            "startTimeUnixNano": next(times),
            "endTimeUnixNano": next(times),
            "attributes": attributes,
        }

    spans = [
        span("main", "", -40_000, 10_000),
        span("chain", "main", 0, 2000, "CHAIN"),
        span("parallel", "chain", 0, 410, "CHAIN"),
        span("VectorStore", "parallel", 5, 405, "RETRIEVER"),
        span("format", "chain", 410, 500, "CHAIN"),
        span("ChatModel", "chain", 500, 2000, "LLM"),
    ]

    def write():
        (tmp_path / "otlp.json").write_text(
            json.dumps([{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}])
        )

    write()
    outcome = cli("diagnose", "otlp.json")
    assert (
        outcome.status == 2
        and "no first-token time" in outcome.words
        and "400 ms of it" in outcome.words
    )
    spans[-1]["events"] = [
        {"name": "new_token", "timeUnixNano": str((START_S * 1000 + 900) * 10**6)}
    ]
    write()
    (row,) = rows("otlp.json")
    assert (row["ttft_ms"], row["stage:retrieval"], row["stage:format"]) == (900, 400, 90)


def test_a_tables_text_stays_text(cli, tmp_path):
    columns = traffic.simulate(traffic.World(requests=300, far_region_ms=900), 0)
    columns["region"] = [name.replace("ap", "=<img src=x>\x1b[2J") for name in columns["region"]]
    traffic.write_jsonl(tmp_path / "a.jsonl", columns)
    terminal = cli("diagnose", "a.jsonl", "--html", "page.html").out
    assert "=<img src=x>" in terminal and "\x1b" not in terminal
    assert "<img src=x>" not in (tmp_path / "page.html").read_text()
    assert ",'=<img" in cli("export", "a.jsonl", "--to", "csv").out


def test_large_files_take_quicker_paths_to_the_same_rows(cli, tmp_path, monkeypatch):
    columns = traffic.simulate(traffic.World(requests=4000), 0)
    path = traffic.write_jsonl(tmp_path / "large.jsonl", columns)
    path.write_text(path.read_text() + json.dumps(marks_rows()[0] | {"error": "timeout"}))
    result = cli("report", path, "--json").json
    assert (result["requests"], result["failed"]) == (4001, 1)
    assert result["ttft_ms"]["p50"] == pytest.approx(np.median(traffic.ttft_ms(columns)), abs=0.1)

    lines = (Path(__file__).parents[1] / "record/format-1/bench.jsonl").read_text().splitlines(True)
    (tmp_path / "own.jsonl").write_text("".join([*lines[:3], *lines[3:-1] * 200, lines[-1]]))
    alone = cli("report", "own.jsonl", "--json").json
    monkeypatch.setattr(own, "BYTES_A_PROCESS", 1000)
    monkeypatch.setattr(own, "ProcessPoolExecutor", ThreadPoolExecutor)  # pytest has threads.
    assert cli("report", "own.jsonl", "--json").json == alone and alone["requests"] > 3000
