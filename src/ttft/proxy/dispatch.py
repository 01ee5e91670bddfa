"""Driving the router and the admission queue by the clock, for all requests."""

import asyncio
import math
import time
from typing import Protocol

from ttft.proxy.settings import ProxySettings
from ttft.proxy.upstream import Upstream
from ttft.schedule.admission import Admission
from ttft.schedule.replica import Ticket
from ttft.schedule.router import Router

_MAX_SAVED_HEDGES = 10.0
# A wait counts against a replica if it is this long, and this many times another's latest.
_LEAST_SILENCE_S = 0.2
_SILENCE_RATIO = 2
_TIMER_SLACK_S = 0.001  # The loop's timers are whole milliseconds, and may fire that early.


class Applicant(Protocol):
    def on_admitted(self, ticket: Ticket, upstream: Upstream) -> None: ...
    def on_turned_away(self) -> None: ...


class Dispatch:
    def __init__(
        self, replicas: list[Upstream], fallback: Upstream | None, settings: ProxySettings
    ) -> None:
        self.replicas, self.fallback, self.settings = replicas, fallback, settings
        self.upstreams = [*replicas, *filter(None, [fallback])]
        self.is_alone = len(self.upstreams) == 1
        # Without any, a request needs no ticket, and its prompt need not be read before it goes.
        self.has_choices = bool(len(replicas) > 1 or settings.max_in_flight or settings.hedge_share)
        self.router = Router([each.replica for each in replicas], settings.routing)
        self._admission = Admission(self.router, settings.max_in_flight, settings.max_queue)
        self._by_replica = {each.replica: each for each in replicas}
        self._applicants: dict[Ticket, Applicant] = {}
        self._timer: asyncio.Handle | None = None
        self._saved_hedges = 1.0
        for upstream in replicas:
            upstream.on_health = self._on_health

    @property
    def waiting(self) -> int:
        return len(self._admission.waiting)

    def submit(self, ticket: Ticket, applicant: Applicant) -> None:
        self._applicants[ticket] = applicant
        self._admission.add(ticket)
        self._release()
        # One that is failing over has had its turn in the queue, and can't be turned away now.
        if not ticket.avoids and (refused := self._admission.overflow()):
            self._applicants.pop(refused).on_turned_away()

    def place_at_once(self, ticket: Ticket) -> Upstream | None:
        """For a second try, which is worth making only at a replica that is up and has room."""
        usable, now_s = self.router.usable(ticket), time.monotonic()
        if not (free := [r for r in usable if r.is_up and self._admission.has_room(r)]):
            return None
        replica = self.router.choose(ticket, free, now_s)
        self._admission.begin(ticket, replica, now_s)
        return self._by_replica[replica]

    def on_first_token(self, ticket: Ticket, at_s: float) -> None:
        self.router.on_first_token(ticket, at_s)
        self._release_soon()

    def end(self, ticket: Ticket, was_answered: bool, cached_share: float | None) -> None:
        self._applicants.pop(ticket, None)
        self._admission.end(ticket, time.monotonic(), was_answered, cached_share)
        self._release_soon()

    def on_silence(self, upstream: Upstream, since_s: float) -> None:
        """A request has had no token. That may be the replica's fault, or the client's haste."""
        waited_s = time.monotonic() - since_s
        others_s = [each.latest_wait_s for each in self.upstreams if each is not upstream]
        is_long = waited_s > max(_LEAST_SILENCE_S, _SILENCE_RATIO * min(others_s, default=math.inf))
        if is_long and upstream.answered_s < since_s:
            upstream.on_strike()

    def save_for_hedges(self) -> None:
        self._saved_hedges = min(self._saved_hedges + self.settings.hedge_share, _MAX_SAVED_HEDGES)

    @property
    def can_hedge(self) -> bool:
        return self._saved_hedges >= 1

    def spend_hedge(self) -> None:
        self._saved_hedges -= 1

    def _on_health(self, upstream: Upstream) -> None:
        if not upstream.replica.is_up:
            self._admission.forget(upstream.replica)
        self._release_soon()

    def _release_soon(self) -> None:
        if self._admission.waiting:
            self._release_in(0)

    def _release_in(self, delay_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._release)

    def _release(self) -> None:
        now_s = time.monotonic()
        released = self._admission.release(now_s)
        if self._admission.recheck_s < math.inf:
            self._release_in(self._admission.recheck_s - now_s + _TIMER_SLACK_S)
        for ticket in released:
            assert ticket.replica
            self._applicants.pop(ticket).on_admitted(ticket, self._by_replica[ticket.replica])
