"""What the diagnosis of the same records says of the cache, so that the lint says the same."""

from dataclasses import dataclass

import numpy as np

from ttft.diagnose.causes import (
    cache_eviction,
    cache_routing,
    context_truncated,
    model_reload,
    no_prefix_cache,
    unstable_prefix,
)
from ttft.diagnose.finding import Finding
from ttft.diagnose.mended import mends_that_were_on
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.traffic.mend_offers import upstream_of
from ttft.diagnose.verdicts.traffic import diagnose_traffic
from ttft.inputs.sources import Loaded

_MOST_UNREPORTED_SHARE = 0.5
_PREFIX_CAUSES = {
    each.CAUSE.name: each.CAUSE
    for each in (
        cache_eviction,
        cache_routing,
        context_truncated,
        model_reload,
        no_prefix_cache,
        unstable_prefix,
    )
}


@dataclass(frozen=True, slots=True)
class Cost:
    """A finding, with its sums over all requests."""

    finding: Finding
    requests: int = 0
    tokens: float = 0.0
    ms: float | None = None


@dataclass(frozen=True, slots=True)
class Recorded:
    requests: int
    tokens: float
    cached_tokens: float
    missed_tokens: float  # Sent before, unchanged, and yet computed again.
    tokens_are_estimated: bool
    knows_hits: bool  # By the server's counts, or by the clock.
    knows_prompts: bool  # By their fingerprints.
    token_ms: float
    is_priced: bool  # If not, `token_ms` is at most that.
    prefill_ms: float | None  # The mean by the server's own figures, if most requests have one.
    costs: list[Cost]
    upstream: str | None
    mends_on: set[str]

    @classmethod
    def of(cls, loaded: Loaded) -> "Recorded":
        diagnosis = diagnose_traffic(loaded, Assumptions())
        largest = diagnosis.traffics[0]
        servers = largest.servers  # Of all groups.
        prefills_ms = np.concatenate([each.table["prefill_ms"] for each in diagnosis.traffics])
        is_reported = np.isnan(prefills_ms).mean() < _MOST_UNREPORTED_SHARE
        return cls(
            requests=sum(len(at.rows) for at in servers),
            tokens=sum(float(at.cache.tokens.sum()) for at in servers),
            cached_tokens=sum(float(at.cache.cached.sum()) for at in servers),
            missed_tokens=sum(float(at.prompts.missed.sum()) for at in servers),
            tokens_are_estimated=bool(np.isnan(largest.table["input_tokens"]).any()),
            knows_hits=any(at.cache.is_known.any() for at in servers),
            knows_prompts=not np.isnan(largest.table["shared_share"]).all(),
            token_ms=largest.busiest.prompts.usual_token_ms,
            is_priced=largest.busiest.prompts.is_priced,
            prefill_ms=float(np.nanmean(prefills_ms)) if is_reported else None,
            costs=[
                _cost(finding, traffic)
                for group, traffic in zip(diagnosis.groups, diagnosis.traffics, strict=True)
                for finding in group.findings
                if finding.cause in _PREFIX_CAUSES
            ],
            upstream=upstream_of(loaded.table),
            mends_on=mends_that_were_on(loaded.table),
        )


def _cost(finding: Finding, traffic: Traffic) -> Cost:
    """A finding keeps only its gain at percentiles, so its cause is asked for the rest."""
    claims = _PREFIX_CAUSES[finding.cause].in_traffic(traffic)
    costs_ms = next(each.costs_ms for each in claims if each.evidence == finding.evidence)
    if costs_ms is None:
        return Cost(finding)
    if finding.cause == unstable_prefix.CAUSE.name:
        tokens = traffic.gathered(lambda at: at.prompts.stranded)
    else:
        tokens = traffic.gathered(lambda at: at.prompts.missed)
    met = traffic.affected_by(costs_ms)
    return Cost(
        finding,
        requests=len(met.table) if met else 0,
        tokens=float(tokens[costs_ms > 0].sum()),
        ms=float(costs_ms.sum()),
    )
