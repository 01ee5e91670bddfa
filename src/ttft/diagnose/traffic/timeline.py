"""What else of ours was on a server while each request waited there."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ttft.record.stats import Floats, centred_ranks, evenly
from ttft.record.table import Mask

# Two instants this close may have been logged in either order.
_TIE_MS = 1.0
# A request's own work is known only this well, and so is the moment at which it began.
_WORK_ERROR_SHARE, _WORK_ERROR_MS = 0.4, 10
_SAMPLE = 20_000
_LOAD_WINDOWS = (1, 4, 16, 64, 256)  # In typical pieces of work.
_LEAST_WINDOWS = 20  # With fewer in the records, any slow drift would correlate.
_LOAD_CORRELATION = 0.25
_CORRELATION_ERRORS = 3
# A pause explains slowness if this share of the requests after one are slow...
_SLOW_AFTER_PAUSE_SHARE = 0.7
# ...and chance would do that this seldom. The first request of all is the expected place.
_BY_CHANCE, _FIRST_BY_CHANCE = 0.001, 0.05
_CHANCE_MARGIN = 4  # For having picked the length of pause that fits best.
_ENOUGH_SHORT_PAUSES = 10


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
    def by_first(self) -> NDArray[np.intp]:
        return np.argsort(self.first_ms, kind="stable")

    def in_flight(self) -> Floats:
        ended = np.searchsorted(np.sort(self.end_ms), self.arrival_ms)
        return np.arange(1.0, len(self) + 1) - ended

    def is_behind(self, others: Mask) -> Mask:
        """Whether one of these was still waiting for its first token when each arrived."""
        return self.arrival_ms < _latest_before(np.where(others, self.first_ms, -np.inf))

    def waits_beside(self, others: Mask) -> Mask:
        """Whether another of these was in flight while each waited for its first token."""
        begun = np.searchsorted(self.arrival_ms[others], self.first_ms)
        ended = np.searchsorted(np.sort(self.end_ms[others]), self.arrival_ms)
        return np.asarray(begun - ended - others > 0)

    def answering_at(self, at_ms: Floats) -> NDArray[np.intp]:
        """How many were past their first token, and had not ended."""
        begun = np.searchsorted(self.first_ms[self.by_first], at_ms)
        return begun - np.searchsorted(np.sort(self.end_ms), at_ms)

    def work_passed_ms(self, work_ms: Floats) -> Floats:
        """The work of the others whose first token came while each request waited for its own."""
        firsts_ms = self.first_ms[self.by_first]
        done_ms = np.concatenate([[0.0], np.cumsum(work_ms[self.by_first])])
        until = np.searchsorted(firsts_ms, self.first_ms + _TIE_MS, "right")
        since = np.searchsorted(firsts_ms, self.arrival_ms)
        return np.asarray(np.maximum(done_ms[until] - done_ms[since] - work_ms, 0))

    def starts_at_a_handover(self, work_ms: Floats, slack_ms: Floats | None = None) -> Mask:
        """Whether each began just as another answer ended, as when it had waited for a slot."""
        start_ms = self.first_ms - work_ms
        if slack_ms is None:
            slack_ms = _WORK_ERROR_SHARE * work_ms + _WORK_ERROR_MS
        ends_ms = np.sort(self.end_ms)
        low_ms = np.maximum(start_ms - slack_ms, self.arrival_ms)
        high_ms = np.minimum(start_ms + slack_ms, self.first_ms - _TIE_MS)
        return np.searchsorted(ends_ms, high_ms) > np.searchsorted(ends_ms, low_ms)

    def load_explains(self, excess_ms: Floats, work_ms: Floats) -> bool:
        """Whether requests are slower when more work arrived just before them.

        Requests in flight would not tell: any slowdown, whoever causes it, raises their number.
        """
        sample = evenly(len(self), _SAMPLE)
        slowness = centred_ranks(np.maximum(excess_ms[sample], 0))
        least = max(_LOAD_CORRELATION, _CORRELATION_ERRORS / len(sample) ** 0.5)
        arrived_ms = np.concatenate([[0.0], np.cumsum(work_ms)])
        backlog_ms = arrived_ms[:-1] - self.arrival_ms
        loads = [(backlog_ms - np.minimum.accumulate(backlog_ms))[sample]]
        stay_ms = float(np.median((work_ms + self.end_ms - self.first_ms)[sample]))
        longest_window_ms = (self.arrival_ms[-1] - self.arrival_ms[0]) / _LEAST_WINDOWS
        for unit_ms in {float(np.mean(work_ms)), stay_ms}:
            for window_ms in (unit_ms * window for window in _LOAD_WINDOWS):
                if window_ms < longest_window_ms:
                    since = np.searchsorted(self.arrival_ms, self.arrival_ms[sample] - window_ms)
                    loads.append(arrived_ms[sample] - arrived_ms[since])
        return any(float(centred_ranks(load) @ slowness) > least for load in loads)

    def after_idle(self, is_slow: Mask) -> tuple[Mask, float]:
        """The slow requests that follow a pause, if pauses explain them; and the shortest such."""
        after_pause = np.flatnonzero(self.idle_ms > 0)
        longest_first = after_pause[np.argsort(-self.idle_ms[after_pause], kind="stable")]
        count = int(np.argmax(np.cumsum(np.where(is_slow[longest_first], 1, -1)))) + 1
        is_chosen = np.zeros(len(self), np.bool_)
        is_chosen[longest_first[:count]] = True
        cold = np.flatnonzero(is_chosen & is_slow)
        # Those that arrive while the model loads wait for it too, and so does their backlog.
        leaders = np.maximum.accumulate(np.where(self.has_none_ahead, np.arange(len(self)), 0))
        is_cold = is_slow & is_chosen[leaders] & is_slow[leaders]
        others = is_slow[longest_first[count:]]
        if len(others) < _ENOUGH_SHORT_PAUSES:
            others = is_slow[~is_cold & ~is_chosen]
        slow_share = (others.sum() + 0.5) / (len(others) + 1)  # Jeffreys's estimate.
        by_chance = min(_CHANCE_MARGIN * slow_share, 1.0) ** len(cold)
        allowed = _FIRST_BY_CHANCE if cold.tolist() == [0] else _BY_CHANCE
        if len(cold) < _SLOW_AFTER_PAUSE_SHARE * count or by_chance > allowed:
            return np.zeros(len(self), np.bool_), np.inf
        # A backlog that never clears is owed to too little capacity.
        load_ms = (self.first_ms - self.arrival_ms)[leaders]
        is_cold &= self.arrival_ms < self.first_ms[leaders] + load_ms
        return is_cold, float(self.idle_ms[cold].min())


def _latest_before(times_ms: Floats) -> Floats:
    return np.concatenate([[-np.inf], np.maximum.accumulate(times_ms)[:-1]])
