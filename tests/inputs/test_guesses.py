"""No gate passes on a guess, on rows left out, or on failures read as successes."""

import gzip
import json
import os
import re
import shlex
import subprocess
import sys
import threading

import numpy as np
import pytest

from ttft.inputs.logged import read_logged
from ttft.inputs.sources import load
from ttft.inputs.text import read_text

SLO = ("--slo", "ttft.p95<500ms")


@pytest.fixture
def sheet(tmp_path):
    def write(header, *rows, repeats=40):
        (path := tmp_path / "a.csv").write_text("\n".join([header, *rows * repeats]) + "\n")
        return path

    return write


@pytest.mark.parametrize(
    ("header", "row", "ttft_ms"),
    [
        ("start,completionStartTime,ttft", "2026-11-02T09:00:00Z,2026-11-02T09:00:30Z,30", 30_000),
        ("startTime,endTime,latency,ttft", "1780000000,1780000034,34,30", 30_000),
        ("startTime,endTime,latency,ttft", "1780000000,1780000000.4,400,8", 8),
        ("ttft,e2e_ms", "8,400", 8),
        ("ttft,queue_ms", "30,25000", 30_000),
        ("ttft,latency", "0.25,31", 250),
        ("ttft", "1200", 1200),
        ("ttft", "12 ms", 12),
        ("ttft", "900000000", 900),
        ("ttft_ms,latency", "250,400", 250),
        ("request_received_at,first_token_received_at", "45000.2,45000.3", 100),
        ("request_received_at,first_token_received_at", "46023.5,46023.50000289352", 250),
        ("request_received_at,first_token_received_at", "52000,53200", 1200),
        ("request_received_at,first_token_received_at", "45000000000000,45000900000000", 900),
    ],
)
def test_the_rest_of_the_row_settles_a_unit(cli, sheet, header, row, ttft_ms):
    path = sheet(header, row)
    assert load([path]).table["ttft_ms"][0] == pytest.approx(ttft_ms, abs=0.01)
    assert cli("report", path, "--slo", "ttft.p95<60s").status == 0


@pytest.mark.parametrize(
    ("header", "row"),
    [("Time to first token", "30"), ("request_received_at,first_token_received_at", "9000,9030")],
)
def test_a_guessed_unit_is_in_the_verdict_and_passes_no_gate(cli, sheet, header, row):
    path = sheet(header, row)
    verdict = cli("diagnose", path, "--json").json["verdict"]
    assert "30 ms at p50" in verdict and "read as milliseconds, which is a guess" in verdict
    gate = cli("report", path, *SLO)
    assert gate.status == 1 and "only guessed to be in milliseconds" in gate.words
    assert "Goodput is -" not in gate.words
    assert cli("compare", path, path, "--fail-if-worse", "10%").status == 1
    as_ms, as_s = map(shlex.split, re.findall(r"--column (?:'.*?'|[\w=]+)", verdict))
    assert cli("report", path, *SLO, *as_ms).status == 0
    assert cli("compare", path, path, "--fail-if-worse", "10%", *as_ms).status == 0
    assert cli("diagnose", path, "--json", *as_s).json["wait_ms"]["p50"] == 30_000


def test_a_guess_about_the_end_stops_only_a_gate_on_more_than_ttft(cli, sheet):
    assert cli("report", sheet("ttft_ms,latency", "250,400"), "--slo", "e2e.p95<1s").status == 1


def test_times_cut_to_minutes_and_seconds_are_never_read_as_hours(cli, sheet):
    outcome = cli("report", sheet("request_received_at,first_token_received_at", "00:07.3,00:07.6"))
    assert outcome.status == 2 and "line 2: '00:07.3'" in outcome.words
    table = load([sheet("timestamp,ttft_ms", "00:07.3,250")]).table
    assert table["ttft_ms"][0] == 250 and np.isnan(table.due_at).all()


