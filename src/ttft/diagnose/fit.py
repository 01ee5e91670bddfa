"""Fitting a wait against prompt length, as a + b·n + c·n², with no coefficient below zero."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ttft.record.profile import PrefillFit
from ttft.record.stats import Floats, Interval, bootstrap_interval, non_negative_least_squares

FLAT, LINE, CURVE = [0], [0, 1], [0, 1, 2]  # The terms that a fit may use.
_RESAMPLES = 200
_KILO = 1000.0  # Lengths are in thousands inside the solver, to keep it well conditioned.
_TO_PER_TOKEN = np.array([1, 1 / _KILO, 1 / _KILO**2])
_HUBER_ROUNDS, _QUANTILE_ROUNDS = 4, 20
_OUTLIER_MEDIANS = 3  # An error of this many times the median one is played down...
_NEVER_OUTLIER_SHARE = 0.05  # ...but not one of a few percent, however exact the others are.
_MAX_LEVERAGE = 0.9
_LENGTHS_FOR_A_CURVE = 4
_CRITICAL_F = 6  # About the 2.5% point, with a ladder's degrees of freedom.
_LEAST_MS = 0.01
_REACH = 1.25  # A fit holds for prompts up to this many times the longest measured.


class Fitted(NamedTuple):
    fit: PrefillFit
    resampled: list[PrefillFit]

    def prefill_interval_ms(self, input_tokens: float, cached_tokens: float = 0) -> Interval:
        return _interval([fit.prefill_ms(input_tokens, cached_tokens) for fit in self.resampled])

    def prefill_error_ms(self, input_tokens: float, cached_tokens: float = 0) -> float:
        low, high = self.prefill_interval_ms(input_tokens, cached_tokens)
        return (high - low) / 2


def is_beyond(fit: PrefillFit, tokens: int) -> bool:
    """Whether the fit would have to be extrapolated to this length."""
    return tokens > _REACH * fit.longest_prompt_tokens


def fit_prefill(samples: Sequence[tuple[int, float]]) -> PrefillFit:
    """Fit (tokens, ms) pairs, with outliers played down."""
    tokens, times_ms = np.array(samples, np.float64).T
    design = _design(tokens, np.zeros(len(tokens)))
    return _to_fit(_solve_middle(design, times_ms, _terms(design, times_ms)), tokens)


def fit_lower_edge(
    tokens: Floats, cached: Floats, times_ms: Floats, terms: list[int], share: float
) -> PrefillFit:
    """For traffic, where many requests were slowed: this share of them lies below the fit."""
    times_ms = np.maximum(times_ms, _LEAST_MS)

    def reweigh(fitted_ms: Floats) -> Floats:
        fitted_ms = np.maximum(fitted_ms, _LEAST_MS)
        errors = times_ms / fitted_ms - 1
        pull = np.where(errors > 0, share, 1 - share) / np.maximum(abs(errors), _LEAST_MS)
        return np.asarray(np.sqrt(pull) / fitted_ms)

    design = _design(tokens, cached)
    coefficients = _solve(design, times_ms, terms, 1 / times_ms, reweigh, _QUANTILE_ROUNDS)
    return _to_fit(coefficients, tokens)


def fit_with_uncertainty(
    samples: Sequence[tuple[int, float]],
    hits: Sequence[tuple[int, int, float]] = (),
    resamples: int = _RESAMPLES,
) -> Fitted:
    """Intervals come from a seeded bootstrap that redraws each residual at its own size.

    That keeps the noise where it was seen: a long prompt's differs from a short one's.
    `hits` are (tokens, cached tokens, ms). Their new tokens lie deep in a prompt, so they show the
    cost of attention where a noisy ladder can't.
    """
    rows = [(tokens, 0, ms) for tokens, ms in samples] + list(hits)
    tokens, cached, times_ms = np.array(rows, np.float64).T
    design, uncached_tokens = _design(tokens, cached), tokens[: len(samples)]
    terms = CURVE if hits else _terms(design, times_ms)
    best = _solve_middle(design, times_ms, terms)
    predicted_ms = design @ best
    weights = _weights(predicted_ms)
    # The fit bends towards the few long prompts, so their residuals understate their noise.
    weighted = design[:, terms] * weights[:, None]
    leverage = np.clip((weighted * np.linalg.pinv(weighted).T).sum(axis=1), 0, _MAX_LEVERAGE)
    residuals_ms = np.abs(times_ms - predicted_ms) / (1 - leverage)
    # Even so, one that lies on the curve by luck is no more exact than the others.
    residuals_ms = np.maximum(residuals_ms, np.mean(residuals_ms * weights) / weights)
    noises_ms = np.random.default_rng(0).normal(0, residuals_ms, (resamples, len(times_ms)))
    draws = np.array([_solve_middle(design, predicted_ms + row, terms) for row in noises_ms])
    intervals = [_interval(list(column)) for column in (draws * _TO_PER_TOKEN).T]
    resampled = [_to_fit(draw, uncached_tokens) for draw in draws]
    return Fitted(_to_fit(best, uncached_tokens, intervals), resampled)


def _design(tokens: Floats, cached: Floats) -> Floats:
    whole, skipped = tokens / _KILO, cached / _KILO
    return np.stack([np.ones(len(whole)), whole - skipped, whole**2 - skipped**2], axis=1)


def _solve(
    design: Floats,
    times_ms: Floats,
    terms: list[int],
    weights: Floats,
    reweigh: Callable[[Floats], Floats],
    rounds: int,
) -> Floats:
    for _ in range(rounds):
        weighted = design * weights[:, None]
        coefficients = non_negative_least_squares(weighted, times_ms * weights, terms)
        weights = reweigh(design @ coefficients)
    return coefficients


def _solve_middle(design: Floats, times_ms: Floats, terms: list[int]) -> Floats:
    """By Huber's reweighting."""

    def reweigh(predicted_ms: Floats) -> Floats:
        weights = _weights(predicted_ms)
        errors = np.abs(times_ms - predicted_ms) * weights
        least = _NEVER_OUTLIER_SHARE * predicted_ms * weights
        tolerance = np.maximum(_OUTLIER_MEDIANS * np.median(errors), least) + 1e-9
        return np.asarray(weights * np.sqrt(tolerance / np.maximum(errors, tolerance)))

    return _solve(design, times_ms, terms, _weights(times_ms), reweigh, _HUBER_ROUNDS)


