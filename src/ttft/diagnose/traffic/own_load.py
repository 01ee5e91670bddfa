"""Whether the traffic's own requests account for each other's delay."""

import numpy as np

from ttft.diagnose.traffic.timeline import Timeline
from ttft.record.stats import Floats, chance_of_greater
from ttft.record.table import Mask

_WORK_MARGIN = 1.3  # Others' work is a fit, and may have taken this much longer.
_SATURATED_SLOW_SHARE = 0.75
_OWN_EXCESS_SHARE = 0.8
_HANDED_SHARE = 0.75
_FULLER_CHANCE = 0.85
_LEAST_BATCH = 4
_LEAST_BEATS, _BEAT_ERROR_SHARE, _IDLE_FACTOR = 5, 0.1, 1.5
# A prompt is long if its work is this many times a short one's, and this much more.
_LONG_FACTOR, _LONG_MS = 6, 100
_HELD_UP_FACTOR = 3  # Those behind one wait this many times as long as the other short ones.
_LEAST_EACH_WAY = 3
_UNKNOWN_FLOOR_MS = 100  # A few requests may not show the floor, which is seldom more.
# An engine's own timings place the start of its work this well.
_REPORTED_ERROR_SHARE, _REPORTED_ERROR_MS = 0.05, 40


def own_load_ms(
    timeline: Timeline, work_ms: Floats, reported_ms: Floats, excess_ms: Floats, noise_ms: Floats
) -> Floats:
    """Of each request's excess, what the others of ours account for."""
    passed_ms = np.minimum(excess_ms, _WORK_MARGIN * timeline.work_passed_ms(work_ms))
    is_handed = timeline.starts_at_a_handover(np.where(np.isnan(reported_ms), work_ms, reported_ms))
    is_slow, has_company = excess_ms > noise_ms, timeline.idle_ms < 0
    if not (is_slow & has_company).any():
        return np.zeros(len(work_ms))
    if is_handed[is_slow & has_company].mean() > _HANDED_SHARE:
        is_handed |= ~timeline.has_none_ahead  # The others' moment was only missed.
    own_ms = np.where(is_handed, excess_ms, passed_ms)
    # Under a constant load there is nothing to correlate, but only those with none ahead are quick.
    is_saturated = is_slow.mean() > _SATURATED_SLOW_SHARE and is_slow[~has_company].mean() < 0.5
    # In light traffic, the few slow requests are just those that had company.
    explains_most = own_ms[is_slow].sum() > _OWN_EXCESS_SHARE * excess_ms[is_slow].sum()
    is_rare_company = has_company.mean() < 0.5 and explains_most
    if _waits_for_room(timeline, work_ms, is_slow):
        return np.where(timeline.has_none_ahead, own_ms, excess_ms)
    slow_ms = np.where(is_slow, excess_ms, 0)
    if is_saturated or is_rare_company or timeline.load_explains(slow_ms, work_ms):
        return own_ms
    return np.zeros(len(own_ms))


def plain_queue_ms(
    timeline: Timeline, work_ms: Floats, excess_ms: Floats, noise_ms: Floats
) -> Floats:
    """By each request's own evidence: it began as another ended, or others' prefills fill its wait.

    Among many requests, chance would give some of that.
    """
    is_handed = timeline.starts_at_a_handover(work_ms, slack_ms=work_ms + _UNKNOWN_FLOOR_MS)
    passed_ms = np.minimum(excess_ms, _WORK_MARGIN * timeline.work_passed_ms(work_ms))
    own_ms = np.where(is_handed, excess_ms, passed_ms)
    return np.where((own_ms > noise_ms) & (own_ms > excess_ms / 2), own_ms, 0)


