"""Work that no client waits for, done in short slices between the loop's other work."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator

Steps = Iterator[None]  # A generator, which yields wherever it may be interrupted.

# For the next request of a client that has just had its answer. Jobs also cost less in a row.
_HEAD_START_S = 0.02
_SLICE_S = 0.0002
_MOST_WAITING = 32  # Each holds a request in memory.


class SpareTime:
    """Jobs are done in the order given."""

    def __init__(self) -> None:
        self._jobs: deque[Steps] = deque()
        self._next: asyncio.Handle | None = None

    def add(self, job: Steps) -> None:
        self._jobs.append(job)
        if self._next is None:
            self._next = asyncio.get_running_loop().call_later(_HEAD_START_S, self._work)
        while len(self._jobs) > _MOST_WAITING:
            self._step()

    def finish(self) -> None:
        while self._jobs:
            self._step()

    def _work(self) -> None:
        until_s = time.monotonic() + _SLICE_S
        try:
            while self._jobs and time.monotonic() < until_s:
                self._step()
        finally:
            self._next = asyncio.get_running_loop().call_soon(self._work) if self._jobs else None

    def _step(self) -> None:
        try:
            next(self._jobs[0])
        except StopIteration:
            self._jobs.popleft()
