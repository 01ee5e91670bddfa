"""Load workers on Ray. Each times its requests in a process of its own, away from Ray's threads."""

import asyncio
import time
from collections.abc import Awaitable
from importlib.metadata import version
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ttft.cluster.connection import reason_of
from ttft.cluster.nodes import PLACEMENT_S, Node, across_regions, live_nodes
from ttft.errors import InputError
from ttft.net.address import is_loopback
from ttft.net.endpoint import Endpoint
from ttft.net.open_files import raise_open_file_limit
from ttft.record.run import WorkerInfo
from ttft.runs.bench.worker_process import Brief, WorkerLostError, WorkerProcess
from ttft.runs.bench.workers import Worker

Result = TypeVar("Result")

_CLOCK_SAMPLES = 8
_BATCH_S = 0.1  # Records wait so long to share a call, and so many are lost with a machine.
_SILENCE_S = 15.0


class LoadActor:
    async def clocks(self) -> tuple[int, float]:
        return time.monotonic_ns(), time.time()

    async def prepare(self, brief: Brief, fronts_version: str) -> float | None:
        if version("ttft") != fronts_version:
            raise WorkerLostError(f"It has ttft {version('ttft')}, not {fronts_version}.")
        raise_open_file_limit()
        self._process = WorkerProcess()
        self._lines: list[bytes] = []
        return await self._process.prepare(brief)

    async def begin(self, start_ns: int) -> None:
        await self._process.begin(start_ns)
        self._reading = asyncio.create_task(self._read())

    async def read(self) -> list[bytes]:
        await asyncio.wait([self._reading], timeout=_BATCH_S)
        if not self._lines and self._reading.done():
            self._reading.result()
        lines, self._lines = self._lines, []
        return lines

    async def _read(self) -> None:
        while True:
            lines = await self._process.read()
            self._lines += lines


class RemoteWorker:
    def __init__(self, number: int, node: Node) -> None:
        self.info = WorkerInfo(f"worker-{number + 1}", node.region, node.address)
        self._offset_ns = 0
        # It claims no CPU, so that it also runs where engines have claimed them all.
        place = NodeAffinitySchedulingStrategy(node.id, soft=False)
        remote: Any = ray.remote(LoadActor)
        self._actor = remote.options(num_cpus=0, scheduling_strategy=place).remote()

    async def prepare(self, brief: Brief) -> float | None:
        await _heard(self._actor.clocks.remote(), PLACEMENT_S)
        round_trip_ms: float | None = await _heard(
            self._actor.prepare.remote(brief, version("ttft")), None
        )
        # The quickest exchange bounds the error best: by half of its own round trip.
        samples = [await self._sample_clocks() for _ in range(_CLOCK_SAMPLES)]
        _, self._offset_ns, self.info.clock_offset_ms = min(samples)
        return round_trip_ms

    async def _sample_clocks(self) -> tuple[int, int, float]:
        before_ns, before_at = time.monotonic_ns(), time.time()
        there_ns, there_at = await _heard(self._actor.clocks.remote())
        half_ns = (time.monotonic_ns() - before_ns) // 2
        unix_offset_ms = (there_at - before_at) * 1000 - half_ns / 1e6
        return half_ns, there_ns - before_ns - half_ns, round(unix_offset_ms, 3)

    async def begin(self, start_ns: int) -> None:
        await _heard(self._actor.begin.remote(start_ns + self._offset_ns))

    async def read(self) -> list[bytes]:
        lines: list[bytes] = await _heard(self._actor.read.remote())
        return lines

    async def stop(self) -> None:
        ray.kill(self._actor)


async def _heard(call: Awaitable[Result], within_s: float | None = _SILENCE_S) -> Result:
    try:
        return await asyncio.wait_for(call, within_s)
    except TimeoutError:
        raise WorkerLostError(f"It was silent for {within_s:g} s.") from None
    except RayError as error:
        raise WorkerLostError(reason_of(error)) from None


def machines() -> int:
    return len(live_nodes())


def hire(endpoint: Endpoint, count: int) -> list[Worker]:
    """For one step, so that the next begins with the machines that are alive then."""
    nodes = across_regions(live_nodes(), count)
    here = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    others = [n.address for n in nodes if n.address != here and not is_loopback(n.address)]
    if endpoint.is_loopback and others:
        raise InputError(
            f"A worker on {others[0]} can't reach this machine's loopback. Give an address of the "
            "endpoint that every machine can reach."
        )
    return [RemoteWorker(number, node) for number, node in enumerate(nodes)]
