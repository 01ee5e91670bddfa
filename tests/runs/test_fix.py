from pathlib import Path

import pytest

from tests.support.fixes import LONE, fixed, kept, trial
from tests.support.processes import ttft_json
from ttft.runs.fix import host


def test_two_faults_are_found_and_the_gain_is_what_the_server_owes(program):
    key, log = "sk-0123456789abcdefghij", Path("server.log")
    own = [program, "--flash-attn", "off", "--no-cache-prompt", "--api-key", key, "--log-file", log]
    result = fixed("--input-tokens", 800, "--shared-tokens", 400, "--out", "out", "--", *own)
    assert kept(result) == ["without --no-cache-prompt", "-fa on"]
    assert result["command"] == [
        program,
        "--api-key",
        "REDACTED",
        "--log-file",
        str(log),
        "-fa",
        "on",
    ]
    cache = trial(result, "without --no-cache-prompt")
    assert cache["interval_ms"][0] > 0
    assert cache["predicted_ms"] == pytest.approx(cache["measured_ms"], rel=0.5)
    # Words average six characters, and so a token and a half. Only half of them are new.
    assert result["before_ms"] - result["after_ms"] == pytest.approx(210, rel=0.2)
    assert result["confirmed"] and result["server_starts"] <= 12
    assert not log.exists()
    assert not any(key in each.read_text() for each in Path("out").iterdir())
    assert ttft_json("report", "out/after.jsonl")["failed"] == 0


def test_a_server_that_is_set_well_is_left_as_it_is(program):
    result = fixed(*LONE, "--", program)
    assert result["command"] == [program] and result["before_ms"] == result["after_ms"]
    assert trial(result, "-fa off")["outcome"] == "slower" and not kept(result)


@pytest.mark.parametrize(
    ("quirk", "outcome", "note"),
    [
        ("refuses", "failed", "did not start. llama_init: error: flash attention needs another"),
        ("dies", "failed", "died. ggml_abort: fatal error"),
        ("truncates", "too costly", "only part of each prompt"),
        ("drawls", "too costly", "gap between tokens grows"),
    ],
)
def test_a_change_with_a_catch_is_not_kept(program, quirk, outcome, note):
    result = fixed(*LONE, "--", program, "-fa", "off", "-tb", host.usable_cpus(), "--quirks", quirk)
    assert not kept(result)
    assert trial(result, "-fa on")["outcome"] == outcome and note in trial(result, "-fa on")["note"]


def test_an_slo_sets_other_terms_and_a_target_ends_the_search(program):
    terms = ("--slo", "itl.p50<100ms", "--target", 80)
    result = fixed(*LONE, *terms, "--", program, "-fa", "off", "--quirks", "drawls")
    assert [each["change"] for each in result["trials"]] == kept(result) == ["-fa on"]
    assert result["slo"]["met"] and result["meets_target"]


def test_requests_that_come_together_get_slots(program):
    result = fixed(*LONE, "--concurrency", 4, "--target", 70, "--", program, "-np", 1)
    assert kept(result) == ["-np 4 -kvu"]


def test_thinking_off_is_measured_and_only_offered(program):
    result = fixed(*LONE, "--", program, "--quirks", "thinks")
    offer = trial(result, "--reasoning off")
    assert offer["outcome"] == "offered" and offer["measured_ms"] > 30
    assert result["command"] == [program, "--quirks", "thinks"]
