import msgspec
import pytest

from ttft.diagnose.verdicts.fleet import diagnose_fleet
from ttft.record.run import ReplicaMetrics


def replica(ttft_ms, prefill_ms, tokens=None, hit_share=0.5, running=1, url="http://a:1/metrics"):
    return ReplicaMetrics(
        url,
        requests=50,
        mean_ttft_ms=ttft_ms,
        mean_queue_ms=5,
        mean_prefill_ms=prefill_ms,
        mean_prompt_tokens=tokens,
        cache_hit_share=hit_share,
        mean_running=running,
    )


def causes(*replicas):
    return [finding.cause for finding in diagnose_fleet(replicas, target_ms=300).findings]


@pytest.mark.parametrize(
    ("only", "cause"),
    [
        (replica(2000, 40, tokens=600), "server-overhead"),
        (replica(900, 880, tokens=200), "slow-prefill"),
        (replica(900, 880, tokens=200, running=40), "unexplained"),
        (replica(900, 880), "unexplained"),
        (replica(900, 880, tokens=9000), "long-prompt"),
        (replica(900, 880, tokens=9000, hit_share=None), "unexplained"),
        (replica(900, None, tokens=200), "unexplained"),
        (replica(900, None, tokens=9000), "long-prompt"),
        (replica(9000, None, tokens=1200), "unexplained"),
    ],
)
def test_a_cause_needs_evidence_of_its_own(only, cause):
    assert causes(only) == [cause]


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        ({"prefill_ms": 880, "tokens": 600}, "contention"),
        ({"prefill_ms": 880}, "unexplained"),
        ({"prefill_ms": 880, "tokens": 600, "running": 30}, "unexplained"),
        ({"prefill_ms": 100, "tokens": 600}, "server-overhead"),
    ],
)
def test_a_slow_replica_is_blamed_on_what_differs(figures, cause):
    slow = replica(900, url="http://b:1/metrics", **figures)
    assert causes(replica(110, 100, tokens=600), slow) == [cause]


def test_what_is_left_has_suspects_and_a_command():
    diagnosis = diagnose_fleet([replica(900, None, tokens=200)], target_ms=300)
    (finding,) = diagnosis.findings
    assert "front end" in finding.evidence and "`ttft doctor http://a:1`" in finding.fix
    assert [phase.name for phase in diagnosis.waterfall] == ["queue", "unexplained"]


def test_a_small_queue_comes_after_a_slow_prefill():
    queued = msgspec.structs.replace(replica(420, 356, tokens=200), mean_queue_ms=55)
    assert causes(queued) == ["slow-prefill", "queueing"]
