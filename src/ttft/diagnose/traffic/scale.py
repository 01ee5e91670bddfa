"""Weighing what a cause costs at each percentile: every request is recomputed without it."""

from typing import NamedTuple

import numpy as np

from ttft.diagnose.thresholds import MIN_GAIN_MS, TELLING_SHARE
from ttft.record.stats import Interval, bootstrap_interval, evenly
from ttft.record.table import Column, Mask


class _Judged(NamedTuple):
    share: float
    allowance: int  # The target is for the median. The tail may take this many times as long.
    least_requests: int
    least_gain_share: float  # Of a wait that misses the target. The tail is the noisier.
    # Of a wait within its allowance, where only a fault that makes up most of it is worth telling.
    least_waste_share: float | None


JUDGED = {
    "p50": _Judged(0.5, 1, least_requests=1, least_gain_share=0.05, least_waste_share=0.5),
    "p95": _Judged(0.95, 2, least_requests=20, least_gain_share=0.2, least_waste_share=0.7),
    "p99": _Judged(0.99, 3, least_requests=100, least_gain_share=0.3, least_waste_share=None),
}
_SHARES = [each.share for each in JUDGED.values()]
_RECURRING_SHARE = 0.2  # Of all the waiting.
_RESAMPLES = 100
_SAMPLE = 10_000
_BLOCK_FACTOR = 1.5  # Times the cube root of the count: the usual rule for a block bootstrap.


class Gain(NamedTuple):
    ms: float
    interval_ms: Interval  # 95%
    likely_ms: float  # Three resamples in four gain at least this.


def misses_target(percentile: str, wait_ms: float, requests: int, target_ms: float) -> bool:
    judged = JUDGED[percentile]
    return requests >= judged.least_requests and wait_ms > judged.allowance * target_ms


class Scale:
    """Resamples blocks of neighbours, as they are alike.

    Past 10,000 requests it takes an even sample of them, so an interval is wider than it need be.
    """

    def __init__(self, waits_ms: Column, target_ms: float) -> None:
        self._waits_ms, self._target_ms = waits_ms, target_ms
        self._before_ms = np.quantile(waits_ms, _SHARES)
        self.wait_ms = dict(zip(JUDGED, map(float, self._before_ms), strict=True))
        self.is_of_few = len(waits_ms) < JUDGED["p95"].least_requests
        sample = evenly(len(waits_ms), _SAMPLE)
        block = max(round(_BLOCK_FACTOR * len(sample) ** (1 / 3)), 1)
        blocks = -(-len(sample) // block)
        starts = np.random.default_rng(0).integers(len(sample), size=(_RESAMPLES, blocks, 1))
        self._draws = sample[(starts + np.arange(block)).reshape(_RESAMPLES, -1) % len(sample)]
        self._drawn_ms = np.quantile(waits_ms[self._draws], _SHARES, axis=1)

    def gains(self, costs_ms: Column) -> dict[str, Gain]:
        after_ms = self._waits_ms - costs_ms
        gains_ms = self._before_ms - np.quantile(after_ms, _SHARES)
        drawn_ms = self._drawn_ms - np.quantile(after_ms[self._draws], _SHARES, axis=1)
        gains = {}
        for name, ms, draws_ms in zip(JUDGED, gains_ms, drawn_ms, strict=True):
            low_ms, high_ms = bootstrap_interval(draws_ms)
            interval_ms = _tidy(min(low_ms, ms)), _tidy(max(high_ms, ms))
            gains[name] = Gain(_tidy(ms), interval_ms, float(np.quantile(draws_ms, 0.25)))
        return gains

    def counts(self, percentile: str, gain: Gain, is_waste: bool) -> bool:
        """Whether a gain at this percentile is worth a finding."""
        judged, wait_ms = JUDGED[percentile], self.wait_ms[percentile]
        if min(gain.ms, gain.likely_ms) < MIN_GAIN_MS:
            return False
        if misses_target(percentile, wait_ms, len(self._waits_ms), self._target_ms):
            return gain.ms >= judged.least_gain_share * wait_ms
        is_noticed = percentile == "p50" or wait_ms > self._target_ms
        if is_waste and is_noticed and judged.least_waste_share:
            return gain.ms >= judged.least_waste_share * wait_ms
        return False

    def recurs(self, costs_ms: Column) -> bool:
        """A short session has no tail to speak of, but a large cost that recurs in it is plain."""
        is_short = len(costs_ms) < JUDGED["p99"].least_requests
        is_much = costs_ms.sum() > _RECURRING_SHARE * self._waits_ms.sum()
        return bool(is_short and is_much and (costs_ms > self._target_ms).sum() > 1)

    def spoils_a_turn(self, costs_ms: Column, is_recomputed: Mask) -> bool:
        """Among a few turns, one that is slow or read again stands out in their table."""
        is_telling = costs_ms >= np.maximum(MIN_GAIN_MS, TELLING_SHARE * self._waits_ms)
        stands_out = is_recomputed | (self._waits_ms > self._target_ms)
        return bool(self.is_of_few and (is_telling & stands_out).any())


def _tidy(ms: float) -> float:
    return round(max(float(ms), 0.0), 1)
