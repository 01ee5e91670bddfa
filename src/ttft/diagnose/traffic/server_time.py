"""Splitting the time that requests spent at one server, and finding what each part is owed to."""

from dataclasses import dataclass, field

import numpy as np

from ttft.diagnose.breakdown import Source
from ttft.diagnose.finding import Cause
from ttft.diagnose.traffic.baseline import Baseline, learn_baseline
from ttft.diagnose.traffic.timeline import Timeline
from ttft.record.profile import PrefillFit
from ttft.record.stats import Floats
from ttft.record.table import Labels, Mask

_NOISE_MS = 20.0
_COLD_MS = 300.0
_LEAST_REQUESTS = 8
_REGION_MS = 30.0

UNSPLIT = "server, unsplit"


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


@dataclass(slots=True)
class Split:
    """`phases` sum to the total, and so do `prefill_ms`, `causes` and what nothing can save."""

    phases: list[tuple[str, Source, Floats]] = field(default_factory=list)
    causes: dict[Cause, Floats] = field(default_factory=dict)
    prefill_ms: Floats = field(default_factory=lambda: np.zeros(0))
    baseline: Baseline | None = None
    cold_after_ms: float = np.inf


def split_visits(visits: Visits, profile: PrefillFit | None) -> Split:
    total_ms, timeline = visits.total_ms, visits.timeline
    has_queue, has_prefill = (not np.isnan(ms[0]) for ms in (visits.queue_ms, visits.prefill_ms))
    queue_ms = np.minimum(np.nan_to_num(visits.queue_ms), total_ms)
    rest_ms = total_ms - queue_ms
    work_ms = np.minimum(visits.prefill_ms, rest_ms) if has_prefill else rest_ms
    outside_ms = rest_ms - work_ms
    split = Split(prefill_ms=work_ms)
    if has_prefill and not has_queue:  # Beyond its usual size, the remainder is a wait for a turn.
        outside_ms = np.minimum(outside_ms, 1.5 * np.quantile(outside_ms, 0.05) + 2)
        if timeline and timeline.has_none_ahead.sum() < 0.05 * len(timeline):
            outside_ms = np.minimum(outside_ms, outside_ms[timeline.has_none_ahead].min())
    elif not has_prefill and len(total_ms) >= _LEAST_REQUESTS:
        outside_ms = _distance_ms(visits, work_ms)
        work_ms = work_ms - outside_ms
    unowned_ms = rest_ms - work_ms - outside_ms

    expected_ms = work_ms
    if profile and not has_prefill:
        split.baseline = Baseline(profile, has_slope=True)
    elif len(total_ms) >= _LEAST_REQUESTS:
        includes_queue = not (has_queue or has_prefill or visits.is_shared)
        split.baseline = learn_baseline(
            work_ms, visits.tokens, visits.cached, timeline, includes_queue
        )
    if split.baseline:
        expected_ms = split.baseline.expected_ms(visits.tokens, visits.cached)
    noise_ms = (
        expected_ms * ((split.baseline.noise_factor if split.baseline else 1) - 1) + _NOISE_MS
    )
    excess_ms = np.maximum(work_ms - expected_ms, 0) + unowned_ms

    own_ms = np.zeros(len(total_ms))
    if timeline and len(timeline) >= _LEAST_REQUESTS:
        own_ms = _own_load_ms(timeline, expected_ms, excess_ms, noise_ms)
    other_ms = np.where(excess_ms - own_ms > noise_ms, excess_ms - own_ms, 0)
    split.prefill_ms = np.maximum(work_ms + unowned_ms - own_ms - other_ms, 0)
    cold_ms = _assign_causes(split, visits, expected_ms, noise_ms, queue_ms + own_ms, other_ms)

    split.causes[Cause.NETWORK] = outside_ms
    split.phases = [("network", Source.INFERRED, outside_ms)]
    if has_queue:
        split.phases.append(("queue", Source.REPORTED, queue_ms))
    if has_prefill:
        split.phases += [
            ("queue", Source.INFERRED, unowned_ms),
            ("prefill", Source.REPORTED, work_ms),
        ]
    elif timeline is None or split.baseline is None:
        split.phases.append((UNSPLIT, Source.MEASURED, work_ms))
    else:
        warm_share = 1 - cold_ms / np.maximum(queue_ms + own_ms + other_ms, 1e-9)
        split.phases += [
            ("cold start", Source.INFERRED, (own_ms + other_ms) * (1 - warm_share)),
            ("queue", Source.INFERRED, own_ms * warm_share),
            ("other load", Source.INFERRED, other_ms * warm_share),
            ("prefill", Source.INFERRED, split.prefill_ms),
        ]
    return split


