"""Sending a load to a simulated fleet, as `bench` would send it to a real one."""

import itertools
from collections.abc import Callable
from functools import partial

from ttft.errors import InputError
from ttft.predict.clock import Clock
from ttft.predict.fleet import SimulatedFleet
from ttft.predict.machine import Machine
from ttft.predict.visit import Runs, Visit, runs_of
from ttft.record.record import Failure, FailureKind, Record, ServerTimings
from ttft.record.run import UNRECOGNISED
from ttft.servers.runtime import Setup
from ttft.workload.load import Load
from ttft.workload.turns import Job

MAX_REQUESTS = 1_000_000
_AFTER_FAILURE_S = 0.05
_RAMP_PULSE_S = 0.25
_MESSAGES = {
    FailureKind.TOO_LONG: "The request is longer than the KV cache.",
    FailureKind.RATE_LIMIT: "The server's queue is full.",
}


def check_size(load: Load) -> None:
    if (load.estimate()[0] or 0) > MAX_REQUESTS:
        raise InputError(f"That is more than the limit of {MAX_REQUESTS:,} requests.")


def simulate(
    load: Load,
    machine: Machine,
    setup: Setup,
    on_record: Callable[[Record], None],
    started_at: float = 0.0,
) -> None:
    """Records come as their requests end. `started_at` is Unix seconds."""
    _Simulation(load, machine, setup, on_record, started_at).run()


class _Simulation:
    def __init__(
        self,
        load: Load,
        machine: Machine,
        setup: Setup,
        on_record: Callable[[Record], None],
        started_at: float,
    ) -> None:
        self._load = load
        self._machine = machine
        self._on_record = on_record
        self._started_at = started_at
        self._clock = Clock()
        self._fleet = SimulatedFleet(self._clock, machine, setup)
        self._kind = None if machine.server_name == UNRECOGNISED else machine.server_name
        self._jobs = load.jobs()
        self._fresh_tokens = itertools.count(-1, -1)  # A workload's own keys are not negative.
        self._started_jobs = self._ended = 0
        self._has_jobs = True

    def run(self) -> None:
        for number in range(self._load.most_users):
            self._clock.call_at(0.0, partial(self._be_a_user, number))
        if not self._load.most_users:
            self._await_arrival()
        self._clock.run()

    def _await_arrival(self) -> None:
        def arrive(job: Job) -> None:
            self._ask(job, 0, [], lambda: None)
            self._await_arrival()

        if job := next(self._jobs, None):
            self._clock.call_at(job.due_s or 0.0, partial(arrive, job))

    def _be_a_user(self, number: int) -> None:
        load, now_s = self._load, self._clock.now_s
        again = partial(self._be_a_user, number)
        progress = load.progress(now_s, self._started_jobs)
        if progress >= 1 or not self._has_jobs or self._ended >= MAX_REQUESTS:
            return
        if number >= load.users_at(progress):
            self._clock.call_at(now_s + _RAMP_PULSE_S, again)
        elif job := next(self._jobs, None):
            self._started_jobs += 1
            self._ask(job, 0, [], again)
        else:
            self._has_jobs = False

    def _ask(self, job: Job, number: int, history: Runs, then: Callable[[], None]) -> None:
        turn, load = job.turns[number], self._load

        def on_end(visit: Visit) -> None:
            self._fleet.on_leaving(visit)
            outside_ms = self._machine.outside_ms(visit.input_tokens - visit.cached_tokens)
            record = self._record_of(visit, outside_ms)
            record.group = turn.blocks[0][0] if len(turn.blocks) == 1 else None
            if not (history or turn.text or turn.body):
                record.planned_cached_tokens = sum(tokens for _, tokens in turn.blocks)
            self._on_record(record)
            at_s = self._clock.now_s + outside_ms / 1000
            is_over = load.duration_s and at_s + load.think_time_s > load.duration_s
            if number + 1 == len(job.turns) or is_over:
                self._clock.call_at(at_s if record.ok else at_s + _AFTER_FAILURE_S, then)
            else:
                said = [*visit.runs, (visit.own_token, visit.output_tokens)]
                self._clock.call_at(
                    at_s + load.think_time_s, partial(self._ask, job, number + 1, said, then)
                )

        profile = None if history else self._machine.profile
        template_tokens = (profile.template_tokens if profile else None) or 0
        runs = history + runs_of(turn, job.lap, next(self._fresh_tokens), template_tokens)
        own_token = next(self._fresh_tokens)
        self._fleet.send(
            Visit(runs, max(turn.output_tokens, 1), own_token, self._clock.now_s, on_end)
        )

    def _record_of(self, visit: Visit, outside_ms: float) -> Record:
        def since_due_ms(at_s: float) -> float:
            return round((at_s - visit.due_s) * 1000 + outside_ms, 3)

        self._ended += 1
        record = Record(
            id=f"simulated-{self._ended}",
            due_at=round(self._started_at + visit.due_s, 6),
            model=self._machine.model,
            input_tokens=visit.input_tokens,
            queue_depth=visit.queue_depth,
            host=visit.host,
            server_kind=self._kind,
            step="load",
            simulated=True,
        )
        if visit.failure:
            record.failure = Failure(visit.failure, _MESSAGES[visit.failure])
        elif visit.first_s is not None and visit.started_s is not None:
            record.ttft_ms = record.ttfv_ms = since_due_ms(visit.first_s)
            record.e2e_ms = since_due_ms(visit.last_s)
            record.token_gaps_ms = visit.gaps_ms
            record.output_tokens, record.cached_tokens = visit.output_tokens, visit.cached_tokens
            record.server = ServerTimings(
                queue_ms=round((visit.started_s - visit.due_s) * 1000, 3),
                prefill_ms=round((visit.first_s - visit.started_s) * 1000, 3),
                transfer_ms=visit.transfer_ms and round(visit.transfer_ms, 3),
            )
        return record
