"""One level of load: its prompts, its pace and its length, as a repeatable sequence of jobs."""

import itertools
import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ttft.workload.arrivals import Arrivals, due_times_s
from ttft.workload.lengths import Length
from ttft.workload.turns import Job, Turn

_FOLLOW_UP_TOKENS = 50
_ESTIMATE_FROM_JOBS = 2000


@dataclass(frozen=True, slots=True)
class Load:
    input_tokens: Length
    output_tokens: Length
    requests: int | None = None
    duration_s: float | None = None
    concurrency: int | None = None
    rate_per_s: float | None = None
    ramp_to: float | None = None
    arrivals: Arrivals = Arrivals.POISSON
    burstiness: float = 2.0
    shared_tokens: int = 0
    prefix_groups: int = 1
    turns: int = 1
    think_time_s: float = 0.0
    given: tuple[Job, ...] = ()  # From a file of prompts, or a trace.
    seed: int = 0

    @property
    def is_trace(self) -> bool:
        return bool(self.given) and self.given[0].due_s is not None

    @property
    def most_users(self) -> int:
        return max(self.concurrency, round(self.ramp_to or 0)) if self.concurrency else 0

    def progress(self, elapsed_s: float, started_jobs: int) -> float:
        """Of a closed loop. It reaches 1 only when its time is up."""
        if self.duration_s:
            return elapsed_s / self.duration_s
        return min(started_jobs * self.turns / (self.requests or 1), 0.999)

    def users_at(self, progress: float) -> int:
        first = self.concurrency or 0
        if self.ramp_to is None:
            return first
        # Each level, the last included, gets an equal share of the run.
        levels = abs(round(self.ramp_to) - first) + 1
        change = min(int(levels * progress), levels - 1)
        return first + change if self.ramp_to > first else first - change

    def jobs(self) -> Iterator[Job]:
        """Endless for a closed loop that runs for a time."""
        left = self.requests
        for job in self._scheduled():
            is_late = self.duration_s and (job.due_s or 0) >= self.duration_s
            if left == 0 or is_late:
                return
            if left is not None:
                job = job if len(job.turns) <= left else replace(job, turns=job.turns[:left])
                left -= len(job.turns)
            yield job

    def estimate(self) -> tuple[int | None, float]:
        """Requests in all, if that can be known, and the mean tokens of one, in and out."""
        sample = list(
            self.jobs() if self.is_trace else itertools.islice(self.jobs(), _ESTIMATE_FROM_JOBS)
        )
        requests = sum(len(job.turns) for job in sample)
        tokens_each = sum(job.tokens for job in sample) / max(requests, 1)
        if self.is_trace or len(sample) < _ESTIMATE_FROM_JOBS:
            return requests, tokens_each
        if self.rate_per_s and self.duration_s:
            return round(sum(self._rates_per_s) / 2 * self.duration_s), tokens_each
        return self.requests, tokens_each

    @property
    def _rates_per_s(self) -> tuple[float, float]:
        return self.rate_per_s or 0.0, self.ramp_to or self.rate_per_s or 0.0

    def _scheduled(self) -> Iterator[Job]:
        if self.is_trace:
            return iter(self.given)
        jobs = self._from_file() if self.given else self._synthetic()
        if self.rate_per_s is None:
            return jobs
        # The rate is of requests, so conversations start that much more rarely.
        turns = statistics.fmean(len(job.turns) for job in self.given) if self.given else self.turns
        first, last = self._rates_per_s
        ramp_s = self.duration_s or 2 * (self.requests or 1) / (first + last)
        source = random.Random(f"{self.seed}/arrivals")
        times_s = due_times_s(
            self.arrivals, self.burstiness, (first / turns, last / turns), ramp_s, source
        )
        return (Job(job.turns, due_s, job.lap) for job, due_s in zip(jobs, times_s, strict=False))

    def _from_file(self) -> Iterator[Job]:
        return (Job(job.turns, None, lap) for lap in itertools.count() for job in self.given)

    def _synthetic(self) -> Iterator[Job]:
        source = random.Random(f"{self.seed}/lengths")
        while True:
            input_tokens = self.input_tokens.draw(source)
            shared_tokens = min(self.shared_tokens, input_tokens)
            blocks = (
                [(source.randrange(self.prefix_groups), shared_tokens)] if shared_tokens else []
            )
            turns = [Turn(input_tokens, self.output_tokens.draw(source), tuple(blocks))]
            turns += (
                Turn(_FOLLOW_UP_TOKENS, self.output_tokens.draw(source))
                for _ in range(self.turns - 1)
            )
            yield Job(tuple(turns))
