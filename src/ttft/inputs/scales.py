"""The unit of a column that names none, from the other columns and from what is possible."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ttft.record.stats import Floats


class Unit(NamedTuple):
    ending: str  # Of a name in --column.
    words: str
    ms: float


DAYS = Unit("days", "a spreadsheet's day numbers", 86_400_000.0)
SECONDS = Unit("s", "seconds", 1e3)
MILLISECONDS = Unit("ms", "milliseconds", 1.0)
_FINER = (Unit("us", "microseconds", 1e-3), Unit("ns", "nanoseconds", 1e-6))

# Of a median.
_SHORTEST_WAIT_MS, _LONGEST_WAIT_MS = 1.0, 600_000.0
_SHORTEST_GAP_MS, _LONGEST_GAP_MS = 0.2, 5000.0
# A median wait below this is likelier in seconds than in milliseconds.
_SECONDS_BELOW = 20
# Two columns that time the same thing may differ this much, by rounding and by where they start.
_SLACK = 3.0
_WAITS = ("ttft_ms", "ttfv_ms")


def typical(values: Floats | None) -> float:
    """The median of what is positive, or NaN."""
    if values is None or not (values > 0).any():
        return math.nan
    return float(np.median(values[values > 0]))


def duration_units(
    name: str, number: float, known_ms: Mapping[str, float], timed_ms: float = math.nan
) -> list[Unit]:
    """Those that a column's median `number` may be in, the likeliest first.

    `known_ms` has other columns' medians, and `timed_ms` is the same span by the rows' own times.
    """
    for unit in (SECONDS, MILLISECONDS, *_FINER):
        if timed_ms / _SLACK <= number * unit.ms <= timed_ms * _SLACK:
            return [unit]
    least_ms, most_ms = _bounds_ms(name, known_ms)
    usual = [SECONDS, MILLISECONDS] if number < _SECONDS_BELOW else [MILLISECONDS, SECONDS]
    for units in (usual, _FINER):
        if possible := [unit for unit in units if least_ms <= number * unit.ms <= most_ms]:
            return possible
    return usual


def _bounds_ms(name: str, known_ms: Mapping[str, float]) -> tuple[float, float]:
    """The first token comes after the phases that lead to it, and before the end."""
    if name in _WAITS:
        phases_ms = max(known_ms.get("queue_ms", 0), known_ms.get("prefill_ms", 0))
        end_ms = known_ms.get("e2e_ms", math.inf)
        return max(_SHORTEST_WAIT_MS, phases_ms / _SLACK), min(_LONGEST_WAIT_MS, end_ms * _SLACK)
    if name == "itl_ms":
        return _SHORTEST_GAP_MS, _LONGEST_GAP_MS
    if name == "e2e_ms":
        return max(_SHORTEST_WAIT_MS, known_ms.get("ttft_ms", 0) / _SLACK), _LONGEST_WAIT_MS
    if name == "decode_ms":
        return _SHORTEST_WAIT_MS, _LONGEST_WAIT_MS
    return 0.0, known_ms.get("ttft_ms", _LONGEST_WAIT_MS) * _SLACK


def clock_units(wait: float, known_ms: Mapping[str, float], may_be_day_numbers: bool) -> list[Unit]:
    """For times that are no Unix times. `wait` is their median span to the first token, or NaN."""
    if math.isnan(wait):
        return [DAYS, SECONDS] if may_be_day_numbers else [SECONDS]
    units = duration_units("ttft_ms", wait, known_ms, known_ms.get("ttft_ms", math.nan))
    if not may_be_day_numbers or wait * DAYS.ms > _LONGEST_WAIT_MS:
        return units
    return [DAYS, SECONDS] if wait * SECONDS.ms >= _SHORTEST_WAIT_MS else [DAYS]
