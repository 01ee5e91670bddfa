"""What else of ours was on a server while each request waited there."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ttft.record.stats import Floats
from ttft.record.table import Mask

# Two instants this close may have been logged in either order.
_TIE_MS = 1.0
_SAMPLE = 20_000
_LOAD_WINDOWS = (1, 4, 16, 64, 256)  # In typical pieces of work.
_LOAD_CORRELATION = 0.25
_LONG_OVER_SHORT = 6


@dataclass
class Timeline:
    """One server's requests in order of arrival, in ms on one clock."""

    arrival_ms: Floats
    first_ms: Floats
    end_ms: Floats

    def __len__(self) -> int:
        return len(self.arrival_ms)

    @cached_property
    def idle_ms(self) -> Floats:
        """How long the server had had nothing of ours. Negative if it was busy."""
        return self.arrival_ms - _latest_before(self.end_ms)

    @cached_property
    def has_none_ahead(self) -> Mask:
        """No earlier request was still waiting for its first token."""
        return self.arrival_ms > _latest_before(self.first_ms) - _TIE_MS

    @cached_property
    def by_first(self) -> np.ndarray[tuple[int], np.dtype[np.intp]]:
        return np.argsort(self.first_ms, kind="stable")

    def in_flight(self) -> Floats:
        ended = np.searchsorted(np.sort(self.end_ms), self.arrival_ms)
        return np.arange(1.0, len(self) + 1) - ended

    def work_passed_ms(self, work_ms: Floats) -> Floats:
        """The work of the others whose first token came while each request waited for its own."""
        firsts_ms = self.first_ms[self.by_first]
        done_ms = np.concatenate([[0.0], np.cumsum(work_ms[self.by_first])])
        until = np.searchsorted(firsts_ms, self.first_ms + _TIE_MS, "right")
        since = np.searchsorted(firsts_ms, self.arrival_ms)
        return np.asarray(np.maximum(done_ms[until] - done_ms[since] - work_ms, 0))

    def starts_at_a_handover(self, work_ms: Floats) -> Mask:
        """Whether each began just as another answer ended, as when it had waited for a slot."""
        start_ms, slack_ms = self.first_ms - work_ms, 0.4 * work_ms + 10
        ends_ms = np.sort(self.end_ms)
        low_ms = np.maximum(start_ms - slack_ms, self.arrival_ms)
        high_ms = np.minimum(start_ms + slack_ms, self.first_ms - _TIE_MS)
        return np.searchsorted(ends_ms, high_ms) > np.searchsorted(ends_ms, low_ms)

    def load_explains(self, excess_ms: Floats, work_ms: Floats) -> bool:
        """Whether requests are slower when more work arrived just before them.

        Requests in flight would not tell: any slowdown, whoever causes it, raises their number.
        """
        sample = np.arange(0, len(self), max(len(self) // _SAMPLE, 1))
        slowness = _ranks(np.maximum(excess_ms[sample], 0))
        least = max(_LOAD_CORRELATION, 3 / len(sample) ** 0.5)
        arrived_ms = np.concatenate([[0.0], np.cumsum(work_ms)])
        backlog_ms = arrived_ms[:-1] - self.arrival_ms
        loads = [(backlog_ms - np.minimum.accumulate(backlog_ms))[sample]]
        stay_ms = float(np.median((work_ms + self.end_ms - self.first_ms)[sample]))
        for unit_ms in {float(np.mean(work_ms)), stay_ms}:
            for window in _LOAD_WINDOWS:
                if unit_ms * window < (self.arrival_ms[-1] - self.arrival_ms[0]) / 20:
                    since = np.searchsorted(
                        self.arrival_ms, self.arrival_ms[sample] - unit_ms * window
                    )
                    loads.append(arrived_ms[sample] - arrived_ms[since])
        return any(float(_ranks(load) @ slowness) > least for load in loads)

    def behind_long(self, work_ms: Floats, queue_ms: Floats) -> Mask:
        """The short requests that long prompts held up, if those explain the short ones' queue."""
        short_ms = float(np.quantile(work_ms, 0.25))
        is_long = work_ms > max(_LONG_OVER_SHORT * short_ms, short_ms + 100)
        is_behind = self.arrival_ms < _latest_before(np.where(is_long, self.first_ms, -np.inf))
        held, free = is_behind & ~is_long, ~is_behind & ~is_long
        if held.sum() < 3 or free.sum() < 3 or queue_ms[held].mean() < 3 * queue_ms[free].mean():
            return np.zeros(len(self), np.bool_)
        # With little capacity, any request waits behind some long one among many short ones.
        long_ms = np.minimum(self.work_passed_ms(work_ms * is_long), queue_ms)
        return held & bool(long_ms[held].sum() > 0.5 * queue_ms[~is_long].sum())

    def after_idle(self, is_slow: Mask) -> tuple[Mask, float]:
        """The slow requests that follow a pause, if pauses explain them; and the shortest such."""
        after_pause = np.flatnonzero(self.idle_ms > 0)
        longest_first = after_pause[np.argsort(-self.idle_ms[after_pause], kind="stable")]
        count = int(np.argmax(np.cumsum(np.where(is_slow[longest_first], 1, -1)))) + 1
        is_chosen = np.zeros(len(self), np.bool_)
        is_chosen[longest_first[:count]] = True
        cold = np.flatnonzero(is_chosen & is_slow)
        # Those that arrive while the model loads wait for it too, and so does their backlog.
        leaders = np.maximum.accumulate(np.arange(len(self)) * self.has_none_ahead)
        is_cold = is_slow & is_chosen[leaders] & is_slow[leaders]
        rest = longest_first[count:]
        others = is_slow[rest] if len(rest) >= 10 else is_slow[~is_cold & ~is_chosen]
        by_chance = min(4 * (others.sum() + 0.5) / (len(others) + 1), 1.0) ** len(cold)
        if len(cold) < 0.7 * count or by_chance > (0.05 if cold.tolist() == [0] else 0.001):
            return np.zeros(len(self), np.bool_), np.inf
        # A backlog that never clears is owed to too little capacity.
        load_ms = (self.first_ms - self.arrival_ms)[leaders]
        is_cold &= self.arrival_ms < self.first_ms[leaders] + load_ms
        return is_cold, float(self.idle_ms[cold].min())


def _latest_before(times_ms: Floats) -> Floats:
    return np.concatenate([[-np.inf], np.maximum.accumulate(times_ms)[:-1]])


def _ranks(values: Floats) -> Floats:
    """Centred and scaled, so that a dot product is Spearman's correlation. Ties share a rank."""
    ordered = np.sort(values)
    ranks = (
        np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right") - len(values)
    )
    return np.asarray(ranks / max(float(np.linalg.norm(ranks)), 1.0))
