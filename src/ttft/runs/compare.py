"""Comparing two files of requests, or two endpoints that are loaded in turn."""

import contextlib
from dataclasses import replace
from pathlib import Path

from ttft.diagnose.compare import Comparison, compare
from ttft.diagnose.summary import summarise
from ttft.errors import InputError
from ttft.inputs import sources
from ttft.net import loop
from ttft.net.endpoint import Endpoint
from ttft.runs.bench.sending import LoadPlan, clear_to_send
from ttft.runs.bench.session import RunStoppedError, Session
from ttft.runs.files import open_records
from ttft.runs.observer import UNOBSERVED, Observer
from ttft.workload.load import Load

_MAX_ROUNDS = 16
# A round is long enough for the load to build up: a few requests a user, or a few seconds.
_REQUESTS_A_USER = 4
_SECONDS_AT_A_RATE = 2
_TIMED_ROUND_S = 3


def compare_files(before: Path, after: Path, columns: dict[str, str] | None = None) -> Comparison:
    return compare(
        summarise(sources.load([before], columns)),
        summarise(sources.load([after], columns)),
    )


def compare_endpoints(
    endpoints: tuple[Endpoint, Endpoint],
    plan: LoadPlan,
    paths: tuple[Path, Path],
    observer: Observer = UNOBSERVED,
) -> Comparison:
    """Each pair is before, then after. The records go to `paths`."""
    if plan.load.is_trace or plan.load.ramp_to:
        raise InputError(
            "A trace or a ramp can't be cut into turns. Run `bench` on each, and compare the files."
        )
    plan = clear_to_send(plan, endpoints, [plan.load], observer)
    with (
        open_records(paths[0], observer.on_notice) as before_writer,
        open_records(paths[1], observer.on_notice) as after_writer,
        contextlib.suppress(KeyboardInterrupt, RunStoppedError),  # The files tell of it.
    ):
        before = Session(endpoints[0], plan, before_writer, observer)
        after = Session(endpoints[1], plan, after_writer, observer)
        loop.run(_interleave(before, after, plan.load))
    return compare_files(*paths)


async def _interleave(before: Session, after: Session, load: Load) -> None:
    """Run the same load on both in short rounds, ordered ABBA so that a steady drift cancels."""
    before.info.interleaved_with, after.info.interleaved_with = after.info.id, before.info.id
    async with before, after:
        await before.begin(load)
        await after.begin(load)
        for number, part in enumerate(_rounds(load), 1):
            for session in (before, after) if number % 2 else (after, before):
                await session.step(part, f"round {number}")


def _rounds(load: Load) -> list[Load]:
    if load.requests:
        users = max(load.most_users, 1)
        least = max(_REQUESTS_A_USER * users, _SECONDS_AT_A_RATE * (load.rate_per_s or 0))
        count = min(max(int(load.requests // (least * load.turns)), 2), _MAX_ROUNDS, load.requests)
        sizes = [len(range(number, load.requests, count)) for number in range(count)]
        parts = [replace(load, requests=size) for size in sizes]
    else:
        duration_s = load.duration_s or 0.0
        count = min(max(int(duration_s // _TIMED_ROUND_S), 2), _MAX_ROUNDS)
        parts = [replace(load, duration_s=duration_s / count)] * count
    rounds, start = [], 0
    for number, part in enumerate(parts):
        # Go on through a file of prompts, rather than repeat its first few.
        given = load.given[start:] + load.given[:start]
        rounds.append(replace(part, seed=load.seed + number, given=given))
        start = (start + (part.requests or len(given) // count)) % max(len(given), 1)
    return rounds
