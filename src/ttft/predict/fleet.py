"""Simulated workers behind the proxy's own router."""

from functools import partial

from ttft.errors import InputError
from ttft.predict.black_box import BlackBox
from ttft.predict.clock import Clock
from ttft.predict.machine import Machine
from ttft.predict.profiled import Profiled
from ttft.predict.visit import Visit
from ttft.predict.worker import SimulatedWorker
from ttft.schedule.pools import Pools, worker_names
from ttft.schedule.replica import Replica, Ticket
from ttft.servers.runtime import Setup


class SimulatedFleet:
    def __init__(self, clock: Clock, machine: Machine, setup: Setup) -> None:
        self._clock, self._setup = clock, setup
        prefillers = [Replica() for _ in range(setup.prefill_workers)]
        decoders = [Replica() for _ in range(setup.replicas)]
        self._pools = Pools(prefillers, decoders, setup.routing)
        self._names = dict(
            zip(prefillers + decoders, worker_names(len(prefillers), len(decoders)), strict=True)
        )
        self._workers: dict[Replica, SimulatedWorker | BlackBox]
        if machine.is_black_box and isinstance(machine.pace, Profiled):
            if prefillers:
                raise InputError("For separate pools, name the server's --engine.")
            self._workers = {
                each: BlackBox(clock, machine.pace, setup, machine.slowness) for each in decoders
            }
        else:
            self._workers = {each: SimulatedWorker(clock, machine, setup) for each in decoders}
            for each in prefillers:
                self._workers[each] = SimulatedWorker(clock, machine, setup, self._hand_over)
        self._tickets: dict[Visit, Ticket] = {}

    def send(self, visit: Visit) -> None:
        replica = next(iter(self._workers))
        if len(self._workers) > 1:
            self._tickets[visit] = ticket = Ticket(visit.outline(), self._clock.now_s)
            replica = self._pools.begin(ticket, self._clock.now_s)
            visit.on_first_token = lambda: self._pools.on_first_token(ticket, self._clock.now_s)
        visit.host = self._names[replica]
        self._workers[replica].add(visit)

    def on_leaving(self, visit: Visit) -> None:
        """It is done with the worker that it was on."""
        if ticket := self._tickets.pop(visit, None):
            is_own = visit.transfer_ms is None
            cached_share = visit.cached_tokens / visit.input_tokens if is_own else None
            self._pools.end(ticket, self._clock.now_s, visit.failure is None, cached_share)

    def _hand_over(self, visit: Visit) -> None:
        self.on_leaving(visit)
        self._tickets[visit] = ticket = Ticket(visit.outline(), self._clock.now_s)
        decoder = self._workers[self._pools.take_over(ticket, self._clock.now_s)]
        visit.transfer_ms = visit.input_tokens * self._setup.transfer_token_ms
        at_s = self._clock.now_s + visit.transfer_ms / 1000
        self._clock.call_at(at_s, partial(decoder.add, visit))
