"""How far off a machine's speed may be, and whether a load is then more than it can serve.

A prediction's range comes from running the same load at both ends of that speed. So it is narrow
on an idle server, and wide near saturation, where a queue magnifies a small error.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ttft.predict.machine import Machine
from ttft.predict.physics import fitted
from ttft.record.stats import Floats, Interval
from ttft.workload.load import Load

# A profile covers a minute, and a shared host's steps have since taken 1.4 times as long.
_DRIFT_ERROR = 0.3
_MOST_ERROR = 0.75  # Four times as slow.
_MOST_STEADY_REQUESTS = 2000  # Of a load that never changes, more would tell nothing new.
_LEAST_TREND_REQUESTS = 20
# From a run's second quarter to its last, an overload's waits grow by 7/3, and those of a server
# that is exactly full by the root of that.
_GROWTH = 1.5
_LEAST_OVERLOAD = 0.02  # Seconds that the wait grows by, in each second.


def slowness_range(machine: Machine) -> Interval:
    """The least and the most that a step may take, as multiples of its predicted time."""
    errors = []
    if profile := machine.profile:
        errors.append(_DRIFT_ERROR)
        if profile.prefill_tokens_per_s and profile.prefill_tokens_per_s_interval:
            low, high = profile.prefill_tokens_per_s_interval
            errors.append(min((high - low) / 2 / profile.prefill_tokens_per_s, _MOST_ERROR))
    if machine.assumptions or not profile:
        errors.append(fitted()["cross_validation"]["p90_error"])
    error = min(math.hypot(*errors), _MOST_ERROR)  # Their causes are independent.
    return round(1 / (1 + error), 2), round(1 / (1 - error), 2)


def fast_and_slow(machine: Machine) -> tuple[Machine, Machine]:
    least, most = slowness_range(machine)
    return replace(machine, slowness=least), replace(machine, slowness=most)


def sample_of(load: Load) -> Load:
    """Enough of a load to find its range, which keeps a long simulation from taking thrice."""
    is_steady = not load.is_trace and load.ramp_to is None and not load.given
    enough = max(_MOST_STEADY_REQUESTS, 10 * load.most_users, round(120 * (load.rate_per_s or 0)))
    if is_steady and (load.estimate()[0] or math.inf) > enough:
        return replace(load, requests=enough)
    return load


def is_saturated(load: Load, due_s: Floats, waits_ms: Floats) -> bool:
    """Whether the queue was still growing at the end, so that a longer run would wait longer.

    Users who await their answers can't overload a server. A failed request's wait is not finite.
    """
    is_answered = np.isfinite(waits_ms)
    if load.most_users or is_answered.sum() < _LEAST_TREND_REQUESTS:
        return False
    order = np.argsort(due_s[is_answered], kind="stable")
    due_s, waits_s = due_s[is_answered][order], waits_ms[is_answered][order] / 1000
    _, second, _, last = np.array_split(np.arange(len(due_s)), 4)
    earlier_s, later_s = waits_s[second].mean(), waits_s[last].mean()
    elapsed_s = due_s[last].mean() - due_s[second].mean()
    is_growing = later_s > max(_GROWTH * earlier_s, earlier_s + _LEAST_OVERLOAD * elapsed_s)
    queue_ends_s = np.maximum.accumulate(due_s + waits_s)
    half = len(due_s) // 2
    was_never_empty = (queue_ends_s[half - 1 : -1] > due_s[half:]).all()
    return bool(is_growing and was_never_empty)


def range_of(values_ms: Iterable[float], is_open: bool = False) -> Interval:
    """A faster server is not quicker in every figure, so either end may come from any run."""
    known_ms = [ms for ms in values_ms if not math.isnan(ms)] or [math.nan]
    return min(known_ms), math.inf if is_open else max(known_ms)


def range_to_json(range_ms: Interval) -> list[float | None]:
    return [round(ms, 2) if math.isfinite(ms) else None for ms in range_ms]
