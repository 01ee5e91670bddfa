"""Splitting the time that requests spent at one server."""

from dataclasses import dataclass

import numpy as np

from ttft.diagnose.ledger import Origin
from ttft.diagnose.traffic.baseline import COLD_FACTOR, COLD_MS, Baseline, learn_baseline
from ttft.diagnose.traffic.timeline import Timeline
from ttft.record.profile import PrefillFit
from ttft.record.stats import Floats
from ttft.record.table import Labels, Mask

UNSPLIT = "server, unsplit"
_NOISE_MS = 20.0
_LEAST_REQUESTS = 8  # For any inference.
# Time outside a reported prefill is usual up to this much over that of the quickest 5%.
_USUAL_OUTSIDE_FACTOR, _USUAL_OUTSIDE_MS = 1.5, 2
_FEW_ALONE_SHARE = 0.05
_MAX_REGIONS, _REGION_REQUESTS = 32, 20
# A region is farther if its quickest fifth is slower by this much, and by this share of the wait.
_REGION_MS, _REGION_SHARE = 30.0, 0.25
_WORK_MARGIN = 1.3  # Others' work is a fit, and may have taken this much longer.
_SATURATED_SLOW_SHARE = 0.75
_OWN_EXCESS_SHARE = 0.8
# A prompt is long if its work is this many times a short one's, and this much more.
_LONG_FACTOR, _LONG_MS = 6, 100
_HELD_UP_FACTOR = 3  # Those behind one wait this many times as long as the other short ones.
_LEAST_EACH_WAY = 3


@dataclass(slots=True)
class Visits:
    """Requests at one server. Unknown queue and prefill times are NaN."""

    total_ms: Floats
    queue_ms: Floats
    prefill_ms: Floats
    tokens: Floats
    cached: Floats
    regions: Labels
    timeline: Timeline | None
    is_shared: bool  # Others use it too, so our own traffic says nothing of its queue.

    @property
    def tells_queue(self) -> bool:
        return not np.isnan(self.queue_ms[0])

    @property
    def tells_prefill(self) -> bool:
        return not np.isnan(self.prefill_ms[0])

    @property
    def shows_others_load(self) -> bool:
        """Whether delay can be told from that which our own requests cause."""
        return self.timeline is not None or self.is_shared or self.tells_queue

    @property
    def can_infer_load(self) -> bool:
        return self.timeline is not None and len(self.timeline) >= _LEAST_REQUESTS


@dataclass(slots=True)
class ServerTime:
    """Each request's time at the server, in parts that sum to it with the way there and back."""

    cold_ms: Floats
    queue_ms: Floats  # Reported, or accounted for by other requests of ours.
    other_ms: Floats  # Beyond what its prompt and our own load explain.
    prefill_ms: Floats
    is_behind_long: Mask  # A short prompt whose queue is owed to a long one.
    cold_after_ms: float
    baseline: Baseline | None
    phases: list[tuple[str, Origin, Floats]]  # The same time, as a waterfall shows it.


def split_visits(visits: Visits, profile: PrefillFit | None) -> ServerTime:
    reported_queue_ms = np.minimum(np.nan_to_num(visits.queue_ms), visits.total_ms)
    rest_ms = visits.total_ms - reported_queue_ms
    work_ms, outside_ms = _work_and_outside_ms(visits, rest_ms)
    unowned_ms = rest_ms - work_ms - outside_ms

    baseline = _baseline(visits, work_ms, profile)
    due_ms, noise_ms = work_ms, np.full(len(work_ms), _NOISE_MS)
    if baseline:
        due_ms = baseline.fit.ttft_ms(visits.tokens, visits.cached)
        noise_ms += due_ms * (baseline.noise_factor - 1)
    excess_ms = np.maximum(work_ms - due_ms, 0) + unowned_ms
    own_ms = np.zeros(len(work_ms))
    if visits.timeline and visits.can_infer_load:
        own_ms = _own_load_ms(visits.timeline, due_ms, excess_ms, noise_ms)
    other_ms = np.where(excess_ms - own_ms > noise_ms, excess_ms - own_ms, 0)
    prefill_ms = np.maximum(work_ms + unowned_ms - own_ms - other_ms, 0)

    delay_ms = reported_queue_ms + own_ms + other_ms
    cold_ms, cold_after_ms = _cold_ms(visits, delay_ms, noise_ms)
    warm_share = 1 - cold_ms / np.maximum(delay_ms, 1e-9)
    queue_ms = (reported_queue_ms + own_ms) * warm_share

    phases = [("network", Origin.INFERRED, outside_ms)]
    if visits.tells_queue:
        phases.append(("queue", Origin.REPORTED, reported_queue_ms))
    if visits.tells_prefill:
        phases += [("queue", Origin.INFERRED, unowned_ms), ("prefill", Origin.REPORTED, work_ms)]
    elif visits.timeline is None or baseline is None:
        phases.append((UNSPLIT, Origin.MEASURED, work_ms))
    else:
        phases += [
            ("cold start", Origin.INFERRED, (own_ms + other_ms) * (1 - warm_share)),
            ("queue", Origin.INFERRED, own_ms * warm_share),
            ("other load", Origin.INFERRED, other_ms * warm_share),
            ("prefill", Origin.INFERRED, prefill_ms),
        ]
    return ServerTime(
        cold_ms=cold_ms,
        queue_ms=queue_ms,
        other_ms=other_ms * warm_share,
        prefill_ms=prefill_ms,
        is_behind_long=_is_behind_long(visits, due_ms, queue_ms),
        cold_after_ms=cold_after_ms,
        baseline=baseline,
        phases=phases,
    )


