"""Which of each prompt's tokens were computed, which of those needlessly, and what each cost."""

from dataclasses import dataclass

import numpy as np

from ttft.diagnose.thresholds import TEMPLATE_TOKENS, is_cache_hit
from ttft.diagnose.traffic.baseline import Baseline
from ttft.record.stats import Floats
from ttft.record.table import Table

_LEAST_HITS = 3  # To tell from them what the misses could have had.


@dataclass(slots=True)
class PromptTokens:
    """The three counts sum to what was computed."""

    missed: Floats  # A cache could have served them.
    stranded: Floats  # Sent before, but behind a change.
    new: Floats
    token_ms: Floats
    hit_share: float | None  # None if no cached tokens are reported.

    @property
    def missed_ms(self) -> Floats:
        return self.missed * self.token_ms

    @property
    def usual_token_ms(self) -> float:
        return float(np.median(self.token_ms))


def split_prompts(
    table: Table, tokens: Floats, prefill_ms: Floats, baseline: Baseline | None
) -> PromptTokens:
    reported = np.minimum(table["cached_tokens"], tokens)
    cached, is_told = np.nan_to_num(reported), ~np.isnan(reported)
    computed = np.maximum(tokens - cached, 1)
    # Prompts too alike to show a slope are taken to cost in proportion to their length.
    by_tokens_ms = np.where(tokens > 0, prefill_ms, 0)
    if baseline and baseline.has_slope:
        due_ms = np.maximum(baseline.fit.ttft_ms(tokens, cached), 1e-9)
        by_tokens_ms = prefill_ms * baseline.fit.prefill_ms(tokens, cached) / due_ms

    is_hit = is_cache_hit(cached, tokens)
    could_hit = np.fmax(table["planned_cached_tokens"], table["shared_share"] * tokens)
    if np.isnan(could_hit).all() and is_hit.sum() >= _LEAST_HITS:
        could_hit = _like_the_hits(tokens, cached[is_hit], tokens[is_hit])
    missed = np.where(is_told & ~is_hit, np.nan_to_num(could_hit - cached), 0)
    missed = np.where(missed > TEMPLATE_TOKENS, np.minimum(missed, computed - 1), 0)
    stranded = np.minimum(table.known("stranded_share") * tokens, computed - missed - 1)
    return PromptTokens(
        missed=missed,
        stranded=stranded,
        new=computed - missed - stranded,
        token_ms=by_tokens_ms / computed,
        hit_share=float(is_hit[is_told].mean()) if is_told.any() else None,
    )


def _like_the_hits(tokens: Floats, hit_tokens: Floats, hit_lengths: Floats) -> Floats:
    """Hits are either of one length, as of a system prompt, or one share, as of a history."""
    length = float(np.median(hit_tokens))
    share = float(np.median(hit_tokens / hit_lengths.clip(1)))
    if abs(hit_tokens - length).mean() < abs(hit_tokens - share * hit_lengths).mean():
        return np.where(tokens > length, length, 0.0)  # A shorter prompt can't hold that prefix.
    return share * tokens
