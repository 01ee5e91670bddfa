"""Why a cache did not serve text that was sent before, unchanged."""

from dataclasses import dataclass
from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from ttft.diagnose.traffic.neighbours import Neighbours
from ttft.record.stats import Floats, chance_of_greater
from ttft.record.table import Mask, Table
from ttft.servers.caching import CacheRules
from ttft.servers.known import UNKNOWN
from ttft.servers.server import Server

MOST_SLOTS = 8  # More would not fit the memory of most machines.
_NEVER_SHARE = 0.1  # With fewer hits than this, the few may be luck or a mistake of the clock.
_SEPARATES = 0.8  # A miss must exceed a hit in some trait this often for the trait to explain it.
_KEPT_SHARE = 0.25  # Turns that hit although others came between, for each miss.
_LEAST_PAUSE_S = 1.0
_STALE_FACTOR = 2.0  # Times the oldest prefix that hit.
_LEAST_LOAD_MS = 200
# Not even runs of spaces take this many bytes a token. A count that grows slower was cut.
_MOST_BYTES_A_TOKEN = 10
_CUT_MARGIN_TOKENS = 64
_LEAST_CUT_BYTES = 4000
_APART = 1e10  # Keeps each conversation's running maximum from the last one's.


class Miss(IntEnum):
    NONE = 0
    LOADED = auto()  # The model was loaded anew, with an empty cache.
    TRUNCATED = auto()
    TURNED_OFF = auto()  # By the request.
    ELSEWHERE = auto()  # Another host had it.
    SCATTERED = auto()  # Among hits, and with nothing to tell the two apart.
    EVICTED = auto()
    EXPIRED = auto()
    UNDER_MINIMUM = auto()
    NO_BREAKPOINT = auto()
    NO_REWIND = auto()  # Only a prompt that extends an earlier one hits.
    THINKING_DROPPED = auto()
    NO_CACHE = auto()


@dataclass(frozen=True, slots=True)
class Outcomes:
    """What became of each request's prefix at one server."""

    table: Table
    server: Server
    neighbours: Neighbours
    shared: Floats
    is_hit: Mask  # Of all that was due.
    is_miss: Mask
    had_some: Mask  # A miss may still have been served its opening.
    was_loaded: Mask
    was_cut: Mask
    idle_ms: Floats  # How long the server had had nothing of ours; NaN if unknown.
    outside_ms: Floats  # Time at the server outside its reported prefill; NaN if unknown.


def were_cut(table: Table) -> Mask:
    """Prompts of which the server counted far less than was sent, as it cut them to its context."""
    sizes, tokens = table["prompt_bytes"].astype(float), table["input_tokens"].astype(float)
    slack = tokens - sizes / _MOST_BYTES_A_TOKEN
    is_cut: Mask = (slack < 0) & (sizes > _LEAST_CUT_BYTES)
    rows = np.flatnonzero(~np.isnan(slack + table["conversation"]))
    rows = rows[np.argsort(table["conversation"][rows], kind="stable")]
    apart = _APART * table["conversation"][rows].astype(float)
    has_grown = sizes[rows] + apart >= np.maximum.accumulate(sizes[rows] + apart)
    fell_by = np.maximum.accumulate(slack[rows] + apart) - (slack[rows] + apart)
    is_cut[rows] |= has_grown & (fell_by > _CUT_MARGIN_TOKENS)
    return is_cut & (tokens > 0)


def why_missed(seen: Outcomes) -> NDArray[np.int8]:
    """First what a request shows by itself, then what tells the other misses from the hits."""
    table = seen.table
    rules = seen.server.cache_rules(table.labels("model").commonest() or "", {})
    has_traits = ~table.labels("api").among([None])
    is_unmarked = has_traits & ~table.flag("marks_cache") & _needs_breakpoint(rules)
    why = np.select(
        [
            seen.was_loaded,
            seen.was_cut,
            table.has_feature("cache-off"),
            table.flag("shared_elsewhere"),
            seen.shared < rules.min_tokens,
            is_unmarked,
            table["shared_age_s"] > (rules.retention_s or np.inf),
        ],
        [
            Miss.LOADED,
            Miss.TRUNCATED,
            Miss.TURNED_OFF,
            Miss.ELSEWHERE,
            Miss.UNDER_MINIMUM,
            Miss.NO_BREAKPOINT,
            Miss.EXPIRED,
        ],
        Miss.NONE,
    ).astype(np.int8)
    why[~seen.is_miss] = Miss.NONE
    if (others := seen.is_miss & (why == Miss.NONE)).any():
        why[others] = _by_contrast(seen, others)
        _single_out(seen, why)
    return why


