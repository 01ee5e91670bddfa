"""The doctor against servers that fail, fall silent or never stop."""

import random

import pytest

from tests.support import faulty as ways
from tests.support.faulty import faulty
from tests.support.raw_http import raw_server, read_until
from ttft.diagnose.probes.failures import empty_answers, unprovoked_failures
from ttft.record.record import Failure, FailureKind, Record
from ttft.record.run import Reference, Step
from ttft.runs.doctor import lab

QUICK = ("--json", "--out", "exam", "--input-tokens", 64, "--output-tokens", 4)


def dies_midway(number):
    return ways.answer if number < 8 else ways.reset


def fails_three_in_ten(number):
    return ways.refuse if number > 1 and random.Random(number).random() < 0.3 else ways.answer


def falls_silent(number):
    return ways.answer if number < 5 else ways.stay_silent


@pytest.mark.parametrize("choose", [dies_midway, fails_three_in_ten, falls_silent])
def test_failures_lead_the_verdict_and_the_exit_status(cli, monkeypatch, choose):
    monkeypatch.setattr(lab, "_SILENT_EXTRA_S", 0.1)
    with faulty(choose) as (url, prompts):
        outcome = cli("doctor", url, *QUICK, "--budget", 1.5)
    result = outcome.json
    failed = sum(choose(number + 1) is not ways.answer for number in range(len(prompts)))
    assert (outcome.status, result["unprovoked_failures"]) == (1, failed)
    assert result["verdict"].startswith(f"{failed} of {len(prompts)} requests failed")
    assert "within" not in result["verdict"] and not result["meets_target"]
    reported = cli("report", "exam", "--json")
    assert (reported.status, reported.json["verdict"]) == (1, result["verdict"])


def test_empty_answers_lead_the_verdict_and_the_exit_status(cli):
    with faulty(lambda number: ways.answer if number % 3 else ways.answer_nothing) as (
        url,
        prompts,
    ):
        examined = cli("doctor", url, *QUICK, "--budget", 1.5)
    for outcome in (examined, cli("report", "exam", "--json"), cli("diagnose", "exam", "--json")):
        result, empty = outcome.json, len(prompts) // 3
        assert outcome.status == 1 and not result["meets_target"]
        assert result["empty_answers"] in (empty, empty - 1)  # The budget may end on the last.
        assert result["verdict"].startswith(f"{result['empty_answers']} of ")
        assert "within" not in result["verdict"]


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"planned_output_tokens": 1}, 0),
        ({"planned_output_tokens": 8}, 1),
        ({"planned_output_tokens": 8, "output_tokens": 0}, 1),
        ({"planned_output_tokens": 8, "output_tokens": 8}, 0),
        ({"planned_output_tokens": 8, "hung_up": True}, 0),
    ],
)
def test_an_answer_that_the_cap_left_empty_is_no_failure(fields, count):
    shown = Record(id="1", due_at=0, ttft_ms=5, planned_output_tokens=8)
    assert empty_answers([shown, Record(id="2", due_at=0, **fields)], Reference()) == count


def test_the_budget_ends_the_wait_for_a_first_token(cli):
    with faulty(lambda _: ways.stay_silent) as (url, _):
        outcome = cli("doctor", url, "--budget", 0.5)
    assert outcome.status == 1 and "raise --budget" in outcome.words


def test_the_budget_ends_the_wait_for_any_answer(cli):
    with raw_server(lambda sock, _: read_until(sock)) as url:
        outcome = cli("doctor", url, "--budget", 0.3)
    assert outcome.status == 1 and "within 0.3 s (--budget)" in outcome.words


def test_the_budget_ends_an_endless_stream(cli):
    with faulty(lambda _: ways.never_end) as (url, _):
        result = cli("doctor", url, *QUICK, "--budget", 0.6).json
    assert "never ends its stream" in result["warnings"][0]


@pytest.mark.parametrize(
    ("step", "kind", "concurrency", "count"),
    [
        (Step.LADDER, FailureKind.TOO_LONG, 1, 0),
        (Step.DECODE_BURST, FailureKind.RATE_LIMIT, 1, 0),
        (Step.DECODE_BURST, FailureKind.RATE_LIMIT, 4, 1),
        (Step.DECODE_BURST, FailureKind.SERVER_ERROR, 1, 1),
        (Step.FLOOR, FailureKind.RATE_LIMIT, 1, 1),
    ],
)
def test_a_refusal_that_a_probe_provoked_is_no_failure(step, kind, concurrency, count):
    record = Record(id="1", due_at=0, step=step, failure=Failure(kind, "No."))
    assert unprovoked_failures([record], Reference(concurrency=concurrency)).total() == count
