"""Telling which requests met a server that was still starting.

It takes later requests to tell, so this is worked out when a file is read.
"""

import numpy as np

from ttft.inputs.sources import Loaded

# A warm Ollama reports up to a few hundred milliseconds of "loading" on every request.
_LOAD_MS = 500.0
_SLOWER_BY = 2.0
_SLOWER_BY_MS = 100.0


def mark_cold(loaded: Loaded) -> None:
    """Cold are those for which the server reports loading, and a start far slower than the rest."""
    table = loaded.table
    answered = table.where(table.ok & ~np.isnan(table["ttft_ms"]))
    loads_ms = np.nan_to_num(answered["load_ms"])
    if len(answered):
        answered.set_cold(loads_ms > _LOAD_MS + (loads_ms.min() if len(answered) > 1 else 0))
    # A doctor's or a sweep's later steps are slow for reasons of their own.
    steps = answered.labels("step").codes
    answered = answered.where(steps <= steps[:1].sum() + 1)
    if len(answered) < 3 or loaded.info is None:  # Only a run's first request began anything.
        return
    waits_ms = answered["ttft_ms"] - np.nan_to_num(answered["send_lag_ms"])
    overlaps_first = answered.due_at < answered.due_at[0] + answered["ttft_ms"][0] / 1000 - 1e-3
    others = ~overlaps_first if (~overlaps_first).sum() >= 3 else np.arange(len(answered)) > 0
    usual_ms = max(_SLOWER_BY * np.median(waits_ms[others]), np.quantile(waits_ms[others], 0.9))
    # A longer prompt is slower without being cold, and so is one whose prefix is not cached yet.
    uncached = np.nan_to_num(answered["input_tokens"], nan=1) - np.nan_to_num(
        answered["cached_tokens"]
    )
    length_factor = np.maximum(uncached / max(float(np.median(uncached[others])), 1.0), 1)
    is_slow = waits_ms > usual_ms * length_factor + _SLOWER_BY_MS
    if is_slow[0]:
        answered.set_cold(is_slow & overlaps_first)
