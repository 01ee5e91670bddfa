"""The conclusions from a replay of request bodies."""

from collections.abc import Iterable

from msgspec.structs import asdict

from ttft.diagnose.diagnosis import Diagnosis, claims_on, findings_of
from ttft.diagnose.finding import Finding
from ttft.diagnose.ledger import Ledger, Origin
from ttft.diagnose.prompts.changes import Why
from ttft.diagnose.prompts.content import PARTS
from ttft.diagnose.prompts.replay import Replay, Terms
from ttft.diagnose.prompts.visit import replay
from ttft.inputs.logged import Logged
from ttft.servers.known import UNKNOWN, server_of_model
from ttft.units import counted

_LEAST_REQUESTS = 5
_LEAST_BETTER_SHARE = 0.005  # Less would round to the same percentage.


class LintFinding(Finding, kw_only=True):
    """The gain and the tokens are means over all requests, and assume earlier changes mended."""

    tokens: int
    requests: int
    lines: tuple[int, ...]
    excerpts: tuple[str, ...]


class LintDiagnosis(Diagnosis, kw_only=True):
    findings: list[LintFinding]
    requests: int
    mean_tokens: int
    tokens_are_estimated: bool
    cached_share: float
    cacheable_share: float
    prefill_ms: float
    prefix_gain_ms: float  # Of mending all that keeps the cache from serving.
    parts: dict[str, int]
    warnings: list[str]


def diagnose_prompts(requests: Iterable[Logged], terms: Terms) -> LintDiagnosis:
    seen = replay(requests, terms)
    findings = []
    regained_tokens = regained_ms = 0.0
    for finding in findings_of(claims_on(seen)):
        tally = seen.faults[Why(finding.why or "")]
        if tally.regained_tokens:
            regained_tokens += tally.regained_tokens
            regained_ms += finding.gain_ms or 0.0
        findings.append(
            LintFinding(
                **asdict(finding),
                tokens=round(tally.tokens / seen.requests),
                requests=tally.requests,
                lines=tally.lines,
                excerpts=tally.excerpts,
            )
        )
    cached_share = seen.served_tokens / seen.tokens
    cacheable_share = cached_share + regained_tokens / seen.tokens
    verdict = f"A cache serves {cached_share:.0%} of the prompt tokens"
    if cacheable_share > cached_share + _LEAST_BETTER_SHARE:
        verdict += f", and could serve {cacheable_share:.0%}."
    else:
        verdict += ", which is all that it can."
    prefill_ms = seen.prefill_ms / seen.requests
    ledger = Ledger.of(prefill_ms)
    ledger.claim("recomputed", Origin.INFERRED, regained_ms)
    ledger.claim("prefill", Origin.INFERRED, prefill_ms)
    return LintDiagnosis(
        verdict=verdict,
        meets_target=None,
        waterfall=ledger.waterfall(),
        findings=findings,
        requests=seen.requests,
        mean_tokens=round(seen.tokens / seen.requests),
        tokens_are_estimated=seen.counted_requests < seen.requests,
        cached_share=round(cached_share, 4),
        cacheable_share=round(cacheable_share, 4),
        prefill_ms=round(prefill_ms, 1),
        prefix_gain_ms=round(regained_ms, 1),
        parts={name: round(seen.parts.get(name, 0) / seen.requests) for name in PARTS},
        warnings=_warnings(seen, terms),
    )


def _warnings(seen: Replay, terms: Terms) -> list[str]:
    warnings, model = [], seen.models.most_common(1)[0][0]
    if seen.requests < _LEAST_REQUESTS:
        warnings.append(f"With only {counted(seen.requests, 'request')}, little can be told.")
    if terms.provider is UNKNOWN and (provider := server_of_model(model)):
        warnings.append(
            "Any shared prefix is taken to be cached. For this model's own rules, "
            f"add --provider {provider.provider_name}."
        )
    if terms.provider.cache_rules(model, {}).retention_s and not seen.timed_requests:
        warnings.append(
            "The requests have no timestamp, so none is taken to come after its cache expired."
        )
    return warnings
