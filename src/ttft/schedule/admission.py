"""Holding requests in front of replicas, and releasing them in the scheduler's order.

A request that could go at once may still wait for a cached prefix to come free. It waits no longer
than computing that prefix again would take, and so loses at worst as much as it might have won.
"""

import math
from dataclasses import dataclass

from ttft.schedule.policy import overdue_at_s
from ttft.schedule.replica import WORTH_SHARING_TOKENS, Outline, Replica, Sharing, Ticket
from ttft.schedule.router import Router

_STALLED_AFTER_S = 60.0  # A request with no first token by then holds up no others.
_RANKED_AFRESH = 64  # Ranking takes a search, so the rest of a long queue keeps its old rank.


@dataclass(slots=True)
class _Waiting:
    work_tokens: float
    overdue_s: float


class Admission:
    """`add`, then call `release` whenever anything has changed, and at `recheck_s`."""

    def __init__(self, router: Router, max_in_flight: int | None, max_waiting: int) -> None:
        self.router = router
        self.waiting: dict[Ticket, _Waiting] = {}
        self.recheck_s = math.inf
        self._max_in_flight = max_in_flight
        self._max_waiting = max_waiting
        # The prompts that each replica's idle slots should hold, least recently used first.
        self._idle_slots: dict[Replica, list[Outline]] = {each: [] for each in router.replicas}

    def has_room(self, replica: Replica) -> bool:
        return self._max_in_flight is None or len(replica.tickets) < self._max_in_flight

    def add(self, ticket: Ticket) -> None:
        work_tokens = self._work_tokens(ticket) if self._max_in_flight else 0.0
        work_ms = work_tokens * self.router.learner.token_ms
        self.waiting[ticket] = _Waiting(work_tokens, overdue_at_s(ticket.arrival_s, work_ms))

    def release(self, now_s: float) -> list[Ticket]:
        """The tickets that have now begun at a replica."""
        released = []
        self.recheck_s = math.inf
        for ticket in self._in_order(now_s) if self._is_open() else ():
            if replica := self._place(ticket, now_s):
                del self.waiting[ticket]
                self.begin(ticket, replica, now_s)
                released.append(ticket)
                if not self._is_open():
                    break
        return released

    def overflow(self) -> Ticket | None:
        """Takes out the ticket that the queue has no room for: the newest of the least urgent."""
        if len(self.waiting) <= self._max_waiting:
            return None
        del self.waiting[last := max(self.waiting, key=lambda t: (t.priority, t.arrival_s))]
        return last

    def begin(self, ticket: Ticket, replica: Replica, now_s: float) -> None:
        self.router.begin(ticket, replica, now_s)
        if self._max_in_flight and (slots := self._idle_slots[replica]):
            best = max(slots, key=ticket.outline.shared_with)
            if ticket.outline.shared_with(best) >= WORTH_SHARING_TOKENS:
                slots.remove(best)
            elif len(slots) + len(replica.tickets) > self._max_in_flight:
                del slots[0]

    def end(
        self, ticket: Ticket, now_s: float, was_answered: bool, cached_share: float | None
    ) -> None:
        if (replica := ticket.replica) is None:
            self.waiting.pop(ticket, None)
            return
        self.router.end(ticket, now_s, was_answered, cached_share)
        if self._max_in_flight and was_answered and replica.sharing is Sharing.AT_THE_END:
            self._idle_slots[replica].append(ticket.outline)

    def forget(self, replica: Replica) -> None:
        """It has restarted, and so lost its cache."""
        replica.forget_through()
        self._idle_slots[replica].clear()

    def _is_open(self) -> bool:
        return any(map(self.has_room, self.router.replicas))

    def _work_tokens(self, ticket: Ticket) -> float:
        cached = (r.trust * r.match(ticket.outline)[0] for r in self.router.usable(ticket))
        return ticket.outline.tokens - max(cached)

    def _in_order(self, now_s: float) -> list[Ticket]:
        if len(self.waiting) > 1:
            for ticket in list(self.waiting)[:_RANKED_AFRESH]:
                self.waiting[ticket].work_tokens = self._work_tokens(ticket)

        def rank(ticket: Ticket) -> tuple[float, ...]:
            own = self.waiting[ticket]
            if now_s >= own.overdue_s:
                return ticket.priority, 0, ticket.arrival_s
            return ticket.priority, 1, own.work_tokens

        return sorted(self.waiting, key=rank)

    def _place(self, ticket: Ticket, now_s: float) -> Replica | None:
        usable = self.router.usable(ticket)
        if not (free := list(filter(self.has_room, usable))):
            return None
        replica = self.router.choose(ticket, free, now_s)
        if self._max_in_flight is None:
            return replica
        until_s = max(
            [0.0, *(self._awaits_until_s(ticket, each, now_s) for each in replica.tickets)]
        )
        if self.router.minds_caches and len(free) < len(usable):
            here, there = (
                max(r.match(ticket.outline)[0] for r in rs) for rs in ([replica], usable)
            )
            worth_ms = self.router.prefill_ms(replica, replica.trust * (there - here), now_s)
            until_s = max(until_s, ticket.arrival_s + worth_ms / 1000)
        if now_s < until_s:
            self.recheck_s = min(self.recheck_s, until_s)
            return None
        return replica

    def _awaits_until_s(self, ticket: Ticket, leader: Ticket, now_s: float) -> float:
        """Until when to wait for a request in flight, whose work the engine would repeat."""
        replica = leader.replica
        outline = ticket.outline
        assert replica and self._max_in_flight
        if replica.sharing is Sharing.IN_FLIGHT or replica.trust < 0.5:
            return 0.0
        shared = outline.shared_with(leader.outline)
        prefilled_s = min(leader.prefilled_s, leader.started_s + _STALLED_AFTER_S)
        if replica.sharing is Sharing.AT_FIRST_TOKEN:
            return prefilled_s if shared - leader.matched_tokens >= WORTH_SHARING_TOKENS else 0.0
        shared -= max(map(outline.shared_with, self._idle_slots[replica]), default=0.0)
        if shared < WORTH_SHARING_TOKENS:
            return 0.0
        # The leader's own prefill shows what the prefix costs, before any rate has been learnt.
        own_share = min(shared / max(leader.situation.uncached_tokens, 1), 1.0)
        worth_s = max(
            self.router.prefill_ms(replica, shared, now_s) / 1000,
            own_share * (min(prefilled_s, now_s) - leader.started_s),
        )
        # A queue that one slot can't keep up with is worth filling the others for.
        overdue_s = overdue_at_s(ticket.arrival_s, 1000 * worth_s * (self._max_in_flight - 1))
        return min(prefilled_s + worth_s, overdue_s)
