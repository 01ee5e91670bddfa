"""Fitting TTFT against prompt length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ttft.record.profile import Interval, PrefillFit
from ttft.record.stats import Floats, non_negative_least_squares

_RESAMPLES = 200
_KILO = 1000.0  # Lengths are in thousands inside the solver, to keep it well conditioned.
_TO_PER_TOKEN = np.array([1, 1 / _KILO, 1 / _KILO**2])


class Fitted(NamedTuple):
    fit: PrefillFit
    resampled: list[PrefillFit]

    def prefill_interval_ms(self, input_tokens: float, cached_tokens: float = 0) -> Interval:
        return _interval([fit.prefill_ms(input_tokens, cached_tokens) for fit in self.resampled])

    def prefill_error_ms(self, input_tokens: float, cached_tokens: float = 0) -> float:
        low, high = self.prefill_interval_ms(input_tokens, cached_tokens)
        return (high - low) / 2


def fit_prefill(samples: Sequence[tuple[int, float]]) -> PrefillFit:
    """Fit (tokens, ms) pairs, with no coefficient below zero and outliers played down."""
    design, times_ms = _arrays(samples)
    return _to_fit(_solve(design, times_ms, _terms(design, times_ms)), samples)


def fit_with_uncertainty(
    samples: Sequence[tuple[int, float]], hits: Sequence[tuple[int, int, float]] = ()
) -> Fitted:
    """Intervals come from a seeded bootstrap that redraws each residual at its own size.

    That keeps the noise where it was seen: a long prompt's differs from a short one's.

    `hits` are (tokens, cached tokens, ms). Their new tokens lie deep in a prompt, so they show the
    cost of attention where a noisy ladder can't.
    """
    design, times_ms = _arrays(samples)
    for tokens, cached_tokens, ms in hits:
        whole, cached = _arrays([(tokens, 0), (cached_tokens, 0)])[0]
        design, times_ms = np.vstack([design, whole - cached + (1, 0, 0)]), np.append(times_ms, ms)
    terms = [0, 1, 2] if hits else _terms(design, times_ms)
    best = _solve(design, times_ms, terms)
    predicted_ms = design @ best
    # The fit bends towards the few long prompts, so their residuals understate their noise.
    weighted = design[:, terms] * _weights(predicted_ms)[:, None]
    leverage = np.clip((weighted * np.linalg.pinv(weighted).T).sum(axis=1), 0, 0.9)
    residuals_ms = np.abs(times_ms - predicted_ms) / (1 - leverage)
    # Even so, one that lies on the curve by luck is no more exact than the others.
    usual_ms = np.mean(residuals_ms * _weights(predicted_ms)) / _weights(predicted_ms)
    noises_ms = np.random.default_rng(0).normal(
        0, np.maximum(residuals_ms, usual_ms), (_RESAMPLES, len(times_ms))
    )
    draws = np.array([_solve(design, predicted_ms + row, terms) for row in noises_ms])
    intervals = [_interval(list(column)) for column in (draws * _TO_PER_TOKEN).T]
    return Fitted(_to_fit(best, samples, intervals), [_to_fit(draw, samples) for draw in draws])


def _arrays(samples: Sequence[tuple[int, float]]) -> tuple[Floats, Floats]:
    tokens, times_ms = np.array(samples, dtype=np.float64).T
    return np.vander(tokens / _KILO, 3, increasing=True).astype(np.float64), times_ms


def _weights(predicted_ms: Floats) -> Floats:
    """Between equal and relative errors, as network noise adds and compute noise multiplies."""
    return np.asarray(np.maximum(predicted_ms, 1.0) ** -0.5, np.float64)


def _terms(design: Floats, times_ms: Floats) -> list[int]:
    """Keep the square only where it earns its place, since it dominates any extrapolation."""
    lengths = len(np.unique(np.round(np.log2(design[:, 1] * _KILO + 32) * 3)))
    if lengths < 4:
        return [0, 1] if lengths > 1 else [0]
    line_ms, curve_ms = (design @ _solve(design, times_ms, terms) for terms in ([0, 1], [0, 1, 2]))
    # A sample far from both is an outlier, and would drown the difference between them.
    kept = np.minimum(abs(times_ms - line_ms), abs(times_ms - curve_ms)) < curve_ms / 2
    line_error, curve_error = (
        float((((times_ms - fitted_ms) * _weights(curve_ms))[kept] ** 2).sum())
        for fitted_ms in (line_ms, curve_ms)
    )
    f_statistic = (line_error - curve_error) * (kept.sum() - 3) / max(curve_error, 1e-12)
    return [0, 1, 2] if f_statistic > 6 else [0, 1]


def _solve(design: Floats, times_ms: Floats, terms: list[int]) -> Floats:
    weights = _weights(times_ms)
    for _ in range(4):  # Huber's reweighting.
        coefficients = non_negative_least_squares(
            design * weights[:, None], times_ms * weights, terms
        )
        predicted_ms = design @ coefficients
        weights = _weights(predicted_ms)
        errors = np.abs(times_ms - predicted_ms) * weights
        # An error of a few percent is never an outlier, however exact the tiny prompts were.
        tolerance = np.maximum(3 * np.median(errors), 0.05 * predicted_ms * weights) + 1e-9
        weights = weights * np.sqrt(tolerance / np.maximum(errors, tolerance))
    return coefficients


def _to_fit(
    coefficients: Floats, samples: Sequence[tuple[int, float]], intervals: Sequence[Interval] = ()
) -> PrefillFit:
    a_ms, b, c = (float(f"{value:.6g}") for value in coefficients * _TO_PER_TOKEN)
    return PrefillFit(a_ms, b, c, max(tokens for tokens, _ in samples), *intervals)


def _interval(values: list[float]) -> Interval:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(f"{low:.6g}"), float(f"{high:.6g}")
