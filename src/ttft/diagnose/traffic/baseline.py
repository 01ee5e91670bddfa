"""What a prompt costs on a server that has nothing else to do, learnt from the traffic."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ttft.diagnose.fit import CURVE, FLAT, LINE, fit_lower_edge
from ttft.diagnose.traffic.timeline import Timeline
from ttft.record.profile import PrefillFit
from ttft.record.stats import Floats, evenly, follows
from ttft.record.table import Mask

_SAMPLE = 4000
_ENOUGH_ALONE = 15
_ENOUGH_FOR_A_SLOPE = 5
_ENOUGH_FOR_A_CURVE, _ENOUGH_AT_DEPTH = 100, 12
# Lengths show a slope if the longest exceed the shortest by this factor and this many tokens.
_VARIED_FACTOR, _VARIED_TOKENS = 1.3, 32
_APART_FACTOR = 4  # For just two prompts to show it through their noise.
_LOW_SHARE = 0.3  # Up to about two thirds of the requests may be slowed without moving the fit.
_EDGE_SHARE = 0.08  # The same for nine tenths, at the price of a noisier fit.
# Beyond this many times the quickest, and this much more, a request may have met a cold server.
COLD_FACTOR, COLD_MS = 3, 300
_PARALLEL_PREFILLS = (1, 2, 3, 4, 6, 8, 12, 16)
# Service times must follow prompt lengths this closely, and a further limit earn this much more.
_SERVICE_CORRELATION, _CORRELATION_STEP = 0.7, 0.02
# Those with none ahead show a quicker server only if they take under this share of the usual.
_QUICKER_ALONE_SHARE = 0.6
_NOISE_DEVIATIONS = 2.5
_LEAST_NOISE_FACTOR, _MOST_NOISE_FACTOR = 1.3, 3.0


@dataclass(frozen=True, slots=True)
class Baseline:
    fit: PrefillFit
    has_lengths: bool  # False if the prompts were too alike to tell a token's cost from the floor.
    has_slope: bool  # Longer ones are slower, beyond chance.
    noise_factor: float = 1.5  # Up to this many times the fit is chance.

    def token_share(self, tokens: Floats, cached: Floats) -> Floats:
        """Of the time that each prompt is due, what goes to its tokens rather than to the floor."""
        return self.fit.prefill_ms(tokens, cached) / np.maximum(
            self.fit.ttft_ms(tokens, cached), 1e-9
        )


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
    is_warm = took_ms < COLD_FACTOR * edge.fit.ttft_ms(tokens, cached) + COLD_MS
    for alone in (is_warm & (timeline.idle_ms > 0), is_warm & timeline.has_none_ahead):
        if alone.sum() >= _ENOUGH_ALONE and varies(uncached[alone]) == varies(uncached):
            return _fit(took_ms, tokens, cached, alone)
    overall = _fit(took_ms, tokens, cached, is_warm)
    if not has_queue:
        return overall
    if varies(uncached) and (served_ms := _service_ms(uncached, timeline)) is not None:
        return _fit(served_ms, tokens, cached, served_ms > 0)
    # Always busy: only the first of each busy spell shows the cost without a queue.
    alone = timeline.has_none_ahead
    is_usual_length = uncached >= np.quantile(uncached, 0.1) / 2
    if (alone & is_usual_length).any():  # A tiny warm-up says nothing of what a long one costs.
        alone = alone & is_usual_length
    shares = took_ms / np.maximum(overall.fit.ttft_ms(tokens, cached), 1e-3)
    if np.quantile(shares[alone], _LOW_SHARE) > _QUICKER_ALONE_SHARE:
        return overall
    return _fit(took_ms, tokens, cached, alone)


def rough_baseline(
    took_ms: Floats, tokens: Floats, cached: Floats, timeline: Timeline
) -> Baseline | None:
    """For too few requests to fit: the lowest line through those that had the server alone.

    None if their lengths show nothing.
    """
    uncached = np.maximum(tokens - cached, 1)
    if not _differ(uncached.min(), uncached.max()):
        return None
    alone = timeline.idle_ms > 0
    took_ms, uncached = took_ms[alone], uncached[alone]
    token_ms, floor_ms = float((took_ms / uncached).min()), 0.0
    shortest = uncached.argmin()
    if (longer := uncached > _APART_FACTOR * uncached[shortest] + _VARIED_TOKENS).any():
        slopes = (took_ms - took_ms[shortest])[longer] / (uncached - uncached[shortest])[longer]
        token_ms = float(np.clip(slopes.min(), 0, token_ms))
        floor_ms = float(np.median(np.minimum(took_ms - token_ms * uncached, took_ms.min())))
    fit = PrefillFit(floor_ms, token_ms, 0.0, longest_prompt_tokens=int(tokens.max()))
    has_lengths = bool(longer.any())
    return Baseline(fit, has_lengths, has_slope=has_lengths and follows(took_ms, uncached))


def _differ(shortest_tokens: float, longest_tokens: float) -> bool:
    return bool(longest_tokens > _VARIED_FACTOR * shortest_tokens + _VARIED_TOKENS)


def varies(tokens: Floats) -> bool:
    if len(tokens) < _ENOUGH_FOR_A_SLOPE:
        return False
    shortest, longest = np.quantile(tokens[evenly(len(tokens), _SAMPLE)], [0.02, 0.98])
    shortest = min(shortest, np.partition(tokens, 1)[1])  # Two tiny warm-ups show the floor.
    return _differ(shortest, longest)


def _service_ms(uncached: Floats, timeline: Timeline) -> Floats | None:
    """With k prefills at once, each starts on arrival or when the k-th before it ends.

    The right k, or no limit at all, makes those times follow the prompts' lengths best.
    """
    order = timeline.by_first[:_SAMPLE]
    first_ms, arrival_ms = timeline.first_ms[order], timeline.arrival_ms[order]
    best, best_ms = _SERVICE_CORRELATION, None
    for parallel in (len(order), *(k for k in _PARALLEL_PREFILLS if k < len(order))):
        freed_ms = np.concatenate([np.full(parallel, -np.inf), first_ms[:-parallel]])
        served_ms = first_ms - np.maximum(arrival_ms, freed_ms)
        if served_ms.std() and uncached[order].std():
            correlation = float(np.corrcoef(served_ms, uncached[order])[0, 1])
            if correlation > best + _CORRELATION_STEP:
                best, best_ms = correlation, np.zeros(len(timeline))
                best_ms[order] = served_ms
    return best_ms


def _fit(
    took_ms: Floats, tokens: Floats, cached: Floats, chosen: Mask, share: float = _LOW_SHARE
) -> Baseline:
    """A fit of the lower edge, then moved up to the middle of the noise."""
    rows = np.flatnonzero(chosen)
    rows = rows[evenly(len(rows), _SAMPLE)]
    took_ms, tokens, cached = took_ms[rows], tokens[rows], cached[rows]
    terms = FLAT
    has_lengths = varies(tokens - cached)
    if has_lengths and follows(took_ms, tokens - cached):
        # In a conversation few new tokens lie deep, and attention is much of their cost.
        enough = _ENOUGH_AT_DEPTH if varies(cached) else _ENOUGH_FOR_A_CURVE
        terms = CURVE if len(rows) >= enough else LINE
    edge = fit_lower_edge(tokens, cached, took_ms, terms, share)
    logs = np.log(np.maximum(took_ms, 0.01) / np.maximum(edge.ttft_ms(tokens, cached), 0.01))
    noise_factor = _noise_factor(logs, share)
    usual = logs[logs < np.log(noise_factor)]
    middle = edge.scaled(float(np.exp(np.median(usual)))) if len(usual) else edge
    return Baseline(middle, has_lengths, has_slope=terms != FLAT, noise_factor=noise_factor)


def _noise_factor(logs: Floats, share: float) -> float:
    """Only the quick side shows the noise: the slow side holds what is being looked for."""
    low_share = share / 6
    low, edge = np.quantile(logs, [low_share, share])
    z_low, z_edge = NormalDist().inv_cdf(low_share), NormalDist().inv_cdf(share)
    deviation = (edge - low) / (z_edge - z_low)
    factor = np.exp((_NOISE_DEVIATIONS - z_edge) * deviation)
    return float(np.clip(factor, _LEAST_NOISE_FACTOR, _MOST_NOISE_FACTOR))
