"""What a prompt costs on a server that has nothing else to do, learnt from the traffic."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ttft.diagnose.traffic.timeline import Timeline
from ttft.record.profile import PrefillFit
from ttft.record.stats import Floats, non_negative_least_squares
from ttft.record.table import Mask

_SAMPLE = 4000
_ENOUGH_ALONE = 15
_LOW_SHARE = 0.3  # Up to about two thirds of the requests may be slowed without moving the fit.
_EDGE_SHARE = 0.08
_COLD_FACTOR, _COLD_MS = 3, 300
_PARALLEL_PREFILLS = (1, 2, 3, 4, 6, 8, 12, 16)
_NOISE_FACTORS = (1.3, 3.0)


@dataclass(frozen=True, slots=True)
class Baseline:
    fit: PrefillFit
    has_slope: bool  # False if the prompts were too alike to tell a token's cost from the floor.
    noise_factor: float = 1.5  # Up to this many times the fit is chance.

    def prefill_ms(self, tokens: Floats, cached: Floats) -> Floats:
        linear_ms = self.fit.b_ms_per_token * (tokens - cached)
        return linear_ms + self.fit.c_ms_per_token_squared * (tokens**2 - cached**2)

    def expected_ms(self, tokens: Floats, cached: Floats) -> Floats:
        return self.fit.a_ms + self.prefill_ms(tokens, cached)


def learn_baseline(
    took_ms: Floats, tokens: Floats, cached: Floats, timeline: Timeline | None, has_queue: bool
) -> Baseline:
    """`has_queue` says that `took_ms` includes any wait for a turn."""
    everyone = np.ones(len(took_ms), np.bool_)
    if timeline is None and not has_queue:
        return _fit(took_ms, tokens, cached, everyone)
    edge = _fit(took_ms, tokens, cached, everyone, _EDGE_SHARE)
    if timeline is None:  # Most may have queued, for all that can be told.
        return edge
    uncached = tokens - cached
    # After a long pause, those alone may all be cold.
    is_warm = took_ms < _COLD_FACTOR * edge.expected_ms(tokens, cached) + _COLD_MS
    for alone in (is_warm & (timeline.idle_ms > 0), is_warm & timeline.has_none_ahead):
        if alone.sum() >= _ENOUGH_ALONE and _varies(uncached[alone]) == _varies(uncached):
            return _fit(took_ms, tokens, cached, alone)
    overall = _fit(took_ms, tokens, cached, is_warm)
    if not has_queue:
        return overall
    if _varies(uncached) and (served_ms := _service_ms(took_ms, uncached, timeline)) is not None:
        return _fit(served_ms, tokens, cached, served_ms > 0)
    # Always busy: only the first of each busy spell shows the cost without a queue.
    alone = timeline.has_none_ahead
    if (alike := alone & (uncached >= np.quantile(uncached, 0.1) / 2)).any():
        alone = alike  # A tiny prompt, such as a warm-up, says nothing of what a long one costs.
    ratios = took_ms / np.maximum(overall.expected_ms(tokens, cached), 1e-3)
    if np.quantile(ratios[alone], _LOW_SHARE) > 0.6:
        return overall
    return _fit(took_ms, tokens, cached, alone)


def _varies(tokens: Floats) -> bool:
    low, high = np.quantile(tokens[:: max(len(tokens) // _SAMPLE, 1)], [0.02, 0.98])
    return len(tokens) >= 5 and bool(high > 1.3 * low + 32)


def _service_ms(took_ms: Floats, uncached: Floats, timeline: Timeline) -> Floats | None:
    """With k prefills at once, each starts on arrival or when the k-th before it ends.

    The right k, or no limit at all, makes those times follow the prompts' lengths best.
    """
    order, best, best_ms = timeline.by_first[:_SAMPLE], 0.7, None
    first_ms, arrival_ms = timeline.first_ms[order], timeline.arrival_ms[order]
    for parallel in (len(order), *(k for k in _PARALLEL_PREFILLS if k < len(order))):
        freed_ms = np.concatenate([np.full(parallel, -np.inf), first_ms[:-parallel]])
        served_ms = first_ms - np.maximum(arrival_ms, freed_ms)
        if served_ms.std() and uncached[order].std():
            correlation = float(np.corrcoef(served_ms, uncached[order])[0, 1])
            if correlation > best + 0.02:
                best, best_ms = correlation, np.zeros(len(took_ms))
                best_ms[order] = served_ms
    return best_ms


def _fit(
    took_ms: Floats, tokens: Floats, cached: Floats, chosen: Mask, share: float = _LOW_SHARE
) -> Baseline:
    """A low quantile regression on relative errors, then moved up to the middle of the noise."""
    rows = np.flatnonzero(chosen)
    rows = rows[:: max(len(rows) // _SAMPLE, 1)]
    times_ms, n, k = np.maximum(took_ms[rows], 0.01), tokens[rows] / 1000, cached[rows] / 1000
    has_slope = _varies(1000 * (n - k))
    design = np.stack([np.ones(len(rows)), n - k, n**2 - k**2], axis=1)
    terms = [0, 1, 2][: 1 + has_slope + (has_slope and len(rows) >= 100)]
    weights = 1 / times_ms
    for _ in range(20):
        coefficients = non_negative_least_squares(
            design * weights[:, None], times_ms * weights, terms
        )
        fitted_ms = np.maximum(design @ coefficients, 0.01)
        errors = times_ms / fitted_ms - 1
        pull = np.where(errors > 0, share, 1 - share) / np.maximum(abs(errors), 0.01)
        weights = np.sqrt(pull) / fitted_ms
    logs = np.log(times_ms / fitted_ms)
    # Only the quick side shows the noise: the slow side holds what is being looked for.
    low, middle = np.quantile(logs, [share / 6, share])
    deviation = (middle - low) / (NormalDist().inv_cdf(share) - NormalDist().inv_cdf(share / 6))
    noise_factor = float(
        np.clip(np.exp((2.5 - NormalDist().inv_cdf(share)) * deviation), *_NOISE_FACTORS)
    )
    usual = logs[logs < np.log(noise_factor)]
    a_ms, b, c = coefficients * np.exp(np.median(usual) if len(usual) else 0) * (1, 1e-3, 1e-6)
    return Baseline(PrefillFit(a_ms, b, c, int(tokens.max())), has_slope, noise_factor)
