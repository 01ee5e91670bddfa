"""What a cause costs at each percentile: every request is recomputed without it."""

from typing import NamedTuple

import numpy as np

from ttft.record.profile import Interval
from ttft.record.table import Column

SHARES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
_RESAMPLES = 100
_SAMPLE = 10_000


class Gain(NamedTuple):
    ms: float
    interval_ms: Interval  # 95%
    likely_ms: float  # Three resamples in four gain at least this.


class Gains:
    """Resamples blocks of neighbours, as they are alike. Past 10,000 requests it takes an even
    sample of them, so an interval is wider than it need be."""

    def __init__(self, wait_ms: Column) -> None:
        self._wait_ms = wait_ms
        self._shares = list(SHARES.values())
        before_ms = np.quantile(wait_ms, self._shares)
        self.before_ms = dict(zip(SHARES, map(float, before_ms), strict=True))
        self._sample = np.arange(0, len(wait_ms), max(len(wait_ms) // _SAMPLE, 1))
        count = len(self._sample)
        block = max(round(1.5 * count ** (1 / 3)), 1)
        starts = np.random.default_rng(0).integers(count, size=(_RESAMPLES, -(-count // block), 1))
        self._draws = self._sample[(starts + np.arange(block)).reshape(_RESAMPLES, -1) % count]
        self._drawn_ms = np.quantile(wait_ms[self._draws], self._shares, axis=1)

    def of(self, cost_ms: Column) -> dict[str, Gain]:
        after_ms = self._wait_ms - cost_ms
        gains_ms = list(self.before_ms.values()) - np.quantile(after_ms, self._shares)
        drawn_ms = self._drawn_ms - np.quantile(after_ms[self._draws], self._shares, axis=1)
        lows, likelies, highs = np.quantile(drawn_ms, [0.025, 0.25, 0.975], axis=1)
        return {
            name: Gain(_tidy(ms), (_tidy(min(low, ms)), _tidy(max(high, ms))), float(likely))
            for name, ms, low, likely, high in zip(
                SHARES, gains_ms, lows, likelies, highs, strict=True
            )
        }


def _tidy(ms: float) -> float:
    return round(max(float(ms), 0.0), 1)
