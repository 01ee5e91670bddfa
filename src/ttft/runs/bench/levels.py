"""Loading one endpoint: at one level, at each of a sweep, or in search of the highest rate."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ttft.diagnose.doubts import client_limit
from ttft.diagnose.gate import judge
from ttft.diagnose.summary import Summary, summarise
from ttft.errors import EndpointError
from ttft.inputs import sources
from ttft.net import loop
from ttft.net.endpoint import Endpoint
from ttft.record.run import SEARCHED
from ttft.record.slo import Slo
from ttft.record.table import Table
from ttft.runs.bench.sending import LoadPlan, clear_to_send
from ttft.runs.bench.session import RunStoppedError, Session
from ttft.runs.files import open_records
from ttft.runs.observer import UNOBSERVED, Observer
from ttft.workload.lengths import Length
from ttft.workload.load import Load

_MAX_TRIALS = 14
_SEARCH_PRECISION = 1.05
_BUSY_CLIENT_SHARE = 0.5  # Of a core. An idler client that ran late was held up by its host.
_CHANCE_OVERLAP_SHARE = 0.1  # Random arrivals sometimes overlap at any rate.
# The file tells of each of these, and so will its summary.
_EARLY_ENDS = (KeyboardInterrupt, RunStoppedError, EndpointError)


class Level(NamedTuple):
    load: Load
    label: str
    value: float | None = None


@dataclass(frozen=True, slots=True)
class Sweep:
    name: str  # "rate", "concurrency" or "input-tokens"
    values: Sequence[float]

    def levels(self, load: Load) -> list[Level]:
        return [Level(self._at(load, each), f"{self.name}={each:g}", each) for each in self.values]

    def _at(self, load: Load, value: float) -> Load:
        if self.name == "rate":
            return replace(load, rate_per_s=value, concurrency=None)
        if self.name == "concurrency":
            return replace(load, concurrency=int(value), rate_per_s=None)
        return replace(load, input_tokens=Length.parse(str(int(value)), "--sweep"))


def bench(
    endpoint: Endpoint,
    plan: LoadPlan,
    out: Path,
    observer: Observer = UNOBSERVED,
    *,
    sweep: Sweep | None = None,
    slo: Slo | None = None,
) -> Summary:
    """Send the load, or each level of a sweep over it, and write the records to `out`."""
    levels = sweep.levels(plan.load) if sweep else [Level(plan.load, "load")]
    plan = clear_to_send(plan, [endpoint], [level.load for level in levels], observer)
    with open_records(out, observer.on_notice) as writer, contextlib.suppress(*_EARLY_ENDS):
        session = Session(endpoint, plan, writer, observer)
        session.info.swept = sweep.name if sweep else None
        session.info.slo = slo.text if slo else None
        loop.run(_run_levels(session, levels))
    return summarise(sources.load([out]))


def search_rate(
    endpoint: Endpoint, plan: LoadPlan, out: Path, observer: Observer = UNOBSERVED, *, slo: Slo
) -> Summary:
    """Find the highest rate that meets `slo`, starting from the load's own."""
    plan = clear_to_send(plan, [endpoint], [plan.load], observer, is_open_ended=True)
    with open_records(out, observer.on_notice) as writer, contextlib.suppress(*_EARLY_ENDS):
        session = Session(endpoint, plan, writer, observer)
        session.info.swept, session.info.slo = SEARCHED, slo.text
        loop.run(_search(session, plan.load, slo, out))
    return summarise(sources.load([out]))


async def _run_levels(session: Session, levels: Sequence[Level]) -> None:
    async with session:
        await session.begin(levels[0].load)
        for level in levels:
            await session.step(level.load, level.label, level.value)


async def _search(session: Session, load: Load, slo: Slo, path: Path) -> None:
    """Double or halve the rate until one passes and one fails, then close in to within 5%."""
    async with session:
        await session.begin(load)
        rate, passed, failed = load.rate_per_s or 1.0, 0.0, math.inf
        for _ in range(_MAX_TRIALS):
            step = await session.step(replace(load, rate_per_s=rate), f"rate={rate:g}", rate)
            table = sources.load([path]).table.in_step(step.label)
            if judge(table, slo).met:
                passed = rate
            else:
                failed = rate
            health = step.client
            if health and health.cpu_share > _BUSY_CLIENT_SHARE and client_limit(table, [health]):
                session.info.warnings.append(
                    "The search stopped at the client's limit; the server's may be higher."
                )
                return
            if failed <= passed * _SEARCH_PRECISION or not table.ok.any():
                return
            if not passed and _hardly_overlapped(table):
                return  # A lower rate would change nothing.
            rate = float(f"{_next_rate(passed, failed):.3g}")
        session.info.warnings.append(f"The search stopped after {_MAX_TRIALS} trials.")


def _next_rate(passed: float, failed: float) -> float:
    if math.isinf(failed):
        return 2 * passed
    return math.sqrt(passed * failed) if passed else failed / 2


def _hardly_overlapped(table: Table) -> bool:
    ended_at = table.due_at + table["e2e_ms"] / 1000
    overlaps = int((ended_at[:-1] > table.due_at[1:]).sum())
    return overlaps <= _CHANCE_OVERLAP_SHARE * len(ended_at)
