"""Splitting the time that requests spent at one server. Witnesses outrank inference."""

from dataclasses import dataclass

import numpy as np

from ttft.diagnose.ledger import Origin
from ttft.diagnose.traffic.baseline import (
    COLD_FACTOR,
    COLD_MS,
    Baseline,
    learn_baseline,
    rough_baseline,
)
from ttft.diagnose.traffic.own_load import (
    front_queue_ms,
    is_behind_long,
    is_plainly_behind_long,
    own_load_ms,
    pace_ms,
    plain_queue_ms,
)
from ttft.diagnose.traffic.timeline import Timeline
from ttft.record.profile import PrefillFit
from ttft.record.stats import Floats, follows
from ttft.record.table import Labels, Mask

UNSPLIT = "server, unsplit"
_NOISE_MS = 20.0
_LEAST_REQUESTS = 5  # For any inference from timing alone.
_FEW_REQUESTS = 20  # Fewer turns show no correlation, so each is judged by its own evidence.
# Time outside a reported prefill is usual up to this much over that of the quickest 5%.
_USUAL_OUTSIDE_FACTOR, _USUAL_OUTSIDE_MS = 1.5, 2
_EARLY_SHARE, _BY_CHANCE = 0.6, 0.001
_LEAST_EXPECTED = 2  # Slow requests among the lone ones, if company made no difference.
_MAX_REGIONS, _REGION_REQUESTS = 32, 20
# A region is farther if its quickest fifth is slower by this much, and by this share of the wait.
_REGION_MS, _REGION_SHARE = 30.0, 0.25
# In a spell, a slow request is followed by another this often, and twice as often as a quick one.
_SPELL_SHARE, _SPELL_REQUESTS = 0.6, 10


@dataclass(slots=True)
class Visits:
    """Requests at one server. Unknown queue and prefill times are NaN."""

    total_ms: Floats
    queue_ms: Floats
    prefill_ms: Floats
    tokens: Floats
    cached: Floats
    is_assumed: Mask  # A hit, as nothing told otherwise.
    error_ms: Floats  # Of the total, for decoding that was inferred and taken off it.
    regions: Labels
    timeline: Timeline | None  # None if its load is not all ours.
    pauses: Timeline | None  # Our own pauses tell even then.
    stated_load: Floats  # Requests at once or waiting, by the file's own column.
    is_shared: bool  # Others use it too, so our own traffic says nothing of its queue.
    is_lone: bool  # One client, which waits for each answer.
    has_turns: bool  # Its prompts tell their conversations, and so which tokens are new.
    knows_network: bool  # The way there and back was measured, and is not in the total.

    @property
    def is_short_session(self) -> bool:
        return self.has_turns and len(self.total_ms) < _FEW_REQUESTS

    @property
    def tells_queue(self) -> bool:
        return not np.isnan(self.queue_ms[0])

    @property
    def tells_prefill(self) -> bool:
        return not np.isnan(self.prefill_ms[0])


@dataclass(slots=True)
class ServerTime:
    """Each request's time at the server, in parts that sum to it with its region's distance."""

    cold_ms: Floats
    queue_ms: Floats  # Reported, or accounted for by other requests of ours.
    front_queue_ms: Floats  # Before an engine that reports its own.
    beat_ms: float | None  # If that queue is a rate limit's.
    overhead_ms: Floats  # Neither network, nor the queue and prefill that the engine reports.
    contended_ms: Floats  # Slower for a spell, or than the server's profile.
    unexplained_ms: Floats
    prefill_ms: Floats  # With the floor, unless it was reported.
    is_behind_long: Mask  # A short prompt whose queue is owed to a long one.
    cold_after_ms: float
    needs_company: bool  # The unaccountably slow all came close to another of ours.
    dies_away: bool  # The first request and some after it were slow, unaccountably, and no later.
    baseline: Baseline | None
    phases: list[tuple[str, Origin, Floats]]  # The same time, as a waterfall shows it.


