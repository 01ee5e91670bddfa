"""Statistics that several layers share. Percentiles have a module of their own."""

import statistics
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Interval = tuple[float, float]

# A normal distribution's standard deviation over its median absolute deviation.
_DEVIATION_PER_MAD = 1.4826
_SAMPLE = 4000
_CRITICAL_T = 3.0
_LEAST_CORRELATION = 0.2  # Among thousands, less is still no accident, but explains nothing.


def non_negative_least_squares(design: Floats, targets: Floats, columns: Iterable[int]) -> Floats:
    """The best fit with the given columns in which no coefficient is negative.

    It is the plain fit of some subset of them. Our models have at most four, so all are tried.
    """
    columns = list(columns)
    best, least_error = np.zeros(design.shape[1]), float(targets @ targets)
    for size in range(len(columns), 0, -1):
        for subset in map(list, combinations(columns, size)):
            solution = np.linalg.lstsq(design[:, subset], targets)[0]
            error = float(np.sum((design[:, subset] @ solution - targets) ** 2))
            if solution.min() >= 0 and error < least_error:
                best, least_error = np.zeros(design.shape[1]), error
                best[subset] = solution
                if size == len(columns):
                    return best
    return best


def spread(values: Sequence[float]) -> float:
    """A standard deviation that one outlier can't move."""
    if len(values) < 2:
        return 0.0
    centre = statistics.median(values)
    return _DEVIATION_PER_MAD * statistics.median(abs(value - centre) for value in values)


def bootstrap_interval(draws: ArrayLike) -> Interval:
    """The middle 95% of a figure's values over resamples."""
    low, high = np.quantile(np.asarray(draws, np.float64), [0.025, 0.975])
    return float(low), float(high)


def evenly(count: int, at_most: int) -> NDArray[np.intp]:
    """Row numbers of an even sample, which holds under twice `at_most` of them."""
    return np.arange(0, count, max(count // at_most, 1))


def chance_of_greater(ours: NDArray[Any], theirs: NDArray[Any]) -> float:
    """That one of ours exceeds one of theirs, with a tie as half. 0.5 if either is unknown."""
    ours, theirs = ours[~np.isnan(ours)], np.sort(theirs[~np.isnan(theirs)])
    if not (len(ours) and len(theirs)):
        return 0.5
    below = np.searchsorted(theirs, ours) + np.searchsorted(theirs, ours, "right")
    return float(below.mean() / (2 * len(theirs)))


def follows(values: NDArray[Any], causes: NDArray[Any]) -> bool:
    """Whether one rises with the other beyond chance, by their values or by their ranks."""
    rows = np.flatnonzero(~np.isnan(values + causes))
    rows = rows[evenly(len(rows), _SAMPLE)]
    values, causes = values[rows].astype(float), causes[rows].astype(float)
    if len(rows) < 3 or not (np.ptp(values) and np.ptp(causes)):
        return False
    by_ranks = float(centred_ranks(values) @ centred_ranks(causes))
    correlation = max(by_ranks, float(np.corrcoef(values, causes)[0, 1]))
    t_statistic = correlation * ((len(rows) - 2) / max(1 - correlation**2, 1e-9)) ** 0.5
    return bool(t_statistic > _CRITICAL_T and correlation > _LEAST_CORRELATION)


def centred_ranks(values: Floats) -> Floats:
    """Scaled so that a dot product is Spearman's correlation. Ties share a rank."""
    ordered = np.sort(values)
    ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")
    ranks -= len(values)
    return np.asarray(ranks / max(float(np.linalg.norm(ranks)), 1.0))