@pytest.mark.parametrize(
    ("heading", "good", "bad"),
    [
        ("status", "200 OK", "500 Internal Server Error"),
        ("status", "HTTP/1.1 200", "HTTP/1.1 429"),
        ("status", "2.00E+02", "5.00E+02"),
        ("status", "200", "0"),
        ("status", "", "Too Many Requests"),
        ("status", "STATUS_CODE_OK", "STATUS_CODE_ERROR"),
        ("status", "completed", "incomplete"),
        ("status", "ok", "crashed"),
        ("success", "yes", "FAILED"),
        ("success", "1", "0"),
        ("status,status_code", "done,200", "done,503"),
        ("error_message", "", "connection lost"),
        ("error_code", "200", "502"),
        ("failed", "False", "True"),
    ],
)
def test_a_failed_row_is_a_failure(sheet, heading, good, bad):
    table = load([sheet(f"ttft_ms,{heading}", f"250,{good}", f"260,{bad}", repeats=1)]).table
    assert table.ok.tolist() == [True, False]


@pytest.mark.parametrize("row", ["?,9,500", "-1,-1,500", "1e12,9,500", "timeout,9,", "inf,9,"])
def test_a_failure_stays_one_whatever_its_figures(cli, sheet, row):
    result = cli("report", sheet("ttft_ms,input_tokens,status", "250,9,200", row), "--json").json
    assert (result["requests"], result["failed"], result["skipped"]) == (80, 40, {})


def test_rows_left_out_fail_a_gate_if_they_could_turn_it(cli, sheet):
    path = sheet("id,ttft_ms", *["a,250"] * 9, "b,", repeats=10)
    assert "leaves out 10 unusable rows" in cli("diagnose", path, "--json").json["verdict"]
    outcome = cli("report", path, *SLO)
    assert outcome.status == 1 and "could turn on the 10 rows left out" in outcome.words
    assert cli("report", path, "--slo", "ttft.p50<500ms").status == 0
    assert cli("report", path, "--slo", "ttft.p50<500ms,errors<5%").status == 1


def test_a_row_of_totals_is_no_request(sheet):
    loaded = load([sheet("id,ttft_ms,status", "a,250,200", "b,90,500", "Total,340,700", repeats=1)])
    assert loaded.table.ok.tolist() == [True, False]
    assert loaded.skipped == {"summing up the others": 1}


def test_half_a_surrogate_pair_in_a_body_can_be_sent(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(r'{"model": "m", "prompt": "caf\u00e9 \ud83d"}')
    assert next(read_logged(path)).body == {"model": "m", "prompt": "café ?"}


def test_a_damaged_file_in_a_folder_fails_a_gate(cli, sheet, tmp_path):
    packed = gzip.compress(sheet("ttft_ms", "250").read_bytes())
    (tmp_path / "b.csv.gz").write_bytes(packed[:-12])
    outcome = cli("report", tmp_path, *SLO)
    assert outcome.status == 1 and "SLO missed: b.csv.gz is damaged" in outcome.words


def test_a_pipe_loses_no_row(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    writer = threading.Thread(target=path.write_text, args=["ttft_ms\n" + "250\n" * 100_000])
    writer.start()
    assert len(load([path]).table) == 100_000
    writer.join()


@pytest.mark.parametrize("word", ["Zürich", "東京", "Москва", "ok 🙂"])
@pytest.mark.parametrize("form", ["250,{}\n", '{{"ttft_ms": 250, "region": "{}"}}\n'])
@pytest.mark.parametrize("lines", [1, 30])
def test_a_torn_character_garbles_no_other_line(tmp_path, word, form, lines):
    line = form.format(word)
    torn = form.format("東").encode().replace("東".encode(), "東".encode()[:2])
    (path := tmp_path / "a").write_bytes(line.encode() * lines + torn + line.encode())
    assert read_text(path).count(line) == lines + 1


@pytest.mark.parametrize("wrapping", ["```json\n{}\n```\n", "// From Monday\n{}\n"])
def test_another_tools_results_are_recognised_behind_a_comment(tmp_path, wrapping):
    result = {"request_rate": "inf", "ttfts": [0.05], "itls": [[0.1]]}
    (path := tmp_path / "a.json").write_text(wrapping.format(json.dumps(result)))
    assert load([path]).table["ttft_ms"].tolist() == [50]


def test_ctrl_c_while_the_commands_load_gets_one_message():
    script = (
        "import signal, sys\n"
        "sys.addaudithook(lambda event, details: event == 'import' and details[0] == 'typer'"
        " and signal.raise_signal(signal.SIGINT))\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from ttft.cli.main import main\n"
        "main()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")
