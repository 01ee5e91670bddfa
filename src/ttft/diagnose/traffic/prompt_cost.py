"""How much of the prefill a working cache, a shorter prompt or a faster server would save."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ttft.diagnose.finding import Cause
from ttft.diagnose.traffic.baseline import Baseline
from ttft.record.stats import Floats

MIN_BUDGET_TOKENS = 256  # Few applications could make do with less.
_MIN_HIT_TOKENS = 64  # A chat template's opening is a hit in any traffic.
_MIN_HITS = 3


@dataclass(slots=True)
class PromptCost:
    causes: dict[Cause, Floats] = field(default_factory=dict)
    ms_per_token: float = 0.0
    budget_tokens: int = MIN_BUDGET_TOKENS
    hit_share: float | None = None  # None if no cached tokens are reported.
    missed_tokens: float = 0.0  # Of a typical miss.
    has_slope: bool = False  # Otherwise a fixed cost may have been taken for prefill.


class Sizes(NamedTuple):
    """Of each prompt, in tokens."""

    whole: Floats  # 0 where unknown.
    cached: Floats  # NaN where unknown.
    cacheable: Floats  # The same.
    stranded: Floats  # Sent before, but behind a change.


def prompt_cost(
    prefill_ms: Floats, sizes: Sizes, baseline: Baseline | None, allowed_ms: float
) -> PromptCost:
    tokens, cached, planned_cached, stranded = sizes
    cost, hit_tokens = PromptCost(), np.nan_to_num(cached)
    uncached = np.maximum(tokens - hit_tokens, 1)
    # Prompts too alike to show a slope are taken to cost in proportion to their length.
    by_tokens_ms = prefill_ms * (tokens > 0)
    if baseline and baseline.has_slope:
        cost.has_slope = True
        expected_ms = np.maximum(baseline.expected_ms(tokens, hit_tokens), 1e-9)
        by_tokens_ms = prefill_ms * baseline.prefill_ms(tokens, hit_tokens) / expected_ms
    per_token_ms = by_tokens_ms / uncached
    cost.ms_per_token = float(np.median(per_token_ms))

    if not np.isnan(cached).all():
        is_hit = hit_tokens > np.maximum(_MIN_HIT_TOKENS, 0.1 * tokens)
        cost.hit_share = float(is_hit[~np.isnan(cached)].mean())
        could_hit = planned_cached
        if np.isnan(planned_cached).all() and is_hit.sum() >= _MIN_HITS:
            could_hit = _like_the_hits(tokens, hit_tokens[is_hit], tokens[is_hit])
        missed = np.where(is_hit | np.isnan(cached), 0, np.nan_to_num(could_hit - hit_tokens))
        missed = np.clip(missed, 0, uncached - 1) * (missed > _MIN_HIT_TOKENS)
        if missed.any():
            cost.missed_tokens = float(np.median(missed[missed > 0]))
            cause = Cause.CACHE_ROUTING if is_hit.any() else Cause.NO_PREFIX_CACHE
            cost.causes[cause] = per_token_ms * missed
            prefill_ms, uncached = prefill_ms - cost.causes[cause], uncached - missed

    if (stranded := np.minimum(stranded, uncached - 1)).any():
        cost.causes[Cause.UNSTABLE_PREFIX] = per_token_ms * stranded
        prefill_ms, uncached = prefill_ms - cost.causes[Cause.UNSTABLE_PREFIX], uncached - stranded

    if cost.ms_per_token > 0:
        cost.budget_tokens = max(
            int(float(f"{allowed_ms / cost.ms_per_token:.2g}")), MIN_BUDGET_TOKENS
        )
    cost.causes[Cause.LONG_PROMPT] = per_token_ms * np.maximum(uncached - cost.budget_tokens, 0)
    # A faster server speeds all prompts alike, until the typical one is quick enough.
    typical_ms = float(np.median(prefill_ms))
    cost.causes[Cause.SLOW_PREFILL] = prefill_ms * max(1 - allowed_ms / max(typical_ms, 1e-9), 0)
    return cost


def _like_the_hits(tokens: Floats, hit_tokens: Floats, hit_lengths: Floats) -> Floats:
    """Hits are either of one length, as of a system prompt, or one share, as of a history."""
    length, share = float(np.median(hit_tokens)), float(np.median(hit_tokens / hit_lengths.clip(1)))
    if abs(hit_tokens - length).mean() < abs(hit_tokens - share * hit_lengths).mean():
        return np.where(tokens > length, length, 0.0)  # A shorter prompt can't hold that prefix.
    return share * tokens
