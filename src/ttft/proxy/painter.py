"""The process that explains and draws recent requests, as that work would hold up every stream."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from ttft.proxy.recent import RecentLines, Remembered
from ttft.render.proxy_state import ProxyState

if TYPE_CHECKING:  # It loads NumPy, which the relay's process does without.
    from ttft.proxy.picture import Picture

_NICENESS = 10  # Streams go first.
_KEEP_UP_EVERY_S = 1.0
_MOST_UNREAD_BYTES = 6 << 20  # Ordinary records, however many come, stay under this.


class Painter:
    """It starts when it is first asked. Each question brings it the records that it lacks."""

    def __init__(self, recent: RecentLines) -> None:
        self._recent = recent
        self._pool: ProcessPoolExecutor | None = None
        self._next_serial = 0
        self._one_at_a_time = asyncio.Lock()  # So that records arrive in order.

    async def page(self, state: ProxyState) -> bytes:
        return bytes(await self._ask(methodcaller("page", state)))

    async def update(self, state: ProxyState, known_digests: Sequence[str]) -> bytes:
        return bytes(await self._ask(methodcaller("update", state, known_digests)))

    async def script(self) -> bytes:
        return bytes(await self._ask(methodcaller("script")))

    async def lines(self, serials: Sequence[int]) -> tuple[str, list[str]]:
        header, lines = await self._ask(methodcaller("lines", serials))
        return header, lines

    async def serials_to_compare(self, request_id: str) -> list[int]:
        return list(await self._ask(methodcaller("serials_to_compare", request_id)))

    async def difference(
        self, request_id: str, compared: list[Remembered], why_no_text: str
    ) -> bytes:
        question = methodcaller("difference", request_id, compared, why_no_text)
        return bytes(await self._ask(question))

    async def keep_up(self) -> None:
        """Long prompts' records take seconds to read, which a first visitor should not wait for."""
        while True:
            await asyncio.sleep(_KEEP_UP_EVERY_S)
            if self._recent.bytes_since(self._next_serial) > _MOST_UNREAD_BYTES:
                with contextlib.suppress(Exception):  # A visitor will be told of any fault.
                    await self._ask(None)

    async def _ask(self, question: methodcaller | None) -> Any:
        """Raises BrokenExecutor if the process has died. The next question starts another."""
        async with self._one_at_a_time:
            wanted_serial = self._recent.next_serial
            while self._next_serial < wanted_serial:
                backlog = self._recent.since(self._next_serial)
                self._next_serial = backlog.first_serial + len(backlog.lines)
                await self._run(methodcaller("add", backlog))
            return await self._run(question) if question else None

    async def _run(self, call: methodcaller) -> object:
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)
        try:
            answer = asyncio.wrap_future(self._pool.submit(_answer, call))
            return await asyncio.shield(answer)  # If the asker leaves, the records still go.
        except BrokenExecutor:
            self._pool = None
            self._next_serial = 0
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


# The rest runs in the painter's process.


def _start() -> None:
    def end_with_the_proxy() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The other cores are the model's.
    os.nice(_NICENESS)
    threading.Thread(target=end_with_the_proxy, daemon=True).start()


@cache
def _picture() -> "Picture":
    from ttft.proxy.picture import Picture

    return Picture()


def _answer(call: methodcaller) -> object:
    return call(_picture())
