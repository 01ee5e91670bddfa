"""Judging by the clock what a cache served, where the server does not say.

A prompt that begins with text sent before takes either the time of its new tokens, or that of all.
Prompts with little sent before show what a token costs. Misses are believed only if that one rate
accounts for the slow requests, and far better than a wait which ignores the length.
"""

import numpy as np

from ttft.record.stats import Floats, evenly
from ttft.record.table import Mask

_SAMPLE = 2000
_LEAST_REQUESTS = 4
_NEW_SHARE = 0.75  # A prompt with this much new text costs about the same, hit or miss.
_FLOOR_SHARES = (0.0, 0.25, 0.5, 0.75, 0.95)  # Of the quickest request, as guesses at the floor.
_RATE_QUANTILES = (0.1, 0.5, 0.9)
_OUTLIER_LOG = 0.7  # Twice or half what a model says is as wrong as can be.
_BETTER_BY = 0.6
_NEAR_LOG = 0.4  # A miss takes within about half as much again as the rate says.
_TELLING_FACTOR = 1.5  # A hit and a miss must differ by this much to be told apart.
_MOSTLY = 0.6
_ENOUGH_FOR_A_TREND = 5


def judge_misses(
    took_ms: Floats, tokens: Floats, shared: Floats, is_alone: Mask, is_reported: bool
) -> Mask | None:
    """Which requests missed the cache. None if the clock can't tell."""
    rows = np.flatnonzero(is_alone & (took_ms > 0) & (tokens > 0))
    is_new = tokens[rows] - shared[rows] > _NEW_SHARE * tokens[rows]
    if len(rows) < _LEAST_REQUESTS or is_new.all() or not is_new.any():
        return None
    new_rows, others = rows[is_new], rows[~is_new]
    new_rows = new_rows[evenly(len(new_rows), _SAMPLE)]
    rows = np.concatenate([new_rows, others[evenly(len(others), _SAMPLE)]])

    def predicted_ms(model: tuple[float, float], at: np.ndarray) -> tuple[Floats, Floats]:
        floor_ms, token_ms = model
        hit_ms = floor_ms + token_ms * np.maximum(tokens[at] - shared[at], 1)
        return hit_ms, floor_ms + token_ms * tokens[at]

    def error(model: tuple[float, float], allows_misses: bool) -> float:
        hit_ms, miss_ms = predicted_ms(model, rows)
        errors = _log_error(took_ms[rows], hit_ms)
        if allows_misses:
            errors = np.minimum(errors, _log_error(took_ms[rows], miss_ms))
        return float(errors.mean())

    models = []
    for floor_ms in took_ms[rows].min() * np.array(_FLOOR_SHARES):
        rates = (took_ms[new_rows] - floor_ms) / (tokens[new_rows] - shared[new_rows])
        # The shortest prompts say little of the rate, so the longest one's is always tried.
        tried = [*np.quantile(rates, _RATE_QUANTILES), rates[tokens[new_rows].argmax()]]
        # The first prompt may have been cached before the records began, and so look too quick.
        slow_rate = np.quantile((took_ms[rows] - floor_ms) / tokens[rows], _RATE_QUANTILES[-1])
        if slow_rate > max(tried):
            tried.append(slow_rate)
        models += [(float(floor_ms), float(token_ms)) for token_ms in tried]
    best = min(models, key=lambda model: error(model, allows_misses=True))
    flat = (float(np.median(took_ms[rows])), 0.0)
    if error(best, allows_misses=True) > _BETTER_BY * error(flat, allows_misses=False):
        return None

    hit_ms, miss_ms = predicted_ms(best, np.arange(len(took_ms)))
    is_telling = is_alone & (miss_ms > _TELLING_FACTOR * hit_ms)
    is_slow = (
        is_telling & (took_ms > np.sqrt(hit_ms * miss_ms)) & (took_ms > (hit_ms + miss_ms) / 2)
    )
    is_miss = is_slow & (_log_error(took_ms, miss_ms) < _NEAR_LOG)
    if not is_telling.any() or is_miss.sum() < _MOSTLY * is_slow.sum():
        return None
    # A fixed delay might pass for misses, but not inside a prefill that the server itself timed.
    if is_miss.sum() >= _ENOUGH_FOR_A_TREND and not is_reported:
        by_constant_ms = hit_ms[is_slow] + np.median((took_ms - hit_ms)[is_slow])
        by_rate = _log_error(took_ms[is_slow], miss_ms[is_slow]).mean()
        if by_rate > _log_error(took_ms[is_slow], by_constant_ms).mean() + _NEAR_LOG / 4:
            return None
    # Those that had company can't be timed, and are taken to have fared as most others did.
    if is_slow.sum() > _MOSTLY * is_telling.sum():
        is_slow |= ~is_telling & (shared > 0) & (took_ms > (hit_ms + miss_ms) / 2)
    return is_slow


def _log_error(took_ms: Floats, predicted_ms: Floats) -> Floats:
    ratios = np.maximum(took_ms, 1e-3) / np.maximum(predicted_ms, 1e-3)
    return np.minimum(np.abs(np.log(ratios)), _OUTLIER_LOG)
