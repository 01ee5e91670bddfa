"""Every command counts every wait, and they all agree with a plain reckoning."""

import html
import math
import random
import re
from collections import Counter
from typing import NamedTuple

import msgspec
import pytest

from tests.support.live_page import recent_turns
from ttft.record.record import Failure, FailureKind, Fingerprint, Record, Traits
from ttft.render.proxy import examined
from ttft.units import duration

START_AT = 1_800_000_000
FATES = ["answered", "left midway", "failed", "gave up", "gave up, untimed", "gave up in thought"]


class Call(NamedTuple):
    """What its user met."""

    wait_ms: float
    whole_ms: float
    failure: str | None = None


def one_try(fate, ms):
    """The record's fields, and what a user meets who tries only once."""
    abandoned = Call(math.inf, math.inf, "abandoned")
    token = {"ttft_ms": ms, "ttfv_ms": ms}
    return {
        "answered": (token | {"e2e_ms": ms + 100}, Call(ms, ms + 100)),
        "left midway": (token | {"hung_up": True, "waited_ms": ms + 900}, Call(ms, ms + 900)),
        "failed": (
            {"failure": Failure(FailureKind.OVERLOADED, "HTTP 503."), "e2e_ms": ms},
            Call(math.inf, math.inf, "overloaded"),
        ),
        "gave up": ({"hung_up": True, "waited_ms": ms}, abandoned),
        "gave up, untimed": ({"hung_up": True}, abandoned),
        "gave up in thought": (
            {"hung_up": True, "ttft_ms": 5, "reasoning_events": 3, "waited_ms": ms},
            abandoned,
        ),
    }[fate]


def traffic(seed):
    """Records as a proxy writes them, and the calls behind them."""
    rng = random.Random(seed)
    trouble = rng.choice([0.005, 0.03, 0.2, 1])
    weights = [1, *(trouble * rng.random() for _ in FATES[1:])]
    retry_share = rng.choice([0, 0.5, 1])
    has_retry_header = rng.random() < 0.5
    records, calls = [], []
    for number in range(rng.randint(20, 150)):
        prompt = [Fingerprint("messages[0]", 100, f"{number:08x}", "user")]
        for attempt in range(3):
            fate = rng.choices(FATES, weights)[0] if number else "answered"
            fields, call = one_try(fate, rng.randint(20, 900))
            records.append(
                Record(
                    id=f"{number}-{attempt}",
                    due_at=START_AT + number / 2 + 2 * attempt,
                    traits=Traits(attempt=attempt if has_retry_header else None),
                    fingerprints=prompt,
                    **fields,
                )
            )
            if not call.failure or rng.random() >= retry_share:
                break
        earlier_ms = 2000 * attempt
        calls.append(Call(call.wait_ms + earlier_ms, call.whole_ms + earlier_ms, call.failure))
    rng.shuffle(records)
    return records, calls


def percentile(values, percent):
    """None among failures."""
    ordered = sorted(values)
    rank, hundredths = divmod(percent * (len(ordered) - 1), 100)
    low, high = ordered[rank], ordered[rank + 1 if hundredths else rank]
    return None if math.isinf(high) else low + (high - low) * hundredths / 100


def write(path, records):
    path.write_bytes(msgspec.json.Encoder().encode_lines(records))
    return path


def answered(waits_ms):
    return [
        Record(id=str(number), due_at=START_AT + number, ttft_ms=ms, e2e_ms=ms + 10)
        for number, ms in enumerate(waits_ms)
    ]


def says_percentile(text, pattern, expected_ms):
    """A page rounds, and a value halfway may go either way."""
    near_ms = [math.inf] if expected_ms is None else [expected_ms - 0.06, expected_ms + 0.06]
    return any(pattern.format(duration(ms)) in text for ms in near_ms)


def text_of(path):
    body = path.read_text()
    return html.unescape(" ".join(re.findall(r">([^<>]{1,400})</", body)))


