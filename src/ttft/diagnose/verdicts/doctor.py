"""The doctor's conclusions, as a function of its records."""

from ttft.diagnose.causes import (
    cache_routing,
    cold_start,
    context_truncated,
    cpu_offload,
    gateway,
    model_reload,
    no_prefix_cache,
    reasoning,
    request_feature,
    slow_prefill,
    unexplained,
)
from ttft.diagnose.diagnosis import Diagnosis, claims_on, findings_of
from ttft.diagnose.finding import Finding
from ttft.diagnose.ledger import UNEXPLAINED, Phase
from ttft.diagnose.probes.evidence import Probed, gather
from ttft.diagnose.probes.failures import empty_answers, unprovoked_failures
from ttft.diagnose.probes.pricing import Price, price
from ttft.diagnose.probes.results import ProbeResult, probe_results
from ttft.errors import EndpointError
from ttft.record.record import FailureKind
from ttft.record.run import Run, Step
from ttft.units import counted, duration

# The user asked for the experiments that find these, so they are told within the target too.
_OF_OWN_REQUESTS = (request_feature.CAUSE, model_reload.CAUSE)
# A finding whose gain is unknown comes last, so the verdict itself tells of a rate this low.
_CRAWLING_TOKENS_PER_S = 500
_OF_PREFILL = {each.CAUSE.name for each in (cache_routing, cpu_offload, no_prefix_cache)}
_SHARE_PHRASES = {
    "connection": "opening the connection",
    "reused connection": "a delay on reused connections",
    "gateway": "a gateway before the model",
    "model load": "loading the model",
    "request features": "the cost of what it asks for, such as tools or a schema",
    "round trip": "the network",
    "queue": "queueing",
    "behind long prompt": "waiting behind a long prompt",
    "server floor": "a cost that even a tiny prompt pays",
    "prefill": "reading the prompt (prefill)",
    "thinking": "the model thinking",
    "held back": "the stream being held back",
    UNEXPLAINED: "time that no probe explains",
}


class DoctorDiagnosis(Diagnosis, kw_only=True):
    evidence: Probed
    unprovoked_failures: int
    empty_answers: int
    ttfv_ms: float
    is_extrapolated: bool
    is_own_request: bool
    probes: list[ProbeResult]
    warnings: list[str]

    @property
    def has_failures(self) -> bool:
        return bool(self.unprovoked_failures or self.empty_answers)

    @property
    def has_reference(self) -> bool:
        """Whether enough was measured to state the reference's wait."""
        return self.meets_target is not None or self.is_extrapolated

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
            "reference_is_extrapolated": self.is_extrapolated,
            "reference_is_own_request": self.is_own_request,
            "meets_target": self.meets_target,
            "unprovoked_failures": self.unprovoked_failures,
            "empty_answers": self.empty_answers,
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
    has_length = seen.samples.of(Step.LADDER) or priced.own
    is_known = seen.samples.of(Step.FLOOR) and (has_length or not meets_target)
    if not is_known or (meets_target and priced.extrapolated_from):
        meets_target = None
    claims = claims_on(priced)
    if meets_target is not False:
        asked_for = [*_OF_OWN_REQUESTS, *([gateway.CAUSE] if seen.hop else [])]
        if seen.own and seen.own.less_thinking:
            asked_for.append(reasoning.CAUSE)
        claims = [
            (cause, claim)
            for cause, claim in claims
            if cause.is_beside_the_reference
            or cause in asked_for
            or claim.why == unexplained.SPIKES
        ]
    findings = findings_of(claims)
    tiny = duration(seen.samples.tiny_recorded_ms)
    verdict = f"Too little was measured for a verdict; a tiny prompt took {tiny}."
    failed = unprovoked_failures(run.records, seen.reference)
    empty = empty_answers(run.records, seen.reference)
    if is_known:
        verdict = _verdict(priced, ttfv_ms, waterfall, findings, has_failures=bool(failed or empty))
    if empty:
        verdict = (
            f"{empty:,} of {counted(len(run.records), 'request')} got an empty answer, with no "
            f"first token and no error. {verdict}"
        )
    if failed:
        kinds = ", ".join(kind for kind, _ in failed.most_common())
        verdict = (
            f"{failed.total():,} of {counted(len(run.records), 'request')} failed ({kinds}). "
            f"Stop the failures first: the figures are of the others. {verdict}"
        )
    if failed or empty:
        meets_target = False if is_known else None
    return DoctorDiagnosis(
        verdict=verdict,
        meets_target=meets_target,
        waterfall=waterfall,
        findings=findings,
        evidence=seen,
        unprovoked_failures=failed.total(),
        empty_answers=empty,
        ttfv_ms=ttfv_ms,
        is_extrapolated=priced.extrapolated_from is not None,
        is_own_request=priced.own is not None,
        probes=probe_results(seen),
        warnings=[*run.warnings, *seen.info.warnings, *_warnings(run, priced)],
    )


