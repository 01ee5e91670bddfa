"""What the charts plot, against the records, and the order in which a report tells things."""

import gzip
import json
import math
import statistics
from pathlib import Path

import pytest

from tests.support.charts import assert_doctor_charts_agree, charts_in
from ttft.diagnose.summary import summarise
from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.verdicts.traffic import diagnose_traffic
from ttft.inputs.sources import load
from ttft.render import blocks
from ttft.render.bench import bench_report
from ttft.render.charts import Mark
from ttft.render.prose import pieces_of
from ttft.render.traffic import traffic_report

TESTS = Path(__file__).parents[1]
EXAMINED = sorted((TESTS / "diagnose/examined").iterdir())
FAILED = math.inf


@pytest.mark.parametrize("path", EXAMINED, ids=lambda path: path.name)
def test_the_doctor_plots_what_was_recorded(path):
    assert_doctor_charts_agree(path)


def write_sweep(path, waits_ms, swept="rate", slo=None):
    """`waits_ms` has each step's value, and the waits of its requests."""
    stored = gzip.decompress((TESTS / "released/stored/sweep.jsonl.gz").read_bytes())
    info = json.loads(stored.splitlines()[-1]) | {"swept": swept, "slo": slo, "workload": {}}
    info["steps"] = [{"label": f"{swept}={value}", "value": value} for value in waits_ms]
    lines = [info]
    for value, waits in waits_ms.items():
        for wait_ms in waits:
            number = len(lines)
            record = {"type": "request", "version": 1, "id": str(number), "due_at": number}
            record["step"] = f"{swept}={value}"
            if wait_ms == FAILED:
                record["failure"] = {"kind": "rate-limit", "message": "Too many requests."}
            else:
                record |= {"ttft_ms": wait_ms + number % 3, "e2e_ms": wait_ms + 100}
            lines.append(record)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


SWEEPS = {
    "a knee": ({8: [3000] * 30, 1: [100] * 30, 2: [110] * 30, 4: [900] * 30}, 4, "rises at 4 req"),
    "flat": ({1: [100] * 30, 2: [98] * 30, 4: [104] * 30}, None, "does not rise between 1 and 4"),
    "gentle": ({1: [100] * 30, 4: [135] * 30}, None, "rises only a little"),
    "one slow step": ({1: [100] * 30, 2: [400] * 30, 4: [100] * 30}, None, "does not rise"),
    "one slow request": ({1: [100] * 12, 2: [100] * 11 + [900]}, None, "does not rise"),
    "the tail": ({1: [100] * 80, 2: [100, 100, 100, 900] * 20}, 2, "p95 is 90"),
    "few requests": ({1: [100] * 2, 2: [400] * 2}, 2, "too few requests to be sure"),
    "failures": ({1: [100] * 30, 2: [FAILED] * 30}, 2, "first fail at 2 requests a second: 30 of"),
    "one step": ({1: [100] * 30}, None, "Too few steps"),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_names_the_load_at_which_the_wait_rises(cli, tmp_path, name):
    waits_ms, rises_at, words = SWEEPS[name]
    path = write_sweep(tmp_path / "sweep.jsonl", waits_ms)
    result = cli("report", path, "--json").json
    assert result["rises_at"] == rises_at and words in result["verdict"]
    assert result["verdict"] in cli("report", path).words


@pytest.mark.parametrize("swept", ["rate", "concurrency", "input-tokens"])
def test_a_missed_slo_comes_first_and_failed_steps_stay_on_the_chart(tmp_path, swept):
    waits_ms = {1: [100] * 20, 2: [900] * 19 + [FAILED], 4: [FAILED] * 20}
    path = write_sweep(tmp_path / "sweep.jsonl", waits_ms, swept, slo="ttft.p50<500ms")
    report = bench_report(summarise(load([path])))
    headline = next(block for block in report.blocks if isinstance(block, blocks.Headline))
    assert headline.text.startswith("SLO missed") and headline.tone is blocks.Tone.BAD
    assert f"{swept}=2, {swept}=4" in headline.text
    (crosses,) = [plot for plot in charts_in(report)[0].plots if plot.mark is Mark.CROSSES]
    assert crosses.xs == [2, 4] and crosses.labels == ["1 of 20 failed", "20 of 20 failed"]


def test_groups_open_on_the_slow_one_and_keep_their_own_charts(tmp_path):
    rows = [f"{number},{'50,big' if number % 4 else '2000,small'}" for number in range(1, 121)]
    (tmp_path / "waits.csv").write_text("\n".join(["timestamp,ttft_ms,model", *rows]))
    diagnosis = diagnose_traffic(load([tmp_path / "waits.csv"]), Assumptions(), by="model")
    report = traffic_report(diagnosis, "waits.csv")
    assert report.subject == "model small: 30 requests"
    shown = []
    for block in report.blocks:
        if isinstance(block, blocks.Headline):
            shown.append(block.text.split(" at p50")[0].split("takes ")[1])
        elif isinstance(block, blocks.Charts):
            shown.append(statistics.median(block.build()[0].plots[0].ys))
    assert shown == ["2.00 s", 2000, "50 ms", 50]
    assert diagnosis.to_json()["wait_ms"]["p50"] == 50  # The JSON still describes the largest.


@pytest.mark.parametrize(
    ("sentence", "code"),
    [("Run `a -b` or `c`.", ["a -b", "c"]), ("One ` alone", []), ("A ```fence``` stays", [])],
)
def test_only_a_pair_of_backticks_marks_code(sentence, code):
    pieces = pieces_of(sentence)
    assert [each.text for each in pieces if each.is_code] == code
    assert "".join(f"`{text}`" if is_code else text for text, is_code in pieces) == sentence