def _single_out(seen: Outcomes, why: NDArray[np.int8]) -> None:
    """Where misses are of several kinds, one may still differ from every turn that hit."""
    table, between = seen.table, seen.neighbours.others_between
    if not (kept := seen.is_hit & table.flag("extends")).any():
        return
    if not (between[kept] > 0).any():
        why[np.isin(why, (Miss.SCATTERED, Miss.EXPIRED)) & (between > 0)] = Miss.EVICTED
    ages_s = table["shared_age_s"]
    is_stale = ages_s > _STALE_FACTOR * max(ages_s[kept].max(), _LEAST_PAUSE_S)
    why[np.isin(why, (Miss.SCATTERED, Miss.EVICTED)) & (between == 0) & is_stale] = Miss.EXPIRED


def _needs_breakpoint(rules: CacheRules) -> bool:
    return rules.marker is not None and not rules.marks_the_end


def _exceeds(values: Floats, misses: Mask, hits: Mask, margin: float) -> bool:
    if not hits.any() or np.isnan(values).any():
        return False
    return chance_of_greater(values[misses], values[hits] + margin) >= _SEPARATES


def _by_contrast(seen: Outcomes, misses: Mask) -> Miss:
    table, hits, between = seen.table, seen.is_hit, seen.neighbours.others_between
    ages_s, extends = table["shared_age_s"], table.flag("extends")
    is_displaced = (between[misses] > 0).mean() >= _SEPARATES
    thinks = table.flag("reasoning_events") | table.flag("reasoning_tokens")

    if hits.sum() < _NEVER_SHARE * (hits.sum() + misses.sum()):
        has_cache = seen.server.caches_by_slot or bool(
            seen.had_some[misses].mean() > 0.5 or hits.any()
        )
        # A count of a few tokens, those of the template, still shows that the cache is on.
        has_cache |= bool(table.flag("cached_tokens")[misses].mean() > 0.5)
        if is_displaced and has_cache:
            return Miss.EVICTED
        if extends[misses].mean() > 0.5 and thinks[misses].mean() > 0.5:
            return Miss.THINKING_DROPPED
        # Only a miss with nothing between shows a cache to be off, if the server may have slots.
        is_crowded_out = (between[misses] > 0).all() and np.median(between[misses]) < MOST_SLOTS
        if is_crowded_out and seen.server is UNKNOWN:
            return Miss.EVICTED
        if not hits.any() or np.isnan(ages_s).all():
            return Miss.NO_CACHE
    if np.isnan(ages_s[misses]).all():  # No fingerprints say when, or what came between.
        return Miss.SCATTERED
    if extends[hits].mean() >= _SEPARATES and (~extends[misses]).mean() >= _SEPARATES:
        return Miss.EVICTED if is_displaced and not (between[hits] > 0).any() else Miss.NO_REWIND
    by_others = chance_of_greater(between[misses], between[hits])
    by_age = chance_of_greater(ages_s[misses], ages_s[hits])
    if is_displaced and by_others >= max(_SEPARATES, by_age - 0.05):
        return Miss.EVICTED
    # An age counts from the last request's start, so a slow answer can hide a pause after it.
    follows_pause = _exceeds(seen.idle_ms, misses, hits, 1000 * _LEAST_PAUSE_S)
    if follows_pause and _exceeds(seen.outside_ms, misses, hits, _LEAST_LOAD_MS):
        return Miss.LOADED
    if follows_pause or (by_age >= _SEPARATES and np.nanmedian(ages_s[misses]) >= _LEAST_PAUSE_S):
        return Miss.EXPIRED
    # One replica keeps an opening that all prompts share, and drops each conversation's own part.
    outlasts_others = hits & extends & (between > 0)
    is_kept_at_times = outlasts_others.sum() > _KEPT_SHARE * misses.sum()
    if is_displaced and seen.server.caches_by_slot and not is_kept_at_times:
        return Miss.EVICTED
    return Miss.SCATTERED
