"""Kinds of run: one level or a sweep, a search for the highest rate, two endpoints in turn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ttft.record.run import ClientHealth
from ttft.record.slo import Slo
from ttft.runs.bench.session import Session
from ttft.workload.load import Load

_MAX_TRIALS = 14
_SEARCH_PRECISION = 1.05
_MAX_ROUNDS = 16


@dataclass(frozen=True, slots=True)
class Level:
    load: Load
    label: str
    value: float | None = None


OnLevel = Callable[[Level], None]


async def run_levels(session: Session, levels: Sequence[Level], on_level: OnLevel) -> None:
    async with session:
        await session.begin(levels[0].load)
        for level in levels:
            on_level(level)
            await session.step(level.load, level.label, level.value)


async def search_rate(
    session: Session, load: Load, slo: Slo, path: Path, on_level: OnLevel
) -> None:
    """Double or halve the rate until one passes and one fails, then close in to within 5%."""
    from ttft.diagnose.doubts import client_limit
    from ttft.diagnose.gate import judge
    from ttft.inputs.sources import load as load_files

    async with session:
        await session.begin(load)
        rate, passed, failed = load.rate_per_s or 1.0, 0.0, math.inf
        for _ in range(_MAX_TRIALS):
            level = Level(replace(load, rate_per_s=rate), f"rate={rate:g}", rate)
            on_level(level)
            step = await session.step(level.load, level.label, rate)
            table = load_files([path]).table.in_step(level.label)
            if judge(table, slo).met:
                passed = rate
            else:
                failed = rate
            if (step.client or ClientHealth()).cpu_share > 0.5 and client_limit(
                table, [step.client or ClientHealth()]
            ):
                session.info.warnings.append(
                    "The search stopped at the client's limit; the server's may be higher."
                )
                return
            if failed <= passed * _SEARCH_PRECISION or not table.ok.any():
                return
            if not passed and _never_overlapped(table.due_at.tolist(), table["e2e_ms"].tolist()):
                return  # A lower rate would change nothing.
            rate = 2 * passed if math.isinf(failed) else math.sqrt(passed * failed) or failed / 2
            rate = float(f"{rate:.3g}")
        session.info.warnings.append(f"The search stopped after {_MAX_TRIALS} trials.")


def _never_overlapped(due_at: list[float], e2e_ms: list[float]) -> bool:
    """Or hardly ever, as random arrivals sometimes do at any rate."""
    overlaps = sum(
        at + ms / 1000 > following
        for at, ms, following in zip(due_at, e2e_ms, due_at[1:], strict=False)
    )
    return overlaps <= len(due_at) / 10


async def interleave(before: Session, after: Session, load: Load, on_level: OnLevel) -> None:
    """Run the same load on both in short rounds, ordered ABBA so that a steady drift cancels."""
    before.info.interleaved_with, after.info.interleaved_with = after.info.id, before.info.id
    async with before, after:
        await before.begin(load)
        await after.begin(load)
        for number, part in enumerate(_rounds(load)):
            for session in (before, after) if number % 2 == 0 else (after, before):
                level = Level(part, f"round {number + 1}")
                on_level(level)
                await session.step(part, level.label)


def _rounds(load: Load) -> list[Load]:
    """Each is long enough for the load to build up: a few requests a user, or a few seconds."""
    if load.requests:
        least = max(4 * load.most_users, 2 * (load.rate_per_s or 0), 4) * load.turns
        count = min(max(int(load.requests // least), 2), _MAX_ROUNDS, load.requests)
        sizes = [len(range(number, load.requests, count)) for number in range(count)]
        parts = [replace(load, requests=size) for size in sizes]
    else:
        duration_s = load.duration_s or 0.0
        count = min(max(int(duration_s // 3), 2), _MAX_ROUNDS)
        parts = [replace(load, duration_s=duration_s / count)] * count
    rounds, start = [], 0
    for number, part in enumerate(parts):
        # Go on through a file of prompts, rather than repeat its first few.
        given = load.given[start:] + load.given[:start]
        rounds.append(replace(part, seed=load.seed + number, given=given))
        start = (start + (part.requests or len(given) // count)) % max(len(given), 1)
    return rounds