def _waits_for_room(timeline: Timeline, work_ms: Floats, is_slow: Mask) -> bool:
    """An engine that batches continuously has no fixed slots, but its batch or its KV cache fills.

    Requests that are answering tell: waiting adds to those in flight, but not to those.
    """
    answering = timeline.answering_at(timeline.first_ms - work_ms)
    if is_slow.all() or np.median(answering[is_slow]) < _LEAST_BATCH:
        return False
    # A queue forms only once the batch is full, and then first tokens come in order of arrival.
    is_in_order = timeline.first_ms >= np.maximum.accumulate(timeline.first_ms) - work_ms
    is_fuller = chance_of_greater(answering[is_slow], answering[~is_slow]) >= _FULLER_CHANCE
    return bool(is_fuller and is_in_order[is_slow].mean() >= _FULLER_CHANCE)


def front_queue_ms(timeline: Timeline, in_engine_ms: Floats, excess_ms: Floats) -> Floats:
    """Time before the engine saw a request, if that ended when another answer did.

    That is a limit on requests at once. Waiting for the engine's next step ends at other moments.
    """
    slack_ms = _REPORTED_ERROR_SHARE * in_engine_ms + _REPORTED_ERROR_MS
    is_handed = timeline.starts_at_a_handover(in_engine_ms, slack_ms) & (excess_ms > slack_ms)
    is_front = (
        is_handed.sum() >= _LEAST_EACH_WAY and excess_ms[is_handed].sum() > excess_ms.sum() / 2
    )
    return np.where(is_handed & is_front, excess_ms, 0)


def pace_ms(timeline: Timeline, work_ms: Floats, waited_ms: Floats) -> float | None:
    """The beat at which a rate limit lets requests through, however they arrive."""
    gaps_ms = np.diff(np.sort((timeline.first_ms - work_ms)[~timeline.has_none_ahead]))
    if len(gaps_ms) < _LEAST_BEATS:
        return None
    low_ms, beat_ms, high_ms = np.quantile(gaps_ms, [0.25, 0.5, 0.75])
    busy_ms = np.median(work_ms + timeline.end_ms - timeline.first_ms)
    is_steady = high_ms - low_ms < _BEAT_ERROR_SHARE * beat_ms
    # A fixed delay would hold all alike, and a full server would not stand idle between them.
    is_limit = np.ptp(waited_ms) > beat_ms > _IDLE_FACTOR * busy_ms
    return float(beat_ms) if is_steady and is_limit else None


def is_behind_long(timeline: Timeline, work_ms: Floats, queue_ms: Floats) -> Mask:
    """The short requests that long prompts held up, if those explain the short ones' queue."""
    nobody = np.zeros(len(work_ms), np.bool_)
    is_long = are_long(work_ms)
    is_behind = timeline.is_behind(is_long)
    held, free = is_behind & ~is_long, ~is_behind & ~is_long
    if min(held.sum(), free.sum()) < _LEAST_EACH_WAY:
        return nobody
    if queue_ms[held].mean() < _HELD_UP_FACTOR * queue_ms[free].mean():
        return nobody
    # With little capacity, any request waits behind some long one among many short ones.
    long_ms = np.minimum(timeline.work_passed_ms(np.where(is_long, work_ms, 0)), queue_ms)
    return held if long_ms[held].sum() > queue_ms[~is_long].sum() / 2 else nobody


def is_plainly_behind_long(timeline: Timeline, work_ms: Floats, queue_ms: Floats) -> Mask:
    """The same by each request's own evidence, where there are too few to compare."""
    is_long = work_ms > max(_LONG_FACTOR * work_ms.min(), work_ms.min() + _LONG_MS)
    long_ms = timeline.work_passed_ms(np.where(is_long, work_ms, 0))
    least_ms = np.maximum(queue_ms / 2, _LONG_FACTOR * work_ms)
    return timeline.is_behind(is_long) & (long_ms > least_ms)


def are_long(work_ms: Floats) -> Mask:
    short_ms = float(np.quantile(work_ms, 0.25))
    return work_ms > max(_LONG_FACTOR * short_ms, short_ms + _LONG_MS)
