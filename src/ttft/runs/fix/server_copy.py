"""A copy of the user's server, on a free loopback port."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time

import psutil

from ttft.errors import EndpointError
from ttft.net.client import Client
from ttft.net.dial import FailureError
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.net.listener import free_address, url_of
from ttft.record.scrubbing import without_credentials
from ttft.servers.command import ServerCommand
from ttft.servers.launch import LOOPBACK, ServerLaunch

_GUARD = "ttft.runs.fix.guard"
_POLL_S = 0.1
_LAST_OUTPUT_BYTES = 1 << 15
_MESSAGE_CHARS = 300
_COMPLAINT = re.compile(r"(?i)error|fail|invalid|unknown|unrecogni[sz]ed|out of memory|can'?no?t")
# Where a server only says that it gives up, the line before says why.
_LAST_WORDS = re.compile(r"(?i)exiting due to|see root cause|for (more )?(usage|help)|^usage")
_LLAMA_ERROR = re.compile(r"^[\d.]+ E ")  # A time, and the level.
_LAST_LINES = 12
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_QUIET_SAMPLE_S, _QUIET_WITHIN_S = 0.03, 2.0
_QUIET_CORES = 0.5


class NotStartedError(EndpointError):
    """Its message is the server's own."""


class ServerCopy:
    def __init__(self, launch: ServerLaunch, command: ServerCommand) -> None:
        address = free_address(LOOPBACK, 0)
        self.url = url_of(address)
        self._launch, self._secrets = launch, command.secrets()
        copy = launch.copy_at(command, address[1])
        dropped = launch.dropped_variables()
        environment = {
            k: v for k, v in {**os.environ, **copy.variables}.items() if k not in dropped
        }
        # It may hold prompts, so it never has a name.
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed in `stop`)
        self._guard = subprocess.Popen(
            [sys.executable, "-P", "-m", _GUARD, *copy.words],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for us, who then stop it.
        )

    @property
    def is_running(self) -> bool:
        return self._guard.poll() is None

    async def ready(self, within_s: float) -> None:
        deadline_s = time.monotonic() + within_s
        async with Client(Endpoint(EndpointOptions(self.url), sends_key=False)) as client:
            while self.is_running and time.monotonic() < deadline_s:
                with contextlib.suppress(FailureError):
                    if (await client.get(self._launch.ready_page)).status == 200:
                        return
                await asyncio.sleep(_POLL_S)
        if self.is_running:
            raise NotStartedError(f"It was not ready after {within_s:.0f} s.")
        raise NotStartedError(self.complaint())

    def complaint(self) -> str:
        """The line of its output that best says why it ended."""
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), size, max(size - _LAST_OUTPUT_BYTES, 0))
        if not (line := telling_line(tail.decode(errors="replace"))):
            return f"It ended with status {self._guard.returncode}, and said nothing."
        return without_credentials(line, self._secrets)[:_MESSAGE_CHARS]

    def memory_bytes(self) -> int:
        total = 0
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    async def falls_quiet(self) -> bool:
        """Threads spin for a while after a request, which would slow another copy."""
        processes, deadline_s = self._processes(), time.monotonic() + _QUIET_WITHIN_S
        while time.monotonic() < deadline_s:
            before_s = _cpu_s(processes)
            await asyncio.sleep(_QUIET_SAMPLE_S)
            if _cpu_s(processes) - before_s < _QUIET_CORES * _QUIET_SAMPLE_S:
                return True
        return False

    async def stop(self) -> None:
        self.tell_to_stop()
        while self.is_running:
            await asyncio.sleep(_POLL_S / 5)
        self._output.close()

    def tell_to_stop(self) -> None:
        assert self._guard.stdin
        self._guard.stdin.close()

    def _processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return list(psutil.Process(self._guard.pid).children(recursive=True))
        return []


def telling_line(output: str) -> str:
    """Python gives the cause last. The others give it first, and then each step that gave up."""
    lines = list(filter(None, map(str.strip, _COLOUR.sub("", output).split("\n"))))
    complaints = [
        each for each in lines if _COMPLAINT.search(each) and not _LAST_WORDS.search(each)
    ]
    if "Traceback" in output:
        chosen = complaints[-1:]
    else:
        chosen = [each for each in lines if _LLAMA_ERROR.match(each)][:1]
        chosen = chosen or [each for each in complaints if each in lines[-_LAST_LINES:]][:1]
    return _LLAMA_ERROR.sub("", next(iter(chosen or lines[-1:]), ""))


def _cpu_s(processes: list[psutil.Process]) -> float:
    total_s = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total_s += sum(process.cpu_times()[:2])
    return total_s
