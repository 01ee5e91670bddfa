"""Whatever column shows a failure counts, and no row is lost or made up."""

import csv
import json
import re
import subprocess
import sys

import pytest

from ttft.errors import InputError
from ttft.inputs.prompts import read_prompts
from ttft.inputs.sources import load
from ttft.workload.lengths import Length

SLO = ("--slo", "ttft.p95<500ms")


@pytest.fixture
def saved(tmp_path):
    def write(*lines, name="a.csv", ending="\n"):
        (path := tmp_path / name).write_bytes("".join(line + ending for line in lines).encode())
        return path

    return write


@pytest.mark.parametrize(
    ("heading", "good", "bad"),
    [
        ("finish_reason", "stop", "error"),
        ("finish_reason", "content_filter", "abort"),
        ("Stop reason", "refusal", "client_disconnected"),
        ("choice.done_reason", "token_limit", "Cancelled"),
        ("level", "WARNING", "ERROR"),
        ("state", "Texas", "timed out"),
        ("result", "An error is a kind of mistake", "FAILED"),
        ("timeout", "1", "true"),
        ("is_cancelled", "0", "1"),
        ("upstream_status", "200", "504"),
        ("error.type", "none", "APIConnectionError"),
        ("error,error_type", ",", ",RateLimitError"),
        ("status,outcome", "200,served", "200,timeout"),
        ("ok,success", "true,true", "true,false"),
    ],
)
def test_any_column_may_show_a_failure(saved, heading, good, bad):
    table = load([saved(f"ttft_ms,{heading}", f"250,{good}", f"260,{bad}")]).table
    assert table.ok.tolist() == [True, False]


def test_such_a_column_is_named_with_a_flag_that_silences_it(cli, saved):
    path = saved("ttft_ms,level", *["250,low", "260,critical"] * 40)
    (warning,) = load([path]).warnings
    assert "'level' shows that 40 requests failed" in warning
    assert cli("report", path, *SLO).status == 1
    assert cli("report", path, *SLO, "--column", "request_type=level").status == 1
    assert (
        cli("report", path, *SLO, *re.search(r"(--column) (\S+)\.", warning).groups()).status == 0
    )


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize(
    ("fields", "failed"),
    [
        ({"traceId": "t", "type": "GENERATION", "level": "DEFAULT"}, {"level": "ERROR"}),
        ({"spend": 1, "status": None, "metadata": {}}, {"metadata": {"status": "failure"}}),
    ],
)
def test_naming_a_column_of_an_export_loses_no_failure(tmp_path, suffix, fields, failed):
    good = fields | {
        "startTime": "2026-11-02T09:00:00Z",
        "completionStartTime": "2026-11-02T09:00:00.250Z",
        "endTime": "2026-11-02T09:00:01Z",
    }
    rows, path = [good, good | failed], tmp_path / f"a{suffix}"
    with path.open("w", newline="") as file:
        if suffix == ".jsonl":
            file.write("\n".join(map(json.dumps, rows)))
        else:
            cells = [[json.dumps(cell).strip('"') for cell in row.values()] for row in rows]
            csv.writer(file).writerows([list(good), *cells])
    for renames in ({}, {"request_received_at": "startTime"}):
        assert load([path], renames).table.ok.tolist() == [True, False]


@pytest.mark.parametrize("blank", ["", '""', " "])
def test_a_blank_line_in_a_single_column_is_a_row_with_no_ttft(cli, saved, blank):
    path = saved("ttft_ms", *[blank, blank, "250", "260", "270"] * 20)
    assert load([path]).skipped == {"neither a TTFT nor an error": 40}
    assert cli("report", path, *SLO).status == 1


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\r\n"])
def test_line_endings_and_a_last_blank_line_are_no_rows(saved, ending):
    loaded = load([saved("ttft_ms", "250", "260", "", ending=ending)])
    assert (len(loaded.table), loaded.skipped) == (2, {})


@pytest.mark.parametrize(
    "summaries",
    [[",Average,255"], ["Total (2 requests),,510"], [",Min,250", ",Max,260", ",p95,259"]],
)
def test_a_sheets_summaries_are_left_out_and_said_to_be(saved, summaries):
    rows = ["1,eu,250", "2,us,260"]
    for lines in ([*rows, *summaries], [*summaries, *rows]):
        loaded = load([saved("n,region,ttft_ms", *lines)])
        assert loaded.table["ttft_ms"].tolist() == [250, 260]
        assert loaded.skipped == {"summing up the others": len(summaries)}


@pytest.mark.parametrize("labels", [["low", "max"], ["p49", "p50", "p75"], ["total", "total"]])
def test_a_value_that_only_looks_like_a_summary_is_a_request(saved, labels):
    loaded = load([saved("name,ttft_ms", *(f"{label},250" for label in labels))])
    assert len(loaded.table) == len(labels)


def test_a_row_of_totals_is_never_sent_as_a_prompt(saved):
    def turns(*lines):
        jobs = read_prompts(saved(*lines), Length.parse("200", ""), False, 1)
        return [(job.turns[0].text, job.turns[0].output_tokens) for job in jobs]

    with pytest.raises(InputError, match="line 4: the row 'Total' sums up the others"):
        turns("prompt,max_tokens", "Why?,10", "How?,20", "Total,30")
    assert turns("task,prompt,max_tokens", "sum,Add 2 and 3,n/a") == [("Add 2 and 3", 200)]


def test_ctrl_c_that_a_loading_module_turns_into_another_error():
    script = (
        "import sys\n"
        "def interrupt(event, details):\n"
        "    if event == 'import' and details[0] == 'typer':\n"
        "        raise ImportError('initialization failed') from KeyboardInterrupt()\n"
        "sys.addaudithook(interrupt)\n"
        "from ttft.cli.main import main\n"
        "main()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


@pytest.mark.parametrize(("blanks", "skipped"), [(3, 0), (30, 30)])
def test_a_few_blank_lines_at_the_end_are_no_rows(saved, blanks, skipped):
    assert load([saved("ttft_ms", "250", "260", *[""] * blanks)]).skipped.total() == skipped


def test_an_outage_does_not_pass_for_want_of_a_success_to_compare_it_with(cli, saved):
    path = saved("ttft_ms,status", *["20,RESOURCE_EXHAUSTED"] * 100)
    assert cli("report", path, "--json").json["failed"] == 100
    path = saved("ttft_ms,status", *["20,0"] * 100)
    doubted = cli("report", path, *SLO)
    assert doubted.status == 1 and "--column tag:status=status" in doubted.words
    assert cli("report", path, *SLO, "--column", "tag:status=status").status == 0


def test_a_databases_null_is_no_error(cli, saved):
    assert cli("report", saved("ttft_ms,error", *["20,\\N"] * 100), *SLO).status == 0


def test_empty_and_blank_answers_are_not_all_well(cli, saved):
    def records(*kinds):
        shared = {"type": "request", "version": 1, "headers_ms": 1, "e2e_ms": 9}
        lines = [{"id": str(n), "due_at": n, **shared, **kind} for n, kind in enumerate(kinds * 20)]
        return saved(*map(json.dumps, lines), name="a.jsonl")

    answered, blank, empty = {"ttft_ms": 5, "ttfv_ms": 5}, {"ttft_ms": 5}, {}
    assert cli("report", records(answered), "--slo", "errors<1%").status == 0
    assert cli("report", records(answered, empty), "--slo", "errors<1%").status == 1
    diagnosis = cli("diagnose", records(answered, blank), "--json").json
    assert diagnosis["meets_target"] is None and "20 of 40 answers" in diagnosis["verdict"]
