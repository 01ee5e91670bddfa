"""The conclusions from a replay of request bodies, and from the records that hold them."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from msgspec.structs import asdict

from ttft.diagnose.causes import no_prefix_cache, unstable_prefix
from ttft.diagnose.diagnosis import Diagnosis, claims_on, findings_of, ranked
from ttft.diagnose.finding import Finding
from ttft.diagnose.ledger import Ledger, Origin
from ttft.diagnose.prompts.changes import Why
from ttft.diagnose.prompts.content import PARTS
from ttft.diagnose.prompts.mending import MendGain, MendTrial
from ttft.diagnose.prompts.replay import DEFAULT_TOKENS_PER_S, Replay, Terms, steady_fit
from ttft.diagnose.prompts.visit import replay
from ttft.diagnose.verdicts.lint_offers import TRIED_MENDS, offer_mends
from ttft.diagnose.verdicts.recorded import Cost, Recorded
from ttft.errors import TtftError
from ttft.inputs.logged import NoBodiesError, holds_records, read_logged
from ttft.inputs.sources import load
from ttft.mend.names import Mend
from ttft.servers.known import UNKNOWN, server_of_model
from ttft.servers.remedy import proxy_command
from ttft.units import counted

_LEAST_REQUESTS = 5
_TRIED_UNASKED = 200  # Requests. Enough to tell whether a mend helps, in a second or two.
_FIXED_PREFILL_MS = 100  # Even a prompt that is all cached may take this long.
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
    priced: str  # How tokens became time.
    warnings: list[str]
    mends: list[MendGain] | None = None  # If they were asked for.
    mend_command: str | None = None  # That applies those which help, if the server is known.
    has_bodies: bool = True


def lint_file(
    path: Path, terms: Terms, profile: Path | None = None, mends: Collection[Mend] = ()
) -> LintDiagnosis:
    """`profile` is where the fit in `terms` came from."""
    recorded, warnings = _read_records(path)
    priced = f"at {DEFAULT_TOKENS_PER_S:,} tokens a second; --profile sets yours"
    if profile:
        priced = f"by {profile}"
    elif recorded and recorded.token_ms > 0:
        terms = replace(terms, fit=steady_fit(recorded.token_ms))
        bound = "" if recorded.is_priced else " or more"
        priced = f"at {1000 / recorded.token_ms:,.0f} tokens a second{bound}, as the records show"
    trial = MendTrial(mends, terms) if mends else MendTrial(TRIED_MENDS, terms, _TRIED_UNASKED)
    try:
        seen = replay(trial.watching(read_logged(path)), terms)
    except NoBodiesError as error:
        if mends or not (recorded and recorded.knows_prompts and recorded.tokens):
            raise
        seen = Replay(requests=recorded.requests, tokens=recorded.tokens)
        seen.prefill_ms = seen.requests * terms.prefill_ms(seen.tokens / seen.requests, 0)
        seen.counted_requests = 0 if recorded.tokens_are_estimated else recorded.requests
        _set_served(seen, recorded, terms)
        warnings.append(f"No text can be quoted. {error}")
    else:
        if recorded and recorded.knows_hits and recorded.tokens:
            _set_served(seen, recorded, terms)
        else:
            warnings += _warnings(seen, terms)
    if seen.requests < _LEAST_REQUESTS:
        warnings.append(f"With only {counted(seen.requests, 'request')}, little can be told.")
    diagnosis = _conclude(seen, recorded, priced, warnings)
    diagnosis.has_bodies = trial.requests > 0
    upstream = _upstream(recorded, terms)
    if diagnosis.has_bodies:
        findings = [(each, each.tokens) for each in diagnosis.findings]
        offer_mends(findings, trial, upstream, recorded.mends_on if recorded else ())
    if mends:
        diagnosis.mends = trial.gains()
        # One that spares nothing alone may be what lets another spare its tokens.
        if any(each.spared_tokens for each in diagnosis.mends):
            names = [each.name for each in diagnosis.mends]
            diagnosis.mend_command = proxy_command(upstream, names)
    return diagnosis


def _upstream(recorded: Recorded | None, terms: Terms) -> str | None:
    if recorded and recorded.upstream:
        return recorded.upstream
    return next((f"https://{host}" for host in terms.provider.hosts), None)


def _read_records(path: Path) -> tuple[Recorded | None, list[str]]:
    if not holds_records(path):
        return None, []
    try:
        loaded = load([path])
        is_traffic = not (loaded.info and loaded.info.examination)
        return Recorded.of(loaded) if is_traffic else None, list(loaded.warnings)
    except TtftError as error:
        return None, [f"The records' own times and counts can't be used. {error}"]


def _set_served(seen: Replay, recorded: Recorded, terms: Terms) -> None:
    """What the server did overrules what a model of its cache would do."""
    mean_tokens = seen.tokens / seen.requests
    served_tokens = seen.tokens * recorded.cached_tokens / recorded.tokens
    seen.prefill_ms += seen.requests * (
        terms.prefill_ms(mean_tokens, served_tokens / seen.requests)
        - terms.prefill_ms(mean_tokens, seen.served_tokens / seen.requests)
    )
    seen.prefill_ms = max(seen.prefill_ms, 0.0)
    seen.served_tokens = served_tokens


def _conclude(
    seen: Replay, recorded: Recorded | None, priced: str, warnings: list[str]
) -> LintDiagnosis:
    costs = recorded.costs if recorded else []
    in_text = [each for each in findings_of(claims_on(seen)) if not _is_overruled(each, costs)]
    costs = [cost for cost in costs if not _is_told(cost.finding, in_text)]
    findings = [_from_text(each, seen) for each in in_text]
    findings += [_from_records(cost, seen) for cost in costs]

    tallies = [seen.faults[Why(each.why or "")] for each in in_text]
    regained_tokens = sum(tally.regained_tokens for tally in tallies)
    regained_ms = sum(tally.ms for tally in tallies if tally.regained_tokens) / seen.requests
    cached_share = seen.served_tokens / seen.tokens
    prefill_ms = seen.prefill_ms / seen.requests
    is_slower_than_counted = False
    if recorded and recorded.prefill_ms is not None:
        is_slower_than_counted = recorded.prefill_ms > 2 * prefill_ms + _FIXED_PREFILL_MS
        prefill_ms = recorded.prefill_ms
    if recorded_tokens := sum(cost.tokens for cost in costs):
        regained_tokens += recorded_tokens
        regained_ms += prefill_ms * recorded_tokens / max(seen.tokens - seen.served_tokens, 1)
    regained_ms = min(regained_ms, prefill_ms)
    cacheable_share = min(cached_share + regained_tokens / seen.tokens, 1.0)

    findings = ranked(findings)
    verdict = f"A cache serves {cached_share:.0%} of the prompt tokens"
    if cacheable_share > cached_share + _LEAST_BETTER_SHARE:
        verdict += f", and could serve {cacheable_share:.0%}."
    elif is_slower_than_counted:
        verdict += ", or fewer: the server's prefill takes longer than the rest should."
    elif recorded and recorded.missed_tokens > _LEAST_BETTER_SHARE * recorded.tokens:
        verdict += ". It missed some others that repeat."
    else:
        verdict += ", which is all that it can."
    if findings:
        verdict += f" {findings[0].summary}."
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
        priced=priced,
        warnings=warnings,
    )


def _is_overruled(finding: Finding, costs: list[Cost]) -> bool:
    """A provider's rules only foretell why stable text would miss. The records tell why it did."""
    is_by_rules = finding.why == Why.EXPIRED or finding.cause == no_prefix_cache.CAUSE.name
    return is_by_rules and any(cost.finding.cause != unstable_prefix.CAUSE.name for cost in costs)