def _work_and_outside_ms(visits: Visits, rest_ms: Floats) -> tuple[Floats, Floats]:
    if not visits.tells_prefill:
        outside_ms = _distance_ms(visits, rest_ms)
        return rest_ms - outside_ms, outside_ms
    work_ms = np.minimum(visits.prefill_ms, rest_ms)
    outside_ms, timeline = rest_ms - work_ms, visits.timeline
    if not visits.tells_queue:  # Beyond its usual size, the remainder is a wait for a turn.
        usual_ms = _USUAL_OUTSIDE_FACTOR * np.quantile(outside_ms, 0.05) + _USUAL_OUTSIDE_MS
        if timeline and timeline.has_none_ahead.mean() < _FEW_ALONE_SHARE:
            usual_ms = min(usual_ms, outside_ms[timeline.has_none_ahead].min())
        outside_ms = np.minimum(outside_ms, usual_ms)
    return work_ms, outside_ms


def _distance_ms(visits: Visits, took_ms: Floats) -> Floats:
    """A region whose quickest requests are all slower, by the same time, is farther away."""
    codes = visits.regions.codes
    counts = np.bincount(codes)
    largest = np.argsort(-counts)[:_MAX_REGIONS]
    regions = [code for code in largest if counts[code] >= _REGION_REQUESTS]
    offsets_ms = np.zeros(len(counts))
    if len(regions) > 1:
        fit = learn_baseline(took_ms, visits.tokens, visits.cached, None, False).fit
        left_ms = took_ms - fit.prefill_ms(visits.tokens, visits.cached)
        floors_ms = np.array([np.quantile(left_ms[codes == code], 0.2) for code in regions])
        offsets_ms[regions] = floors_ms - floors_ms.min()
        least_ms = max(_REGION_MS, _REGION_SHARE * float(np.quantile(took_ms, 0.2)))
        offsets_ms[offsets_ms < least_ms] = 0
    return np.minimum(offsets_ms[codes], took_ms)


def _baseline(visits: Visits, work_ms: Floats, profile: PrefillFit | None) -> Baseline | None:
    if profile and not visits.tells_prefill:
        return Baseline(profile, has_slope=True)
    if len(work_ms) < _LEAST_REQUESTS:
        return None
    has_queue = not (visits.tells_queue or visits.tells_prefill or visits.is_shared)
    return learn_baseline(work_ms, visits.tokens, visits.cached, visits.timeline, has_queue)


def _own_load_ms(
    timeline: Timeline, work_ms: Floats, excess_ms: Floats, noise_ms: Floats
) -> Floats:
    """Of each request's excess, what the others of ours account for."""
    passed_ms = np.minimum(excess_ms, _WORK_MARGIN * timeline.work_passed_ms(work_ms))
    own_ms = np.where(timeline.starts_at_a_handover(work_ms), excess_ms, passed_ms)
    is_slow, has_company = excess_ms > noise_ms, timeline.idle_ms < 0
    # Under a constant load there is nothing to correlate, but only those with none ahead are quick.
    is_saturated = is_slow.mean() > _SATURATED_SLOW_SHARE and is_slow[~has_company].mean() < 0.5
    # In light traffic, the few slow requests are just those that had company.
    explains_most = own_ms[is_slow].sum() > _OWN_EXCESS_SHARE * excess_ms[is_slow].sum()
    is_rare_company = has_company.mean() < 0.5 and explains_most
    slow_ms = np.where(is_slow, excess_ms, 0)
    if is_saturated or is_rare_company or timeline.load_explains(slow_ms, work_ms):
        return own_ms
    return np.zeros(len(own_ms))


def _cold_ms(visits: Visits, delay_ms: Floats, noise_ms: Floats) -> tuple[Floats, float]:
    """The part of each delay that follows a pause, and the shortest such pause."""
    if not (visits.timeline and visits.can_infer_load):
        return np.zeros(len(delay_ms)), np.inf
    # Where most requests are cold, only the very quickest show a warm one's delay.
    quarter_ms, quickest_ms = np.quantile(delay_ms, [0.25, 0.03])
    usual_ms = min(quarter_ms, COLD_FACTOR * quickest_ms)
    is_slow = delay_ms > COLD_FACTOR * usual_ms + np.maximum(noise_ms, COLD_MS)
    is_cold, after_ms = visits.timeline.after_idle(is_slow)
    return np.where(is_cold, delay_ms - usual_ms, 0), after_ms


def _is_behind_long(visits: Visits, work_ms: Floats, queue_ms: Floats) -> Mask:
    """The short requests that long prompts held up, if those explain the short ones' queue."""
    nobody, timeline = np.zeros(len(work_ms), np.bool_), visits.timeline
    if not (timeline and visits.can_infer_load):
        return nobody
    short_ms = float(np.quantile(work_ms, 0.25))
    is_long = work_ms > max(_LONG_FACTOR * short_ms, short_ms + _LONG_MS)
    is_behind = timeline.is_behind(is_long)
    held, free = is_behind & ~is_long, ~is_behind & ~is_long
    if min(held.sum(), free.sum()) < _LEAST_EACH_WAY:
        return nobody
    if queue_ms[held].mean() < _HELD_UP_FACTOR * queue_ms[free].mean():
        return nobody
    # With little capacity, any request waits behind some long one among many short ones.
    long_ms = np.minimum(timeline.work_passed_ms(np.where(is_long, work_ms, 0)), queue_ms)
    return held if long_ms[held].sum() > queue_ms[~is_long].sum() / 2 else nobody