def split_visits(visits: Visits, profile: PrefillFit | None) -> ServerTime:
    nothing: Floats = np.zeros(len(visits.total_ms))
    timeline = visits.timeline if len(nothing) >= _LEAST_REQUESTS or visits.has_turns else None
    reported_queue_ms = np.minimum(np.nan_to_num(visits.queue_ms), visits.total_ms)
    rest_ms = visits.total_ms - reported_queue_ms
    distance_ms = nothing if visits.tells_prefill else _distance_ms(visits, rest_ms)
    work_ms = np.fmin(visits.prefill_ms, rest_ms - distance_ms)
    left_ms = rest_ms - distance_ms - work_ms
    beat_ms = pace_ms(timeline, work_ms, left_ms) if timeline and visits.tells_prefill else None
    outside_ms, unowned_ms, front_ms = (
        (nothing, nothing, left_ms) if beat_ms else _outside(visits, timeline, left_ms)
    )

    baseline = _baseline(visits, work_ms, profile)
    due_ms, noise_ms = work_ms, _NOISE_MS + visits.error_ms
    if baseline:
        due_ms = baseline.fit.ttft_ms(visits.tokens, visits.cached)
        noise_ms += due_ms * (baseline.noise_factor - 1)
    slower_ms = np.maximum(work_ms - due_ms, 0)
    excess_ms = slower_ms + unowned_ms
    own_ms = nothing
    if timeline:
        own_ms = own_load_ms(timeline, due_ms, visits.prefill_ms, excess_ms, noise_ms)
        if visits.is_short_session:
            own_work_ms = np.where(np.isnan(visits.prefill_ms), due_ms, visits.prefill_ms)
            own_ms = np.maximum(own_ms, plain_queue_ms(timeline, own_work_ms, excess_ms, noise_ms))
    elif not visits.is_shared and follows(excess_ms, visits.stated_load):
        own_ms = np.where(visits.stated_load > np.nanmin(visits.stated_load), excess_ms, 0)
    other_ms = np.where(excess_ms - own_ms > noise_ms, excess_ms - own_ms, 0)
    prefill_ms = np.maximum(work_ms + unowned_ms - own_ms - other_ms, 0)

    delay_ms = reported_queue_ms + own_ms + other_ms
    # A reported prefill that is a little over the fit shows the fit's error, not a cold server.
    is_misfit = visits.tells_prefill & (work_ms < COLD_FACTOR * due_ms)
    misfit_ms = np.where(is_misfit, np.minimum(slower_ms, other_ms), 0)
    cold_ms, cold_after_ms = _cold_ms(visits.pauses, delay_ms - misfit_ms, noise_ms)
    warm_share = 1 - cold_ms / np.maximum(delay_ms, 1e-9)
    cold_unreported_ms = (own_ms + other_ms) * (1 - warm_share)
    own_ms, other_ms = own_ms * warm_share, other_ms * warm_share
    queue_ms = reported_queue_ms * warm_share + own_ms
    has_profile = profile is not None and not visits.tells_prefill
    needs_company = timeline is not None and _needs_company(timeline, due_ms, other_ms > 0)
    is_in_spells = _comes_in_spells(other_ms > 0) and not needs_company
    is_contended = not visits.is_lone and (has_profile or is_in_spells)
    contended_ms = other_ms if is_contended else nothing
    overhead_ms = outside_ms if visits.knows_network else nothing
    if (
        visits.tells_prefill and not is_contended
    ):  # However slow, the server says that it is prefill.
        slow_prefill_ms = np.where(visits.is_assumed, 0, np.minimum(other_ms, slower_ms))
        prefill_ms, other_ms = prefill_ms + slow_prefill_ms, other_ms - slow_prefill_ms

    is_behind = nothing > 0
    if timeline:
        find_behind = is_plainly_behind_long if visits.is_short_session else is_behind_long
        is_behind = find_behind(timeline, due_ms, queue_ms)

    phases = [
        ("network", Origin.INFERRED, distance_ms),
        ("queue", Origin.REPORTED, reported_queue_ms),
        ("queue in front", Origin.INFERRED, front_ms),
        ("server overhead", Origin.INFERRED, overhead_ms),
    ]
    if visits.tells_prefill:
        phases += [
            ("prefill", Origin.REPORTED, work_ms),
            ("queue", Origin.INFERRED, np.minimum(own_ms, unowned_ms)),
            ("cold start", Origin.INFERRED, cold_unreported_ms),
        ]
    elif timeline and baseline:
        phases += [
            ("cold start", Origin.INFERRED, cold_unreported_ms),
            ("queue", Origin.INFERRED, own_ms),
            ("other load", Origin.INFERRED, contended_ms),
        ]
        by_tokens_ms = prefill_ms * baseline.token_share(visits.tokens, visits.cached)
        phases.append(("prefill", Origin.INFERRED, by_tokens_ms))
        phases.append((UNSPLIT, Origin.MEASURED, prefill_ms - by_tokens_ms))
    else:
        phases.append(("cold start", Origin.INFERRED, cold_unreported_ms))
        phases.append((UNSPLIT, Origin.MEASURED, work_ms))
    return ServerTime(
        cold_ms=cold_ms,
        queue_ms=queue_ms,
        front_queue_ms=front_ms,
        beat_ms=beat_ms,
        overhead_ms=overhead_ms,
        contended_ms=contended_ms,
        unexplained_ms=other_ms - contended_ms + outside_ms - overhead_ms,
        prefill_ms=prefill_ms,
        is_behind_long=is_behind,
        cold_after_ms=cold_after_ms,
        needs_company=needs_company,
        dies_away=_dies_away(other_ms > COLD_MS),
        baseline=baseline,
        phases=phases,
    )


