"""The doctor's conclusions, as a function of its records."""

from collections import Counter
from dataclasses import dataclass

from ttft.diagnose.breakdown import Phase
from ttft.diagnose.finding import Cause, Finding
from ttft.diagnose.probes.evidence import Evidence, gather
from ttft.diagnose.probes.findings import find
from ttft.diagnose.probes.pricing import Price, price
from ttft.diagnose.probes.results import ProbeResult, probe_results
from ttft.errors import EndpointError
from ttft.record.record import FailureKind
from ttft.record.run import Run, Step
from ttft.units import counted, duration

_SHARE_PHRASES = {
    "connection": "opening the connection",
    "round trip": "the network",
    "queue": "queueing",
    "behind long prompt": "waiting behind a long prompt",
    "server floor": "the server's fixed cost",
    "held back": "the stream being held back",
}


@dataclass(slots=True)
class Diagnosis:
    evidence: Evidence
    verdict: str
    ttfv_ms: float
    meets_target: bool | None  # None if too little was measured to say.
    waterfall: list[Phase]
    findings: list[Finding]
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


def diagnose(run: Run) -> Diagnosis:
    evidence = gather(run.info, run.records) if run.info else None
    if evidence is None:
        failures = [record.failure.message for record in run.records if record.failure]
        raise EndpointError(failures[0] if failures else "The run ended before any answer came.")
    priced = price(evidence)
    waterfall = priced.phases()
    ttfv_ms = sum(phase.ms for phase in waterfall)
    meets_target: bool | None = ttfv_ms <= evidence.reference.target_ms
    samples = evidence.samples
    # Without the ladder the total is a lower bound; without warm requests it may be a cold start.
    if not samples.of(Step.FLOOR) or (meets_target and not samples.of(Step.LADDER)):
        meets_target = None
    findings = find(priced, meets_target is not False)
    verdict = _verdict(evidence, ttfv_ms, meets_target, waterfall, findings)
    warnings = [*run.warnings, *evidence.info.warnings, *_warnings(run, priced)]
    probes = probe_results(evidence)
    return Diagnosis(
        evidence, verdict, ttfv_ms, meets_target, waterfall, findings, probes, warnings
    )


def _verdict(
    evidence: Evidence,
    ttfv_ms: float,
    meets_target: bool | None,
    waterfall: list[Phase],
    findings: list[Finding],
) -> str:
    if meets_target is None:
        return (
            f"Too little was measured for a verdict; a tiny prompt took "
            f"{duration(evidence.samples.tiny_wait_ms)}."
        )
    target_ms = evidence.reference.target_ms
    text = f"The first visible token takes {duration(ttfv_ms)}"
    if meets_target:
        text += f", within the {duration(target_ms)} target"
    else:
        largest = max(waterfall, key=lambda phase: phase.ms)
        text += (
            f" against a target of {duration(target_ms)}, and {largest.ms / ttfv_ms:.0%} of that "
            f"is {_SHARE_PHRASES.get(largest.name, largest.name)}"
        )
    gains_ms = {finding.cause: finding.gain_ms for finding in findings}
    if cold_ms := gains_ms.get(Cause.COLD_START):
        text += f"; a cold start adds {duration(cold_ms)}"
    if Cause.CONTEXT_TRUNCATED in gains_ms:
        text += "; long prompts are silently cut"
    return text + "."


def _warnings(run: Run, priced: Price) -> list[str]:
    evidence, warnings = priced.evidence, []
    asked, reference = evidence.examination.reference, evidence.reference
    if asked != reference:
        warnings.append(
            f"The reference prompt of {asked.input_tokens:,} tokens does not fit this server's "
            f"context, so figures are for {reference.input_tokens:,}."
        )
    longest_tokens = evidence.fit.longest_prompt_tokens
    if not priced.is_measured and reference.input_tokens > 1.5 * longest_tokens:
        warnings.append(
            f"The reference is extrapolated from prompts of up to {longest_tokens:,} tokens. "
            "A larger --budget would measure it."
        )
    if evidence.cache.exists is None and reference.shared_tokens:
        warnings.append("No cache hit was shown, so the shared prefix is priced as uncached.")
    # Refusing an over-long probe is how a server tells its limit.
    failures = [
        r.failure for r in run.records if r.failure and r.failure.kind is not FailureKind.TOO_LONG
    ]
    for kind, count in Counter(failure.kind for failure in failures).items():
        message = next(failure.message for failure in failures if failure.kind is kind)
        warnings.append(f"{counted(count, 'request')} failed. {message}")
    return warnings