@pytest.mark.parametrize("seed", range(24))
def test_all_agree_on_any_mix_of_fates(cli, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("ttft.render.html.plotly_script", lambda: "")  # Megabytes a page.
    records, calls = traffic(seed)
    path = write(tmp_path / "calls.jsonl", records)
    failures = Counter(call.failure for call in calls if call.failure)
    counts = {"requests": len(calls), "failed": failures.total()}
    waits_ms = {f"p{p}": percentile([call.wait_ms for call in calls], p) for p in (50, 95, 99)}

    slo = "ttft.p95<880ms,errors<4%"
    reported = cli("report", path, "--json", "--slo", slo, "--html", "report.html")
    report = reported.json
    diagnosis = cli("diagnose", path, "--json", "--html", "diagnosis.html").json
    comparison = cli("compare", path, path, "--json").json
    for told in (report, diagnosis, comparison["before"], comparison["after"]):
        assert {name: told[name] for name in counts} == counts
    assert report["failures"] == failures
    for name, ms in waits_ms.items():
        compared = comparison["ttft_ms"][name]
        told = [report["ttft_ms"][name], report["ttfv_ms"][name], diagnosis["wait_ms"][name]]
        assert [*told, compared["before"], compared["after"]] == pytest.approx([ms] * 5, abs=0.06)
    whole_ms = percentile([call.whole_ms for call in calls], 95)
    assert report["e2e_ms"]["p95"] == pytest.approx(whole_ms, abs=0.06)

    is_met = (waits_ms["p95"] or math.inf) <= 880 and counts["failed"] <= 0.04 * len(calls)
    assert (report["slo"]["met"], reported.status) == (is_met, 0 if is_met else 1)
    good_share = sum(call.wait_ms <= 880 for call in calls) / len(calls)
    assert report["slo"]["good_share"] == pytest.approx(good_share, abs=1e-4)

    page = text_of(tmp_path / "report.html")
    assert f"{len(calls)} requests, {counts['failed']} failed" in page
    if waits_ms["p50"] is None:
        assert "The typical request never gets a first token." in page
    else:
        assert says_percentile(page, "TTFT is {} at p50", waits_ms["p50"])
        if waits_ms["p95"] is None:
            assert "too many requests fail to give a p95" in page
        else:
            assert says_percentile(page, "and {} at p95", waits_ms["p95"])
    for page in (
        text_of(tmp_path / "diagnosis.html"),
        examined(recent_turns(records)).headline.text,
    ):
        assert (f"{counts['failed']} of {len(calls)} requests failed" in page) == bool(failures)
        if waits_ms["p50"] is None:
            assert "never gets a first token" in page
        elif waits_ms["p95"] is None:
            assert "more than 5% of requests never get one" in page
        else:
            assert says_percentile(page, "takes {} at p50", waits_ms["p50"])
            assert says_percentile(page, "and {} at p95", waits_ms["p95"])


@pytest.mark.parametrize(
    ("fields", "slo", "status"),
    [
        ({"hung_up": True}, "ttft.p95<10s,errors<50%", 1),
        ({"hung_up": True, "ttft_ms": 20}, "e2e.p95<10s", 1),
        ({"hung_up": True, "ttft_ms": 20, "waited_ms": 5000}, "e2e.p95<1s", 1),
        ({"hung_up": True, "ttft_ms": 20, "waited_ms": 5000}, "ttft.p95<1s", 0),
        ({}, "ttft.p95<1s", 1),
        ({}, "ttft.p50<1s", 0),
        ({"e2e_ms": 5000}, "ttft.p95<1s", 1),
        ({"e2e_ms": 50}, "ttft.p95<1s", 0),
    ],
)
def test_no_gate_passes_on_a_wait_that_is_unknown(cli, tmp_path, fields, slo, status):
    others = [Record(id=f"x{number}", due_at=START_AT + number, **fields) for number in range(40)]
    path = write(tmp_path / "calls.jsonl", answered([20] * 60) + others)
    assert cli("report", path, "--slo", slo).status == status


def test_a_group_that_was_never_answered_is_named(cli, tmp_path):
    lost = [Record(id=f"x{n}", due_at=START_AT + n, region="eu", hung_up=True) for n in range(9)]
    path = write(tmp_path / "calls.jsonl", answered([20] * 60) + lost)
    told = cli("diagnose", path, "--by", "region").words
    assert "No request of region eu was answered: 9 failed." in told


def test_compare_says_how_many_requests_would_settle_it(cli, tmp_path):
    rng = random.Random(1)

    def compared(count, *flags):
        paths = [
            write(tmp_path / f"{ms}.jsonl", answered(rng.gauss(ms, 20) for _ in range(count)))
            for ms in (100, 105)
        ]
        return cli("compare", *paths, *flags)

    plans = [compared(60, "--json").json["to_settle"] for _ in range(15)]
    plans = sorted(filter(None, plans), key=lambda plan: plan["requests"])
    plan = plans[len(plans) // 2]
    assert plan["more_requests"] == plan["requests"] - 60
    # In simulation, 600 requests show this change in four runs of five. The advice errs long.
    assert 600 <= plan["requests"] <= 3 * 600
    settled = compared(plan["requests"], "--json").json
    assert (settled["verdict"], settled["to_settle"]) == ("worse", None)
    assert re.search(r"run about [\d,]+ more requests: [\d,]+ on each side", compared(8).words)
    same = write(tmp_path / "same.jsonl", answered([100] * 200))
    assert "long enough to show a change of 2% at p50" in cli("compare", same, same).words


def left_midway(path, count, **fields):
    """Of 100 answers, each with 50 gaps of 10 ms unless the fields say otherwise."""
    usual = {"ttft_ms": 20, "token_gaps_ms": [10] * 50}
    left, ended = usual | {"hung_up": True} | fields, usual | {"e2e_ms": 520}
    rows = [left] * count + [ended] * (100 - count)
    return write(
        path, [Record(id=str(n), due_at=START_AT + n, **row) for n, row in enumerate(rows)]
    )


@pytest.mark.parametrize("slo", ["itl.p95<200ms", "tpot.p95<200ms"])
@pytest.mark.parametrize(
    ("count", "fields", "status"),
    [
        (40, {"waited_ms": 5520}, 1),
        (100, {"waited_ms": 5520}, 1),
        (40, {"waited_ms": 5520, "token_gaps_ms": []}, 1),
        (40, {}, 1),
        (2, {"waited_ms": 5520}, 0),
        (40, {"waited_ms": 525}, 0),
        (40, {"waited_ms": 525, "token_gaps_ms": [], "mean_gap_ms": 10, "last_token_ms": 520}, 0),
    ],
)
def test_no_limit_on_gaps_is_met_by_streams_that_stalled(cli, tmp_path, slo, count, fields, status):
    path = left_midway(tmp_path / "calls.jsonl", count, **fields)
    assert cli("report", path, "--slo", slo).status == status


def test_the_silence_before_a_hang_up_is_a_gap(cli, tmp_path):
    path = left_midway(tmp_path / "calls.jsonl", 100, waited_ms=5520)
    report = cli("report", path, "--json").json
    assert report["itl_ms"]["p99"] == 5000
    assert report["tpot_ms"]["p50"] == pytest.approx(5500 / 51, abs=0.01)
