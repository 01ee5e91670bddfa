"""Spreading a step over several workers, on this machine or others, which share one schedule."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import msgspec

from ttft.errors import TtftError
from ttft.net.endpoint import Endpoint
from ttft.record.record import Record
from ttft.record.run import ClientHealth, WorkerInfo
from ttft.runs.bench.driver import Assignment
from ttft.runs.bench.worker_process import HEALTH_LINE, Brief, WorkerLostError, WorkerProcess

_START_IN_NS = 100_000_000
_START_AFAR_IN_NS = 600_000_000  # Word of the start may have half the world to cross.


class Worker(Protocol):
    """All but `stop` may raise WorkerLostError."""

    info: WorkerInfo

    async def prepare(self, brief: Brief) -> float | None: ...
    async def begin(self, start_ns: int) -> None: ...
    async def read(self) -> list[bytes]: ...
    async def stop(self) -> None: ...


class LocalWorker(WorkerProcess):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.info = WorkerInfo(f"worker-{number + 1}")


Hire = Callable[[Endpoint, int], list[Worker]]


def hire_here(endpoint: Endpoint, count: int) -> list[Worker]:
    return [LocalWorker(number) for number in range(count)]


async def run_in_workers(
    workers: Sequence[Worker],
    endpoint: Endpoint,
    assignment: Assignment,
    on_record: Callable[[Record], None],
) -> ClientHealth | None:
    """The others go on if one is lost, which its `info` then tells."""

    async def prepare(number: int, worker: Worker) -> None:
        own = replace(assignment, worker=number, workers=len(workers))
        try:
            round_trip_ms = await worker.prepare(Brief(endpoint.options, endpoint.key, own))
        except WorkerLostError as error:
            raise TtftError(f"{worker.info.title} did not start. {error}") from None
        worker.info.round_trip_ms = round_trip_ms

    try:
        await asyncio.gather(*(prepare(*numbered) for numbered in enumerate(workers)))
        is_afar = any(worker.info.region for worker in workers)
        start_ns = time.monotonic_ns() + (_START_AFAR_IN_NS if is_afar else _START_IN_NS)
        tasks = [asyncio.create_task(_collect(each, start_ns, on_record)) for each in workers]
        try:
            healths = [health for health in await asyncio.gather(*tasks) if health]
        finally:
            for task in tasks:
                task.cancel()
    finally:
        await asyncio.gather(*(worker.stop() for worker in workers))
    if not healths:
        return None
    return ClientHealth(max(h.cpu_share for h in healths), max(h.loop_lag_p99_ms for h in healths))


async def _collect(
    worker: Worker, start_ns: int, on_record: Callable[[Record], None]
) -> ClientHealth | None:
    info = worker.info
    try:
        await worker.begin(start_ns)
        while True:
            for line in await worker.read():
                if line.startswith(HEALTH_LINE):
                    return msgspec.json.decode(line, type=ClientHealth)
                record = msgspec.json.decode(line, type=Record)
                if info.region:
                    record.due_at = round(record.due_at - info.clock_offset_ms / 1000, 6)
                    record.region, record.tags["worker"] = info.region, info.name
                    record.network_ms = info.round_trip_ms
                on_record(record)
    except WorkerLostError as error:
        info.lost = str(error)
        return None
