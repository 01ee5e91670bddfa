"""First turns, which find nothing in any cache. Reading them is due, and is no fault."""

import numpy as np

from ttft.diagnose.thresholds import CACHEABLE_TOKENS, is_cache_hit
from ttft.diagnose.traffic.prompt_tokens import Cached
from ttft.record.stats import Floats
from ttft.record.table import Table

_FEW_OPENINGS = 5  # Among more that nothing goes on from, a fixed delay is as likely.
_DEARER_FACTOR = 1.5  # One whose tokens took longer than this, against the others', met a delay.
_SHORT_SHARE = 0.25


def opening_ms(table: Table, cache: Cached, took_ms: Floats) -> Floats:
    """What each cold first turn may have spent on its tokens. 0 for any other request."""
    computed = np.maximum(cache.tokens - cache.cached, 1)
    is_cold = ~is_cache_hit(np.maximum(cache.shared, cache.cached), cache.tokens)
    is_opening = (table["turn"] == 1) & is_cold & ~table.flag("stranded_share")
    is_opening &= computed >= CACHEABLE_TOKENS
    if is_opening.sum() >= _FEW_OPENINGS:
        is_opening &= np.isin(table["conversation"], table["conversation"][table["turn"] > 1])
    if not is_opening.any():
        return np.zeros(len(took_ms))
    is_short = computed < _SHORT_SHARE * computed[is_opening].min()
    floor_ms = took_ms[is_short].min() if is_short.any() else 0.0
    token_ms = took_ms / computed
    if not is_opening.all():
        is_opening &= token_ms <= _DEARER_FACTOR * np.median(token_ms[~is_opening])
    return np.where(is_opening, np.maximum(took_ms - floor_ms, 0), 0)
