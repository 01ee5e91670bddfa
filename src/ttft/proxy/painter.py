"""The process that explains and draws recent requests, as that work would hold up every stream."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from ttft.proxy.recent import Backlog, RecentLines, Remembered
from ttft.render.proxy_state import ProxyState

if TYPE_CHECKING:  # It loads NumPy, which the relay's process does without.
    from ttft.proxy.picture import Picture

_NICENESS = 10  # Streams go first.


class Painter:
    """It starts when it is first asked. Each question brings it the records that it lacks."""

    def __init__(self, recent: RecentLines) -> None:
        self._recent = recent
        self._pool: ProcessPoolExecutor | None = None
        self._next_serial = 0
        self._one_at_a_time = asyncio.Lock()  # Or waiting questions would each hold a backlog.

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

    async def _ask(self, question: methodcaller) -> Any:
        """Raises BrokenExecutor if the process has died. The next question starts another."""
        async with self._one_at_a_time:
            if self._pool is None:
                self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)
            backlog = self._recent.since(self._next_serial)
            self._next_serial = self._recent.next_serial
            try:
                answer = asyncio.wrap_future(self._pool.submit(_answer, backlog, question))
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


def _answer(backlog: Backlog, question: methodcaller) -> object:
    _picture().add(backlog)
    return question(_picture())