def _is_told(finding: Finding, in_text: list[Finding]) -> bool:
    """The text tells more of a change than its fingerprints do."""
    return any(
        each.cause == finding.cause and (each.why == finding.why or each.where == finding.where)
        for each in in_text
    )


def _from_text(finding: Finding, seen: Replay) -> LintFinding:
    tally = seen.faults[Why(finding.why or "")]
    return LintFinding(
        **asdict(finding),
        tokens=round(tally.tokens / seen.requests),
        requests=tally.requests,
        lines=tally.lines,
        excerpts=tally.excerpts,
    )


def _from_records(cost: Cost, seen: Replay) -> LintFinding:
    """A change too rare in the text to be a finding there may still be the one to quote."""
    requests = seen.requests
    examples = [
        tally
        for tally in seen.faults.values()
        if tally.excerpts and tally.example_place == cost.finding.where
    ]
    example = max(examples, key=lambda tally: tally.tokens, default=None)
    fields = asdict(cost.finding)
    fields["gain_ms"] = None if cost.ms is None else round(cost.ms / requests, 1)
    return LintFinding(
        **fields,
        tokens=round(cost.tokens / requests),
        requests=cost.requests,
        lines=example.lines if example else (),
        excerpts=example.excerpts if example else (),
    )


def _warnings(seen: Replay, terms: Terms) -> list[str]:
    """Of what the model of a cache had to assume."""
    warnings = []
    model = seen.models.most_common(1)[0][0]
    if terms.provider is UNKNOWN and (provider := server_of_model(model)):
        warnings.append(
            "Any shared prefix is taken to be cached. For this model's own rules, "
            f"add `--provider {provider.provider_name}`."
        )
    if terms.provider.cache_rules(model, {}).retention_s and not seen.timed_requests:
        warnings.append(
            "The requests have no timestamp, so none is taken to come after its cache expired."
        )
    return warnings
