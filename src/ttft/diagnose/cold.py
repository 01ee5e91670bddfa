"""Telling which requests met a server that was still starting.

It takes later requests to tell, so this is worked out when a file is read.
"""

import numpy as np

from ttft.diagnose.thresholds import WARM_LOAD_MS
from ttft.inputs.sources import Loaded
from ttft.record.table import Column, Table

# A run's start was cold if it was this much slower than the rest, beyond their slowest tenth.
_SLOWER_BY = 2.0
_SLOWER_BY_MS = 100.0
_LEAST_OTHERS = 3
_LOAD_FACTOR = 2.5


def reported_loading_ms(table: Table) -> Column:
    """The time for which the server says that it really loaded the model; 0 if it was warm."""
    loads_ms = table.known("load_ms")
    # A small model loads in less than a large one's warm overhead, so the quickest set the bar too.
    least_ms = _LOAD_FACTOR * loads_ms.min(initial=np.inf) + _SLOWER_BY_MS
    return np.where(loads_ms > min(WARM_LOAD_MS, least_ms), loads_ms, 0)


def mark_cold(loaded: Loaded) -> None:
    """Cold are those for which the server reports loading, and a start far slower than the rest."""
    table = loaded.table
    answered = table.where(table.ok & ~np.isnan(table["ttft_ms"]))
    was_loading = reported_loading_ms(answered) > 0
    if len(answered) == 1 or not was_loading.all():  # A load on every request is the usual wait.
        answered.where(was_loading).set("cold", 1)
    if loaded.info is not None:  # Only a run's first request began anything.
        _mark_slow_start(answered)


def _mark_slow_start(answered: Table) -> None:
    # A doctor's or a sweep's later steps are slow for reasons of their own.
    steps = answered.labels("step").codes
    answered = answered.where(steps <= steps[:1].sum() + 1)
    if len(answered) < _LEAST_OTHERS:
        return
    waits_ms = answered["ttft_ms"] - answered.known("send_lag_ms")
    first_token_at = answered.due_at[0] + answered["ttft_ms"][0] / 1000
    overlaps_first = answered.due_at < first_token_at - 1e-3
    others = ~overlaps_first
    if others.sum() < _LEAST_OTHERS:
        others = np.arange(len(answered)) > 0
    usual_ms = max(_SLOWER_BY * np.median(waits_ms[others]), np.quantile(waits_ms[others], 0.9))
    # A longer prompt is slower without being cold, and so is one whose prefix is not cached yet.
    uncached = np.nan_to_num(answered["input_tokens"], nan=1) - answered.known("cached_tokens")
    length_factor = np.maximum(uncached / max(float(np.median(uncached[others])), 1.0), 1)
    is_slow = waits_ms > usual_ms * length_factor + _SLOWER_BY_MS
    if is_slow[0]:
        answered.where(is_slow & overlaps_first).set("cold", 1)
