"""Whether one kind of request is slower than another, by more than chance."""

import math
import statistics
from collections.abc import Sequence
from functools import cache

from ttft.diagnose.probes.samples import Timing

# An examination makes about ten comparisons, and may raise a false alarm one time in twenty.
_CHANCE = 0.005
# Student's t for that chance on one side, by degrees of freedom.
_CRITICAL_T = {2: 9.92, 3: 5.84, 4: 4.60, 5: 4.03, 6: 3.71, 8: 3.36, 10: 3.17, 15: 2.95, 30: 2.75}


def gap_between(slower_ms: Sequence[float], quicker_ms: Sequence[float]) -> Timing:
    """The usual difference, and how far below that the truth may lie.

    The t-test can decide on three of each, and the rank test in spite of an outlier.
    """
    differences_ms = sorted(slow - quick for slow in slower_ms for quick in quicker_ms)
    if not differences_ms:
        return Timing(0.0, math.inf)
    gap_ms = statistics.median(differences_ms)
    least_ms = _least_by_t(slower_ms, quicker_ms)
    if (rank := _critical_rank(len(slower_ms), len(quicker_ms))) is not None:
        least_ms = max(least_ms, differences_ms[rank])
    return Timing(gap_ms, max(gap_ms - least_ms, 0.0))


def _least_by_t(slower_ms: Sequence[float], quicker_ms: Sequence[float]) -> float:
    groups = (slower_ms, quicker_ms)
    if min(map(len, groups)) < 2:
        return -math.inf
    freedom = sum(len(group) - 1 for group in groups)
    pooled = sum(statistics.variance(group) * (len(group) - 1) for group in groups) / freedom
    error_ms = math.sqrt(sum(pooled / len(group) for group in groups))
    critical = min(value for degrees, value in _CRITICAL_T.items() if degrees <= freedom)
    return statistics.fmean(slower_ms) - statistics.fmean(quicker_ms) - critical * error_ms


def _critical_rank(count: int, other_count: int) -> int | None:
    """The most pairs that may be the wrong way round (Mann and Whitney). None if too few."""
    allowed = _CHANCE * math.comb(count + other_count, count)
    pairs = 0
    while (allowed := allowed - _orders(count, other_count, pairs)) >= 0:
        pairs += 1
    return pairs - 1 if pairs else None


@cache
def _orders(count: int, other_count: int, pairs: int) -> int:
    """How many orders of two groups have exactly this many pairs the wrong way round."""
    if pairs < 0:
        return 0
    if not count or not other_count:
        return 1 if pairs == 0 else 0
    ends_in_first = _orders(count - 1, other_count, pairs - other_count)
    return ends_in_first + _orders(count, other_count - 1, pairs)
