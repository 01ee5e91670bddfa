"""The doctor's conclusions, as a function of its records."""

from ttft.diagnose.causes import cold_start, context_truncated
from ttft.diagnose.diagnosis import Diagnosis, claims_on, findings_of
from ttft.diagnose.finding import Finding
from ttft.diagnose.ledger import Phase
from ttft.diagnose.probes.evidence import Probed, gather
from ttft.diagnose.probes.pricing import Price, price
from ttft.diagnose.probes.results import ProbeResult, probe_results
from ttft.errors import EndpointError
from ttft.record.record import FailureKind
from ttft.record.run import Run, Step
from ttft.units import counted, duration

_EXTRAPOLATED_FACTOR = 1.5
_SHARE_PHRASES = {
    "connection": "opening the connection",
    "round trip": "the network",
    "queue": "queueing",
    "behind long prompt": "waiting behind a long prompt",
    "server floor": "the server's fixed cost",
    "held back": "the stream being held back",
}


class DoctorDiagnosis(Diagnosis, kw_only=True):
    evidence: Probed
    ttfv_ms: float
    probes: list[ProbeResult]
    warnings: list[str]

    def to_json(self) -> dict[str, object]:
        info = self.evidence.info
        return {
            "url": info.url,
            "api": info.api,
            "model": info.model,
            "server": info.server.kind,
            "verdict": self.verdict,
            "reference": self.evidence.reference,
            "reference_ttfv_ms": round(self.ttfv_ms, 1),
            "meets_target": self.meets_target,
            "waterfall": self.waterfall,
            "findings": self.findings,
            "profile": self.evidence.profile(),
            "probes": self.probes,
            "warnings": self.warnings,
        }


def diagnose_probes(run: Run) -> DoctorDiagnosis:
    seen = gather(run.info, run.records) if run.info else None
    if seen is None:
        failures = [record.failure.message for record in run.records if record.failure]
        raise EndpointError(failures[0] if failures else "The run ended before any answer came.")
    priced = price(seen)
    ledger = priced.ledger()
    waterfall, ttfv_ms = ledger.waterfall(), float(ledger.wait_ms[0])
    meets_target: bool | None = ttfv_ms <= seen.reference.target_ms
    # Without the ladder the total is a lower bound; without warm requests it may be a cold start.
    if not seen.samples.of(Step.FLOOR) or (meets_target and not seen.samples.of(Step.LADDER)):
        meets_target = None
    claims = claims_on(priced)
    if meets_target is not False:
        claims = [(cause, claim) for cause, claim in claims if cause.is_beside_the_reference]
    findings = findings_of(claims)
    verdict = (
        "Too little was measured for a verdict; "
        f"a tiny prompt took {duration(seen.samples.tiny_wait_ms)}."
    )
    if meets_target is not None:
        verdict = _verdict(ttfv_ms, seen.reference.target_ms, waterfall, findings)
    return DoctorDiagnosis(
        verdict=verdict,
        meets_target=meets_target,
        waterfall=waterfall,
        findings=findings,
        evidence=seen,
        ttfv_ms=ttfv_ms,
        probes=probe_results(seen),
        warnings=[*run.warnings, *seen.info.warnings, *_warnings(run, priced)],
    )


def _verdict(
    ttfv_ms: float, target_ms: float, waterfall: list[Phase], findings: list[Finding]
) -> str:
    text = f"The first visible token takes {duration(ttfv_ms)}"
    if ttfv_ms <= target_ms:
        text += f", within the {duration(target_ms)} target"
    else:
        largest = max(waterfall, key=lambda phase: phase.ms)
        text += (
            f" against a target of {duration(target_ms)}, and {largest.ms / ttfv_ms:.0%} of that "
            f"is {_SHARE_PHRASES.get(largest.name, largest.name)}"
        )
    gains_ms = {finding.cause: finding.gain_ms for finding in findings}
    if cold_ms := gains_ms.get(cold_start.CAUSE.name):
        text += f"; a cold start adds {duration(cold_ms)}"
    if context_truncated.CAUSE.name in gains_ms:
        text += "; long prompts are silently cut"
    return text + "."


def _warnings(run: Run, priced: Price) -> list[str]:
    seen, warnings = priced.seen, []
    asked, reference = seen.examination.reference, seen.reference
    if asked != reference:
        warnings.append(
            f"The reference prompt of {asked.input_tokens:,} tokens does not fit this server's "
            f"context, so figures are for {reference.input_tokens:,}."
        )
    longest_tokens = seen.fit.longest_prompt_tokens
    if not priced.is_measured and reference.input_tokens > _EXTRAPOLATED_FACTOR * longest_tokens:
        warnings.append(
            f"The reference is extrapolated from prompts of up to {longest_tokens:,} tokens. "
            "A larger --budget would measure it."
        )
    if seen.cache.exists is None and reference.shared_tokens:
        warnings.append("No cache hit was shown, so the shared prefix is priced as uncached.")
    messages: dict[FailureKind, list[str]] = {}
    for record in run.records:
        # Refusing an over-long probe is how a server tells its limit.
        if record.failure and record.failure.kind is not FailureKind.TOO_LONG:
            messages.setdefault(record.failure.kind, []).append(record.failure.message)
    return warnings + [
        f"{counted(len(each), 'request')} failed. {each[0]}" for each in messages.values()
    ]
