"""Spreading a step over several processes, which share one schedule and one monotonic clock.

The parent sends a worker its assignment and then the start time. The worker answers with a blank
line once it is connected, a line a record, and a last line on its own health.
"""

import asyncio
import contextlib
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import msgspec

from ttft.errors import TtftError
from ttft.measure import loop
from ttft.measure.bench.driver import Assignment, Driver
from ttft.measure.client import Client
from ttft.measure.endpoint import Endpoint, EndpointOptions
from ttft.record.record import Record
from ttft.record.run import ClientHealth

_START_IN_NS = 100_000_000
_MAX_LINE_BYTES = 1 << 24


async def run_in_workers(
    options: EndpointOptions,
    assignment: Assignment,
    workers: int,
    on_record: Callable[[Record], None],
) -> ClientHealth:
    workers = min(workers, assignment.load.most_users or workers)
    async with contextlib.AsyncExitStack() as stack:
        pipes = []
        for number in range(workers):
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", __name__),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                limit=_MAX_LINE_BYTES,
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
            stack.push_async_callback(_stop, process)
            assert process.stdin is not None and process.stdout is not None
            process.stdin.write(
                pickle.dumps((options, replace(assignment, worker=number, workers=workers)))
            )
            pipes.append((process.stdin, process.stdout))
        for _, output in pipes:
            await output.readline()
        start = pickle.dumps(time.monotonic_ns() + _START_IN_NS)
        for commands, _ in pipes:
            commands.write(start)
        healths = await asyncio.gather(*(_collect(output, on_record) for _, output in pipes))
    return ClientHealth(max(h.cpu_share for h in healths), max(h.loop_lag_p99_ms for h in healths))


async def _collect(
    output: asyncio.StreamReader, on_record: Callable[[Record], None]
) -> ClientHealth:
    while (line := await output.readline()).endswith(b"\n"):
        if line.startswith(b'{"cpu_share"'):
            return msgspec.json.decode(line, type=ClientHealth)
        on_record(msgspec.json.decode(line, type=Record))
    raise TtftError("A worker process died. The records so far are saved.")


async def _stop(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()


async def _work() -> None:
    def report(value: Record | ClientHealth | None) -> None:
        sys.stdout.buffer.write((msgspec.json.encode(value) if value else b"") + b"\n")
        sys.stdout.buffer.flush()

    options, assignment = pickle.load(sys.stdin.buffer)
    async with Client(Endpoint(options)) as client:
        driver = Driver(client, assignment, report)
        await driver.prepare()
        report(None)
        report(await driver.run(pickle.load(sys.stdin.buffer)))


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError, EOFError):  # The parent is gone, so the load stops.
        loop.run(_work())
