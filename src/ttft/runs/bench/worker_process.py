"""A process that sends its part of a step, and its parent's end of the pipes.

The parent sends a brief and then the start time. The child answers with its round trip to the
endpoint once it is connected, a line a record, and a last line on its own health.
"""

import asyncio
import contextlib
import os
import pickle
import sys
import threading
from dataclasses import dataclass, field, replace

import msgspec

from ttft.errors import TtftError
from ttft.net import loop
from ttft.net.client import Client
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.runs.bench.driver import Assignment, Driver

HEALTH_LINE = b'{"cpu_share"'
_MAX_LINE_BYTES = 1 << 24


class WorkerLostError(Exception):
    """The message says why."""


@dataclass(frozen=True, slots=True)
class Brief:
    options: EndpointOptions
    key: str | None = field(repr=False)  # Another machine's environment would lack it.
    assignment: Assignment


class WorkerProcess:
    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None

    async def prepare(self, brief: Brief) -> float | None:
        self._process = process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            __name__,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=_MAX_LINE_BYTES,
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )
        assert process.stdin is not None and process.stdout is not None
        self._commands, self._output = process.stdin, process.stdout
        self._commands.write(pickle.dumps(brief))
        round_trip_ms: float | str | None = msgspec.json.decode((await self.read())[0])
        if isinstance(round_trip_ms, str):
            raise WorkerLostError(round_trip_ms)
        return round_trip_ms

    async def begin(self, start_ns: int) -> None:
        self._commands.write(pickle.dumps(start_ns))

    async def read(self) -> list[bytes]:
        if not (line := await self._output.readline()).endswith(b"\n"):
            raise WorkerLostError("Its process died.")
        return [line]

    async def stop(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()


def _report(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")
    sys.stdout.buffer.flush()


def _end_with_the_parent() -> None:
    """No load may outlive the run that asked for it."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


async def _work() -> None:
    brief: Brief = pickle.load(sys.stdin.buffer)
    environ = {**os.environ, "TTFT_API_KEY": brief.key or ""}
    try:
        endpoint = Endpoint(replace(brief.options, api_key_env=None), environ, bool(brief.key))
    except TtftError as error:
        return _report(str(error))
    async with Client(endpoint) as client:
        driver = Driver(client, brief.assignment, _report)
        await driver.prepare()
        _report(client.quickest_connect_ms)
        start_ns = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_end_with_the_parent, daemon=True).start()
        _report(await driver.run(start_ns))


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError, EOFError):  # The parent is gone.
        loop.run(_work())
