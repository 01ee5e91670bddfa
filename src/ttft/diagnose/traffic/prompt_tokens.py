"""Which of each prompt's tokens were computed, which of those needlessly, and what each cost."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ttft.apis.traits import MEDIA
from ttft.diagnose.thresholds import TEMPLATE_TOKENS, is_cache_hit
from ttft.diagnose.traffic.baseline import Baseline
from ttft.diagnose.traffic.hits import judge_misses
from ttft.diagnose.traffic.misses import Miss
from ttft.record.stats import Floats
from ttft.record.table import Mask, Table

_LEAST_HITS = 3  # To tell from them what the misses could have had.
# Shares of bytes are not quite shares of tokens, and caches work in blocks.
ROUGH_SHARE = 0.2
_DENSE_BYTES = 3  # A token, in text as dense as code.


@dataclass(frozen=True, slots=True)
class Cached:
    """What a cache was due to serve of each prompt, and what it did."""

    tokens: Floats  # The whole prompt; 0 where unknown.
    shared: Floats  # Sent before, from its start; 0 where unknown.
    cached: Floats  # As reported, else as judged by the clock, else as was due.
    is_known: Mask  # Reported or judged.
    is_judged: bool

    @property
    def is_due(self) -> Mask:
        return is_cache_hit(self.shared, self.tokens) & self.is_known

    @property
    def is_assumed(self) -> Mask:
        return is_cache_hit(self.shared, self.tokens) & ~self.is_known

    @property
    def missed(self) -> Floats:
        missed = np.where(self.is_known, self.shared - self.cached, 0)
        return np.where(missed > TEMPLATE_TOKENS + ROUGH_SHARE * self.shared, missed, 0)

    @property
    def hit_share(self) -> float | None:
        """Of the requests for which that is known."""
        is_hit = is_cache_hit(self.cached, self.tokens)
        return float(is_hit[self.is_known].mean()) if self.is_known.any() else None


def cached_tokens(table: Table, took_ms: Floats, is_alone: Mask, was_cut: Mask) -> Cached:
    """`took_ms` is the prefill, or as near to it as is known."""
    tokens = table.prompt_tokens
    usual_tokens = 0 if np.isnan(tokens).all() else float(np.nanmedian(tokens))
    whole = np.nan_to_num(tokens, nan=usual_tokens).astype(float)
    most = np.maximum(whole - 1, 0)
    reported = np.minimum(table["cached_tokens"], most)
    is_told, is_hit = ~np.isnan(reported), is_cache_hit(reported, whole)
    shared = np.fmax(table["planned_cached_tokens"], table["shared_share"] * whole)
    if np.isnan(shared).all() and is_hit.sum() >= _LEAST_HITS:
        shared = np.where(is_hit, reported, _like_the_hits(whole, reported[is_hit], whole[is_hit]))
    shared = np.minimum(np.nan_to_num(shared), most)

    is_miss = None
    # Some gateways report 0 whatever happened, but only a plain saving on the clock overrules that.
    if shared.any() and not is_hit.any():
        is_reported = not np.isnan(table["prefill_ms"]).any()
        is_miss = judge_misses(took_ms, whole, shared, is_alone, is_reported)
    if is_miss is None or (is_told.any() and is_miss[shared > 0].mean() > ROUGH_SHARE):
        due = np.where(was_cut, 0, shared)  # A cut moves as the prompt grows.
        cached = np.where(is_told, reported, due)
        return Cached(whole, shared, cached, is_told | was_cut, is_judged=False)
    everyone = np.ones(len(whole), np.bool_)
    return Cached(whole, shared, np.where(is_miss, 0, shared), everyone, is_judged=True)


def _like_the_hits(tokens: Floats, hit_tokens: Floats, hit_lengths: Floats) -> Floats:
    """Hits are either of one length, as of a system prompt, or one share, as of a history."""
    length = float(np.median(hit_tokens))
    share = float(np.median(hit_tokens / hit_lengths.clip(1)))
    if abs(hit_tokens - length).mean() < abs(hit_tokens - share * hit_lengths).mean():
        return np.where(tokens > length, length, 0.0)  # A shorter prompt can't hold that prefix.
    return share * tokens


@dataclass(frozen=True, slots=True)
class PromptTokens:
    """The four counts sum to what was computed."""

    missed: Floats  # Sent before, unchanged.
    stranded: Floats  # Sent before, but behind a change.
    attached: Floats  # Of images, sound and files.
    new: Floats
    why_missed: NDArray[np.int8]  # Of `Miss`.
    token_ms: Floats
    # Whether the server or the clock shows that time goes to tokens. If not, `token_ms` is a bound.
    is_priced: bool

    def missed_ms(self, kind: Miss) -> Floats | float:
        is_kind = self.why_missed == kind
        return np.where(is_kind, self.missed * self.token_ms, 0) if is_kind.any() else 0.0

    @property
    def usual_token_ms(self) -> float:
        """Long prompts count for more, as short ones are mostly floor."""
        computed = self.missed + self.stranded + self.attached + self.new
        return float(np.median(self.token_ms[computed >= np.median(computed)]))


def _attached_tokens(table: Table, tokens: Floats) -> Floats:
    """Those that the text can't account for, where a request brings something else too."""
    has_media = np.any([table.has_feature(name) for name in MEDIA], axis=0)
    return np.where(has_media, np.nan_to_num(tokens - table["prompt_bytes"] / _DENSE_BYTES), 0)


def split_prompts(
    table: Table,
    cache: Cached,
    why_missed: NDArray[np.int8],
    prefill_ms: Floats,
    baseline: Baseline | None,
    prices_media: bool,
) -> PromptTokens:
    tokens, cached = cache.tokens, cache.cached
    computed = np.maximum(tokens - cached, 1)
    by_tokens_ms = np.where(tokens > 0, prefill_ms, 0)
    has_slope = baseline is not None and baseline.has_slope
    is_told = not np.isnan(table["prefill_ms"]).all()
    if baseline and (has_slope or (baseline.has_lengths and not is_told)):
        by_tokens_ms = prefill_ms * baseline.token_share(tokens, cached)
    missed = np.minimum(cache.missed, computed - 1)
    # A server that found more than the prefix did not compute it again.
    stranded = table.known("stranded_share") * tokens - np.maximum(cached - cache.shared, 0)
    # Variants of one prompt that push each other out of the cache are missed for that change.
    is_variant = (why_missed == Miss.EVICTED) & ~table.labels("broke_at").among([None])
    is_variant &= ~table.flag("stranded_share")
    stranded = np.maximum(stranded, 0) + np.where(is_variant, missed, 0)
    missed = np.where(is_variant, 0, missed)
    stranded = np.minimum(stranded, computed - missed - 1)
    new = computed - missed - stranded
    attached = np.clip(_attached_tokens(table, tokens), 0, new - 1) if prices_media else 0 * new
    # A reported prefill gives a token's cost only if it is known which tokens were computed.
    is_reported = is_told and cache.is_assumed.mean() < 0.5
    return PromptTokens(
        missed=missed,
        stranded=stranded,
        attached=attached,
        new=new - attached,
        why_missed=why_missed,
        token_ms=by_tokens_ms / computed,
        is_priced=bool(has_slope or is_reported) or cache.is_judged,
    )
