"""Simulated workers behind the proxy's own router."""

from functools import partial

from ttft.errors import InputError
from ttft.predict.black_box import BlackBox
from ttft.predict.clock import Clock
from ttft.predict.machine import Machine
from ttft.predict.profiled import Profiled
from ttft.predict.setup import Setup
from ttft.predict.visit import Visit
from ttft.predict.worker import Worker
from ttft.schedule.replica import Replica, Ticket
from ttft.schedule.router import Router


class Fleet:
    def __init__(self, clock: Clock, machine: Machine, setup: Setup) -> None:
        self._clock, self._setup = clock, setup
        self._entrances: list[Worker | BlackBox]
        if machine.is_black_box and isinstance(machine.pace, Profiled):
            if setup.prefill_workers:
                raise InputError("For separate pools, name the server's --engine.")
            self._entrances = [BlackBox(clock, machine.pace, setup) for _ in range(setup.replicas)]
        else:
            self._decoders = [Worker(clock, machine, setup) for _ in range(setup.replicas)]
            count = setup.prefill_workers
            prefillers = [Worker(clock, machine, setup, self._hand_over) for _ in range(count)]
            self._entrances = [*(prefillers or self._decoders)]
            self._arriving = dict.fromkeys(self._decoders, 0)
        self._router = Router([Replica() for _ in self._entrances], setup.routing)
        self._tickets: dict[Visit, Ticket] = {}

    def send(self, visit: Visit) -> None:
        number, router, now_s = 0, self._router, self._clock.now_s
        if len(self._entrances) > 1:
            self._tickets[visit] = ticket = Ticket(visit.outline(), now_s)
            replica = router.choose(ticket, router.replicas, now_s)
            router.begin(ticket, replica, now_s)
            visit.on_first_token = lambda: router.on_first_token(ticket, self._clock.now_s)
            number = router.replicas.index(replica)
        visit.host = f"{'prefill' if self._setup.prefill_workers else 'replica'}-{number + 1}"
        self._entrances[number].add(visit)

    def on_leaving(self, visit: Visit) -> None:
        """It is done with the worker that the router chose."""
        if ticket := self._tickets.pop(visit, None):
            cached_share = visit.cached_tokens / visit.input_tokens
            self._router.end(ticket, self._clock.now_s, visit.failure is None, cached_share)

    def _hand_over(self, visit: Visit) -> None:
        self.on_leaving(visit)
        decoder = min(self._decoders, key=lambda each: each.in_flight + self._arriving[each])
        self._arriving[decoder] += 1
        visit.transfer_ms = visit.input_tokens * self._setup.transfer_token_ms
        at_s = self._clock.now_s + visit.transfer_ms / 1000
        self._clock.call_at(at_s, partial(self._receive, decoder, visit))

    def _receive(self, decoder: Worker, visit: Visit) -> None:
        self._arriving[decoder] -= 1
        decoder.add(visit)