def _weights(predicted_ms: Floats) -> Floats:
    """Between equal and relative errors, as network noise adds and compute noise multiplies."""
    return np.asarray(np.maximum(predicted_ms, 1.0) ** -0.5, np.float64)


def _terms(design: Floats, times_ms: Floats) -> list[int]:
    """Keep the square only where it earns its place, since it dominates any extrapolation."""
    # Lengths within a third of an octave count as one, and so do all tiny ones.
    lengths = len(np.unique(np.round(np.log2(design[:, 1] * _KILO + 32) * 3)))
    if lengths < _LENGTHS_FOR_A_CURVE:
        return LINE if lengths > 1 else FLAT
    line_ms = design @ _solve_middle(design, times_ms, LINE)
    curve_ms = design @ _solve_middle(design, times_ms, CURVE)
    # A sample far from both is an outlier, and would drown the difference between them.
    kept = np.minimum(abs(times_ms - line_ms), abs(times_ms - curve_ms)) < curve_ms / 2

    def error(fitted_ms: Floats) -> float:
        return float((((times_ms - fitted_ms) * _weights(curve_ms))[kept] ** 2).sum())

    freedom = kept.sum() - len(CURVE)
    f_statistic = (error(line_ms) - error(curve_ms)) * freedom / max(error(curve_ms), 1e-12)
    return CURVE if f_statistic > _CRITICAL_F else LINE


def _to_fit(coefficients: Floats, tokens: Floats, intervals: Sequence[Interval] = ()) -> PrefillFit:
    a_ms, b, c = map(_six_digits, coefficients * _TO_PER_TOKEN)
    return PrefillFit(a_ms, b, c, int(tokens.max()), *intervals)


def _interval(draws: list[float]) -> Interval:
    low, high = bootstrap_interval(draws)
    return _six_digits(low), _six_digits(high)


def _six_digits(value: float) -> float:
    return float(f"{value:.6g}")
