"""Searching simulated set-ups for the cheapest that meets targets on TTFT and on gaps."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from ttft.errors import InputError
from ttft.predict.machine import Machine
from ttft.predict.simulation import simulate
from ttft.predict.uncertainty import fast_and_slow, is_saturated, range_of
from ttft.record.percentiles import Series
from ttft.record.record import Record
from ttft.record.slo import Objective, Slo
from ttft.record.stats import Interval
from ttft.servers.runtime import Setup
from ttft.workload.load import Load

_LEAST_DEFAULT_REQUESTS = 400
_DEFAULT_DURATION_S = 60  # A shorter run would hide a queue that keeps growing.
_REQUESTS_A_USER = 4
_MAX_REQUESTS = 20_000
_FINALISTS = 3  # Settings that are tried at each size of fleet, once all have been at one.
_CLEARLY_LESS = 0.98
_PREFILL_SHARES = (0.25, 0.5, 0.75)
_VALUES_MS: dict[str, Callable[[Record], Iterable[float | None]]] = {
    "ttft": lambda record: [record.ttft_ms],
    "ttfv": lambda record: [record.ttft_ms],
    "itl": lambda record: record.token_gaps_ms,
    "tpot": lambda record: [record.itl_ms] if record.token_gaps_ms else [],
}


@dataclass(frozen=True, slots=True)
class Trial:
    setup: Setup
    ttft_ms: float  # Infinite if too many requests failed.
    itl_ms: float
    strain: float  # The worse of the two, over its target.
    is_saturated: bool
    in_flight: float  # The mean number of requests in the fleet.

    @property
    def meets(self) -> bool:
        return self.strain <= 1


@dataclass(frozen=True, slots=True)
class TrialRange:
    """One set-up on the fastest and the slowest machine that the prediction allows."""

    fast: Trial
    predicted: Trial
    slow: Trial

    @property
    def ttft_ms(self) -> Interval:
        trials = (self.fast, self.predicted, self.slow)
        return range_of((t.ttft_ms for t in trials), any(t.is_saturated for t in trials))

    @property
    def itl_ms(self) -> Interval:
        return range_of(trial.itl_ms for trial in (self.fast, self.predicted, self.slow))

    @property
    def met_at(self) -> list[str]:
        """An end at which the queue keeps growing would miss in a longer run."""
        met = {
            "fast": self.fast.meets and (self.predicted.meets or not self.fast.is_saturated),
            "predicted": self.predicted.meets,
            "slow": self.slow.meets and not self.slow.is_saturated,
        }
        return [name for name, is_met in met.items() if is_met]


@dataclass(slots=True)
class Tuning:
    machine: Machine
    ttft: Objective
    itl: Objective
    trials: dict[Setup, Trial] = field(default_factory=dict)  # The starting one first.
    ranges: dict[Setup, TrialRange] = field(default_factory=dict)  # Of those that are reported.
    safe: Trial | None = None  # If the best misses at the slow end: one that does not.

    @property
    def start(self) -> Trial:
        return next(iter(self.trials.values()))

    def best(self, has_pools: bool | None = None) -> Trial | None:
        """The cheapest that meets both, or else the nearest miss. Of equals, the simplest."""
        trials = self.trials.values()
        kind = [t for t in trials if has_pools in (None, t.setup.prefill_workers > 0)]

        def rank(trial: Trial) -> tuple[float, ...]:
            if not trial.meets:
                return math.inf, round(trial.strain, 2), trial.setup.workers
            is_changed = trial is not self.start
            return trial.setup.workers, trial.setup.prefill_workers > 0, is_changed, trial.strain

        return min(kind, key=rank, default=None)

    def frontier(self, workers: int) -> list[Trial]:
        """Those of one size that no other beats on both figures."""
        own = (
            t for t in self.trials.values() if t.setup.workers == workers and t.strain < math.inf
        )
        found: list[Trial] = []
        for trial in sorted(own, key=lambda trial: (trial.ttft_ms, trial.itl_ms)):
            if not found or trial.itl_ms < _CLEARLY_LESS * found[-1].itl_ms:
                found.append(trial)
        return found


def targets_of(slo: Slo) -> tuple[Objective, Objective]:
    first = [each for each in slo.objectives if each.metric in ("ttft", "ttfv")]
    gaps = [each for each in slo.objectives if each.metric in ("itl", "tpot")]
    if (len(first), len(gaps), len(slo.objectives)) != (1, 1, 2):
        raise InputError("--slo needs one limit of each kind, like 'ttft.p95<500ms,itl.p95<50ms'.")
    return first[0], gaps[0]


def enough_requests(rate_per_s: float | None, users: int | None) -> int:
    by_rate = round((rate_per_s or 0) * _DEFAULT_DURATION_S)
    by_users = _REQUESTS_A_USER * (users or 0)
    return min(max(by_rate, by_users, _LEAST_DEFAULT_REQUESTS), _MAX_REQUESTS)


def check_size(load: Load) -> None:
    if (load.estimate()[0] or 0) > _MAX_REQUESTS:
        raise InputError(
            f"A search runs the load many times, so keep --requests to {_MAX_REQUESTS:,}."
        )


def tune(
    load: Load,
    machine: Machine,
    start: Setup,
    slo: Slo,
    most_workers: int,
    on_trial: Callable[[int], None],
) -> Tuning:
    tuning = Tuning(machine, *targets_of(slo))

    def attempt(setup: Setup, replicas: int, prefill_workers: int = 0) -> Trial:
        setup = replace(setup, replicas=replicas, prefill_workers=prefill_workers)
        if setup not in tuning.trials:
            tuning.trials[setup] = _trial(load, machine, tuning, setup, slo.failed_share)
            on_trial(len(tuning.trials))
        return tuning.trials[setup]

    def best_at(replicas: int, setups: list[Setup]) -> list[Setup]:
        return sorted(setups, key=lambda setup: attempt(setup, replicas).strain)

    def pools_meet(workers: int) -> bool:
        splits = {min(max(round(share * workers), 1), workers - 1) for share in _PREFILL_SHARES}
        setups = dict.fromkeys([start, finalists[0]])
        tried = [attempt(setup, workers - n, n) for n in sorted(splits) for setup in setups]
        return any(trial.meets for trial in tried)

    attempt(start, start.replicas, start.prefill_workers)
    variations = machine.engine.variations(start, tuning.itl.limit_ms) if machine.engine else ()
    settings = list(dict.fromkeys([start, *variations]))
    # Double the fleet until some setting meets the targets, and then bisect with the best few.
    failing, size = 0, 1
    ranked = best_at(size, settings)
    while not attempt(ranked[0], size).meets and size < most_workers:
        failing, size = size, min(2 * size, most_workers)
        ranked = best_at(size, settings)
    finalists = ranked[:_FINALISTS]
    if attempt(ranked[0], size).meets:
        while size - failing > 1:
            middle = (size + failing) // 2
            if attempt(best_at(middle, finalists)[0], middle).meets:
                size = middle
            else:
                failing = middle
        finalists = best_at(size, settings)
    if not machine.is_black_box:
        size = max(size, 2) if most_workers > 1 else 0
        while size > 1 and pools_meet(size):
            size -= 1
    _add_ranges(load, tuning, slo.failed_share, most_workers)
    return tuning


def _add_ranges(load: Load, tuning: Tuning, failed_share: float, most_workers: int) -> None:
    fast, slow = fast_and_slow(tuning.machine)

    def run(machine: Machine, setup: Setup) -> Trial:
        return _trial(load, machine, tuning, setup, failed_share)

    best = tuning.best() or tuning.start
    frontier = tuning.frontier(best.setup.workers)
    reported = [best, tuning.start, tuning.best(has_pools=True), tuning.best(has_pools=False)]
    for trial in dict.fromkeys([*filter(None, reported), *frontier]):
        setup = trial.setup
        tuning.ranges[setup] = TrialRange(run(fast, setup), trial, run(slow, setup))
    if not best.meets or "slow" in tuning.ranges[best.setup].met_at:
        return
    holding = (t for t in frontier if {"predicted", "slow"} <= {*tuning.ranges[t.setup].met_at})
    tuning.safe = min(holding, key=lambda t: tuning.ranges[t.setup].slow.strain, default=None)
    if tuning.safe:
        return
    # As many more as make up for the slowness, and then as many again.
    for factor in (slow.slowness, 2 * slow.slowness):
        setup = replace(
            best.setup,
            replicas=math.ceil(factor * best.setup.replicas),
            prefill_workers=math.ceil(factor * best.setup.prefill_workers),
        )
        if setup.workers > most_workers:
            return
        if (at_worst := run(slow, setup)).meets and not at_worst.is_saturated:
            tuning.safe = tuning.trials.get(setup) or run(tuning.machine, setup)
            tuning.ranges[setup] = TrialRange(run(fast, setup), tuning.safe, at_worst)
            return


def _trial(
    load: Load, machine: Machine, tuning: Tuning, setup: Setup, failed_share: float
) -> Trial:
    records: list[Record] = []
    simulate(load, machine, setup, records.append)
    done = [record for record in records if record.ok]
    failed = len(records) - len(done)
    ttft_ms = _percentile_ms(tuning.ttft, done, failed)
    itl_ms = _percentile_ms(tuning.itl, done, failed)
    if math.isinf(itl_ms) or failed > failed_share * len(records):
        ttft_ms = math.inf
    strain = max(ttft_ms / tuning.ttft.limit_ms, itl_ms / tuning.itl.limit_ms)
    due_s = np.array([record.due_at for record in done])
    waits_ms = np.array([record.ttft_ms for record in done], float)
    lasted_s = np.array([record.e2e_ms for record in done], float) / 1000
    in_flight = float(lasted_s.sum() / (due_s + lasted_s).max()) if done else 0.0
    return Trial(setup, ttft_ms, itl_ms, strain, is_saturated(load, due_s, waits_ms), in_flight)


def _percentile_ms(objective: Objective, done: list[Record], failed: int) -> float:
    """A failed request stands for as many endless waits as each of the others had."""
    if not done:
        return math.inf
    values = np.fromiter(chain.from_iterable(map(_VALUES_MS[objective.metric], done)), float)
    endless = np.full(round(len(values) * failed / len(done)), math.inf)
    return Series(np.append(values, endless)).quantile(objective.share) if len(values) else 0.0