def _outside(
    visits: Visits, timeline: Timeline | None, left_ms: Floats
) -> tuple[Floats, Floats, Floats]:
    """Time outside a reported prefill: overhead, what may be a queue, and a queue in front."""
    nothing: Floats = np.zeros(len(left_ms))
    if not visits.tells_prefill:
        return nothing, nothing, nothing
    usual_ms = _USUAL_OUTSIDE_FACTOR * np.quantile(left_ms, 0.05) + _USUAL_OUTSIDE_MS
    if timeline:  # Under a constant load, even the quickest 5% have queued.
        alone_ms = np.median(left_ms[timeline.idle_ms > 0])
        usual_ms = min(usual_ms, _USUAL_OUTSIDE_FACTOR * alone_ms + _USUAL_OUTSIDE_MS)
    beyond_ms = np.maximum(left_ms - usual_ms, 0)
    if not visits.tells_queue:
        return left_ms - beyond_ms, beyond_ms, nothing
    front_ms = nothing
    if timeline:
        front_ms = front_queue_ms(timeline, visits.total_ms - beyond_ms, beyond_ms)
    return left_ms - front_ms, nothing, front_ms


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
        return Baseline(profile, has_lengths=True, has_slope=True)
    baseline = None
    if len(work_ms) >= _LEAST_REQUESTS:
        has_queue = not (visits.tells_queue or visits.tells_prefill or visits.is_shared)
        baseline = learn_baseline(work_ms, visits.tokens, visits.cached, visits.timeline, has_queue)
    if visits.is_short_session and visits.timeline and not (baseline and baseline.has_slope):
        return rough_baseline(work_ms, visits.tokens, visits.cached, visits.timeline) or baseline
    return baseline


def _cold_ms(timeline: Timeline | None, delay_ms: Floats, noise_ms: Floats) -> tuple[Floats, float]:
    """The part of each delay that follows a pause, and the shortest such pause."""
    if timeline is None or len(timeline) < _LEAST_REQUESTS:
        return np.zeros(len(delay_ms)), np.inf
    # Where most requests are cold, only the very quickest show a warm one's delay.
    quarter_ms, quickest_ms = np.quantile(delay_ms, [0.25, 0.03])
    usual_ms = min(quarter_ms, COLD_FACTOR * quickest_ms)
    is_slow = delay_ms > COLD_FACTOR * usual_ms + np.maximum(noise_ms, COLD_MS)
    is_cold, after_ms = timeline.after_idle(is_slow)
    return np.where(is_cold, delay_ms - usual_ms, 0), after_ms


def _dies_away(is_slow: Mask) -> bool:
    if not is_slow[0]:
        return False
    early_share = (np.flatnonzero(is_slow)[-1] + 1) / len(is_slow)
    by_chance = early_share ** (is_slow.sum() - 1)
    return bool(early_share < _EARLY_SHARE and by_chance < _BY_CHANCE)


def _needs_company(timeline: Timeline, due_ms: Floats, is_slow: Mask) -> bool:
    """Another job would also slow a request that could have been done before the next one came."""
    is_alone = timeline.has_none_ahead & (np.diff(timeline.arrival_ms, append=np.inf) > due_ms)
    expected = is_slow.mean() * is_alone.sum()
    return bool(expected >= _LEAST_EXPECTED and not is_slow[is_alone].any())


def _comes_in_spells(is_slow: Mask) -> bool:
    """Then something else came and went on the server, which scattered slow ones don't show."""
    if is_slow.sum() < _SPELL_REQUESTS or is_slow[:-1].all():
        return False
    after_slow, after_quick = is_slow[1:][is_slow[:-1]].mean(), is_slow[1:][~is_slow[:-1]].mean()
    return bool(after_slow >= max(_SPELL_SHARE, 2 * after_quick))
