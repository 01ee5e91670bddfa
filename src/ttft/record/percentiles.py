"""Percentiles of a series in time, with intervals that allow for neighbours being correlated.

A percentile's uncertainty is that of the share of values below it (Woodruff, 1952). That share's
variance is read from the series' slowest cosine components, which correlation between neighbours
inflates just as it does the mean (Lazarus, Lewis, Stock and Watson, 2018).
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ttft.record.stats import Floats

PERCENTILES = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99}

_MIN_COMPONENTS, _MAX_COMPONENTS = 5, 24
_MAX_BLOCKS = 1024


def samples_needed(share: float) -> int:
    """With fewer, even the slowest one is below the true percentile more than 5% of the time."""
    return math.ceil(math.log(0.05) / math.log(max(share, 1 - share)))


def t_quantile(probability: float, freedom: int) -> float:
    """Student's t by Fisher's expansion, which is within 1% from five degrees of freedom."""
    if freedom == 1:
        return math.tan(math.pi * (probability - 0.5))
    if freedom == 2:
        return (2 * probability - 1) / math.sqrt(2 * probability * (1 - probability))
    z = NormalDist().inv_cdf(probability)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / freedom ** (power + 1) for power, term in enumerate(terms))


class Series:
    """Values in the order in which they happened. A failure is infinity."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = values[~np.isnan(values)]
        self._sorted = np.sort(self.values)

    def __len__(self) -> int:
        return len(self.values)

    def supports(self, share: float) -> bool:
        return len(self) >= samples_needed(share)

    def quantile(self, share: float) -> float:
        """NaN if there are no values."""
        if not len(self):
            return math.nan
        position = share * (len(self) - 1)
        low, high = (float(self._sorted[rank(position)]) for rank in (math.floor, math.ceil))
        return high if math.isinf(high) else low + (high - low) * (position % 1)

    def interval(self, share: float, confidence: float = 0.95) -> tuple[float, float]:
        """An end that the sample can't bound is 0 or infinity."""
        count = len(self)
        if count <= _MIN_COMPONENTS:
            return 0.0, math.inf
        # A tail has too few members to show its own correlation, so it borrows some of the
        # middle's.
        components = self.components(share)
        inflation = float(np.mean(components**2)) / (share * (1 - share))
        middle_inflation = float(np.mean(self.components(0.5) ** 2)) / 0.25
        effective_count = count / max(inflation, math.sqrt(middle_inflation), 1.0)
        critical = t_quantile((1 + confidence) / 2, len(components))
        low_share, high_share = wilson_interval(share, effective_count, critical)
        low_rank, high_rank = math.floor(low_share * count) - 1, math.ceil(high_share * count)
        low = float(self._sorted[low_rank]) if low_rank >= 0 else 0.0
        return low, float(self._sorted[high_rank]) if high_rank < count else math.inf

    def components(self, share: float, count: int | None = None) -> Floats:
        """The slowest cosine components of which values lie above this percentile."""
        above = self.values > self.quantile(share)
        # Summing neighbours first loses nothing that slow, and bounds the work.
        starts = np.linspace(0, len(self), min(len(self), _MAX_BLOCKS), endpoint=False).astype(int)
        sizes = np.diff(starts, append=len(self))
        sums = np.add.reduceat(above, starts, dtype=np.int32) - above.mean() * sizes
        waves = np.arange(1, (count or self._component_count()) + 1)
        cosines = np.cos(np.pi * np.outer(waves, (starts + sizes / 2) / len(self)))
        return np.asarray(cosines @ sums * math.sqrt(2 / len(self)), np.float64)

    def _component_count(self) -> int:
        """Only components much slower than the correlation itself tell of the mean."""
        above = self.values > self.quantile(0.5)
        agreement = 2 * float(np.mean(above[1:] == above[:-1])) - 1
        correlation = min(max(math.sin(math.pi / 2 * agreement), 0.0), 0.999)
        memory = (1 + correlation) / (1 - correlation)
        by_length = 0.4 * len(self) ** (2 / 3)
        return int(
            np.clip(min(len(self) / (3 * memory), by_length / 2), _MIN_COMPONENTS, _MAX_COMPONENTS)
        )


def wilson_interval(share: float, count: float, critical: float) -> tuple[float, float]:
    pull = critical**2 / count
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return (share + pull / 2 - half) / (1 + pull), (share + pull / 2 + half) / (1 + pull)
