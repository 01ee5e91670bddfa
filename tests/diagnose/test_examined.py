"""The doctor's conclusions from saved examinations, of stand-ins and of one real llama-server."""

from pathlib import Path

import pytest

from ttft.diagnose.probes.spikes import Sample, Spikes
from ttft.diagnose.verdicts.doctor import diagnose_probes
from ttft.inputs.records import read_run
from ttft.record.run import Step
from ttft.render.doctor import doctor_report


def saved(name):
    return read_run(Path(__file__).parent / "examined" / f"{name}.jsonl.gz")


def causes(diagnosis):
    return [finding.cause for finding in diagnosis.findings]


def test_hidden_thinking_on_the_users_request_is_reasoning():
    result = diagnose_probes(saved("own-hidden-thinking"))
    assert causes(result) == ["reasoning"] and '"minimal"' in result.findings[0].fix
    assert result.findings[0].gain_ms == pytest.approx(1520, rel=0.05)
    assert result.evidence.thinking.is_hidden


def test_a_gateway_that_holds_the_stream_is_not_also_slow():
    result = diagnose_probes(saved("held-by-gateway"))
    assert causes(result) == ["buffering"]
    assert result.evidence.hop.behind_ms == pytest.approx(205, abs=5)
    assert "behind LiteLLM" in doctor_report(result).subject


@pytest.mark.parametrize("name", ["hidden-thinking", "llama-quicker-in-pairs"])
def test_quicker_bursts_alone_are_no_batch_wait(name):
    assert "batch-wait" not in causes(diagnose_probes(saved(name)))


def test_slow_first_times_are_a_cold_start_within_the_target_too():
    result = diagnose_probes(saved("compiles-new-lengths"))
    assert result.meets_target and causes(result) == ["cold-start"]
    assert "all lengths" in result.findings[0].fix and result.evidence.prefill_rate()


def test_spikes_at_lengths_seen_before_are_unexplained():
    run = saved("compiles-new-lengths")
    for record in run.records:
        if record.step == Step.LADDER:
            record.due_at = -record.due_at
    result = diagnose_probes(run)
    assert causes(result) == ["unexplained"] and "now and then" in result.verdict


@pytest.mark.parametrize(
    ("later", "repeated", "spikes"),
    [([], [640], 0), ([Sample(640, 70)], [], 1), ([Sample(640, 2100)], [], 0)],
    ids=["sent once", "quick the second time", "slow each time"],
)
def test_a_slow_length_is_repeated_before_it_is_judged(later, repeated, spikes):
    seen = Spikes([Sample(20, 50), Sample(160, 55), Sample(640, 2000), *later], 50, 5)
    assert [sample.tokens for sample in seen.worth_repeating()] == repeated
    assert len(seen.extras_ms) == spikes


def test_a_very_low_rate_is_in_the_verdict():
    result = diagnose_probes(saved("crawling-prefill"))
    assert "only 192 tokens a second" in result.verdict
    assert all(flag in result.findings[-1].fix for flag in ("-ctk", "-ctv", "-fa", "-ngl"))


def test_an_answer_that_comes_whole_only_with_tools_is_told():
    (finding,) = diagnose_probes(saved("held-with-tools")).findings
    assert "come whole" in finding.evidence and "streams with tools" in finding.fix


def test_a_model_partly_on_the_cpu_comes_before_a_shorter_prompt():
    assert causes(diagnose_probes(saved("partly-on-cpu"))) == ["cpu-offload"]