def describe_phase(name: str) -> str:
    """In words that can follow "most of it is"."""
    return _SHARE_PHRASES.get(name, name)


def _opening(priced: Price, wait: str) -> str:
    if own := priced.own:
        whose = "your request"
        if own.share < 1:
            whose = f"the slowest kind of your requests ({own.share:.0%} of them)"
        at_least = "at least " if own.is_lower_bound else ""
        return f"The first visible token of {whose} takes {at_least}{wait}"
    if source := priced.extrapolated_from:
        return (
            f"The reference workload was not measured. Extrapolated from {source}, its first "
            f"visible token would take about {wait}"
        )
    return f"The first visible token takes {wait}"


def _verdict(
    priced: Price,
    ttfv_ms: float,
    waterfall: list[Phase],
    findings: list[Finding],
    has_failures: bool,
) -> str:
    text, target_ms = _opening(priced, duration(ttfv_ms)), priced.seen.reference.target_ms
    reason = None
    gains_ms = {finding.cause: finding.gain_ms for finding in findings}
    if ttfv_ms <= target_ms:
        if not has_failures:
            text += f", within the {duration(target_ms)} target"
    else:
        largest = max(waterfall, key=lambda phase: phase.ms)
        text += (
            f" against a target of {duration(target_ms)}, and {largest.ms / ttfv_ms:.0%} of that "
            f"is {describe_phase(largest.name)}"
        )
        rate, _ = priced.seen.prefill_rate() or (None, None)
        is_crawling = rate and rate < _CRAWLING_TOKENS_PER_S and slow_prefill.CAUSE.name in gains_ms
        if largest.name == "prefill" and is_crawling:
            text += f", which runs at only {rate:,.0f} tokens a second"
        if largest.name == "prefill":  # Unlike the other phases, it has many causes.
            reason = next((each.summary for each in findings if each.cause in _OF_PREFILL), None)
    spikes = priced.seen.samples.spikes
    if spikes.is_telling and not spikes.is_first_time_only:
        text += f"; now and then a request waits {duration(spikes.usual_extra_ms)} more"
    if cold_ms := gains_ms.get(cold_start.CAUSE.name):
        text += f"; a cold start adds {duration(cold_ms)}"
    if reason:
        text += f". {reason}"
    if context_truncated.CAUSE.name in gains_ms:
        return f"{context_truncated.CAUSE.summary}. {text}."
    return text + "."


def _warnings(run: Run, priced: Price) -> list[str]:
    seen, warnings = priced.seen, []
    asked, reference = seen.examination.reference, seen.reference
    if asked != reference:
        warnings.append(
            f"The reference prompt of {asked.input_tokens:,} tokens does not fit this server's "
            f"context, so figures are for {reference.input_tokens:,}."
        )
    if priced.extrapolated_from:
        warnings.append(
            f"The reference is extrapolated from {priced.extrapolated_from}, and so are the gains. "
            "A larger `--budget` or `--max-total-tokens` may measure it."
        )
    if seen.cache.exists is None and reference.shared_tokens and not priced.own:
        warnings.append(
            "No cache hit was shown, so the figures count the shared prefix as uncached."
        )
    messages: dict[FailureKind, list[str]] = {}
    for record in run.records:
        # Refusing an over-long probe is how a server tells its limit.
        if record.step == Step.WARM_UP and record.group is not None:
            continue  # One of the user's own, of which the run has told if it mattered.
        if record.failure and record.failure.kind is not FailureKind.TOO_LONG:
            messages.setdefault(record.failure.kind, []).append(record.failure.message)
    return warnings + [
        f"{counted(len(each), 'request')} failed. {each[0]}" for each in messages.values()
    ]