def _distance_ms(visits: Visits, took_ms: Floats) -> Floats:
    """A region whose quickest requests are all slower, by the same time, is farther away."""
    codes = visits.regions.codes
    counts = np.bincount(codes)
    regions = [code for code in np.argsort(-counts)[:32] if counts[code] >= 20]
    offsets_ms = np.zeros(len(counts))
    if len(regions) > 1:
        baseline = learn_baseline(took_ms, visits.tokens, visits.cached, None, False)
        left_ms = took_ms - baseline.prefill_ms(visits.tokens, visits.cached)
        floors_ms = np.array([np.quantile(left_ms[codes == code], 0.2) for code in regions])
        offsets_ms[regions] = floors_ms - floors_ms.min()
        offsets_ms[offsets_ms < max(_REGION_MS, 0.25 * float(np.quantile(took_ms, 0.2)))] = 0
    return np.minimum(offsets_ms[codes], took_ms)


def _own_load_ms(
    timeline: Timeline, work_ms: Floats, excess_ms: Floats, noise_ms: Floats
) -> Floats:
    """Of each request's excess, what the others of ours account for."""
    passed_ms = np.minimum(excess_ms, 1.3 * timeline.work_passed_ms(work_ms))
    own_ms = np.where(timeline.starts_at_a_handover(work_ms), excess_ms, passed_ms)
    is_slow = excess_ms > noise_ms
    # Under a constant load there is nothing to correlate, but only those with none ahead are quick.
    is_saturated = is_slow.mean() > 0.75 and is_slow[timeline.idle_ms > 0].mean() < 0.5
    # In light traffic, the few slow requests are just those that had company.
    has_company = timeline.idle_ms < 0
    is_rare_company = (
        has_company.mean() < 0.5 and own_ms[is_slow].sum() > 0.8 * excess_ms[is_slow].sum()
    )
    if is_saturated or is_rare_company or timeline.load_explains(excess_ms * is_slow, work_ms):
        return own_ms
    return np.zeros(len(own_ms))


def _assign_causes(
    split: Split,
    visits: Visits,
    work_ms: Floats,
    noise_ms: Floats,
    queue_ms: Floats,
    other_ms: Floats,
) -> Floats:
    """Returns the part of both delays that was a cold start."""
    timeline, delay_ms = visits.timeline, queue_ms + other_ms
    cold_ms = np.zeros(len(delay_ms))
    is_behind: Mask = np.zeros(len(delay_ms), np.bool_)
    if timeline and len(timeline) >= _LEAST_REQUESTS:
        usual_ms = float(min(np.quantile(delay_ms, [0.25, 0.03]) * (1, 3)))
        is_slow = delay_ms > 3 * usual_ms + np.maximum(noise_ms, _COLD_MS)
        is_cold, split.cold_after_ms = timeline.after_idle(is_slow)
        cold_ms = np.where(is_cold, delay_ms - usual_ms, 0)
        warm_share = 1 - cold_ms / np.maximum(delay_ms, 1e-9)
        queue_ms, other_ms = queue_ms * warm_share, other_ms * warm_share
        is_behind = timeline.behind_long(work_ms, queue_ms)
    split.causes = {
        Cause.COLD_START: cold_ms,
        Cause.HEAD_OF_LINE: queue_ms * is_behind,
        Cause.QUEUEING: queue_ms * ~is_behind,
    }
    if timeline or visits.is_shared or not np.isnan(visits.queue_ms[0]):
        split.causes[Cause.CONTENTION] = other_ms
    elif visits.tokens.any():
        # Without arrival times, others' load can't be told from our own, which is the likelier.
        split.causes[Cause.QUEUEING] += other_ms
    return cold_ms
