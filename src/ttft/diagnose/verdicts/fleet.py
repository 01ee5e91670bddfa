"""The conclusions from running replicas' own metrics."""

from collections.abc import Sequence

from ttft.diagnose.causes import unexplained
from ttft.diagnose.diagnosis import Diagnosis, claims_on, findings_of
from ttft.diagnose.fleet import Fleet
from ttft.diagnose.ledger import Ledger, Origin
from ttft.record.run import ReplicaMetrics
from ttft.units import duration


class FleetDiagnosis(Diagnosis, kw_only=True):
    mean_ttft_ms: float | None
    slow_replica: str | None
    replicas: Sequence[ReplicaMetrics]
    warnings: list[str]


def diagnose_fleet(replicas: Sequence[ReplicaMetrics], target_ms: float) -> FleetDiagnosis:
    fleet = Fleet.of(replicas, target_ms)
    if (ttft_ms := fleet.whole.ttft_ms) is None:
        return _without_times(fleet)
    ledger = Ledger.of(ttft_ms)
    ledger.claim("queue", Origin.REPORTED, fleet.whole.queue_ms)
    if fleet.whole.tells_prefill:
        ledger.claim("prefill", Origin.REPORTED, fleet.whole.prefill_ms)
    elif fleet.shows_long_prompts:
        ledger.claim("prefill", Origin.INFERRED, fleet.whole.prefill_ms)
    ledger.claim("server overhead", Origin.REPORTED, fleet.whole.overhead_ms or None)
    findings = findings_of(claims_on(fleet))
    verdict = f"The mean first token takes {duration(ttft_ms)}"
    if findings and findings[0].where:
        verdict += f", and most of the wait is at one replica: {findings[0].where}"
    elif findings and findings[0].cause == unexplained.CAUSE.name:
        verdict += ", and these metrics show no cause for that"
    elif findings:
        verdict += f". {findings[0].summary}"
    elif ttft_ms <= target_ms:
        verdict += f", within the {duration(target_ms)} target"
    return FleetDiagnosis(
        verdict=f"{verdict}.",
        meets_target=ttft_ms <= target_ms,
        waterfall=ledger.waterfall(),
        findings=findings,
        mean_ttft_ms=round(ttft_ms, 1),
        slow_replica=fleet.outlier.url if fleet.outlier else None,
        replicas=replicas,
        warnings=[f"{r.url} finished no request meanwhile." for r in replicas if not r.requests],
    )


def _without_times(fleet: Fleet) -> FleetDiagnosis:
    """Only the queues' lengths show."""
    findings = findings_of(claims_on(fleet))
    warning = "No request came while watching. Raise --duration, or watch at a busier time."
    if findings or any(each.mean_running or each.prefill_tokens_per_s for each in fleet.replicas):
        warning = "These pages tell no first-token times. `ttft doctor` can measure them."
    return FleetDiagnosis(
        verdict="Requests are queueing." if findings else "No queue was seen.",
        meets_target=None,
        waterfall=[],
        findings=findings,
        mean_ttft_ms=None,
        slow_replica=findings[0].where if len(findings) == 1 < len(fleet.replicas) else None,
        replicas=fleet.replicas,
        warnings=[warning],
    )
