"""Reading slow streams in rounds, instead of waking for each of their tokens.

The kernel stamps each token as it arrives, so reading it a little later costs no accuracy, as
long as it is read before the next. Waking costs more than parsing, and rounds also let first
tokens, which the event loop reads at once, go ahead of later ones.
"""

import asyncio
import select
from collections.abc import Callable

ROUND_S = 0.002
# A stream with shorter gaps than this could have two tokens waiting by the next round.
MIN_GAP_NS = 8_000_000
# Each read may end an answer, and so start a request: half a millisecond of work. Many of those in
# a row would keep a first token unread until the second joined it, and took its stamp.
_READS_BEFORE_YIELDING = 12


class Rounds:
    """Linux only, like the timestamps."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._next: asyncio.Handle | None = None

    def add(self, descriptor: int, read: Callable[[], None]) -> None:
        self._epoll.register(descriptor, select.EPOLLIN)
        self._readers[descriptor] = read
        self._next = self._next or self._loop.call_later(ROUND_S, self._read_ready)

    def remove(self, descriptor: int) -> None:
        del self._readers[descriptor]
        self._epoll.unregister(descriptor)

    def close(self) -> None:
        if self._next:
            self._next.cancel()
        self._epoll.close()

    def _read_ready(self) -> None:
        ready = self._epoll.poll(0, _READS_BEFORE_YIELDING)
        if len(ready) == _READS_BEFORE_YIELDING:
            self._next = self._loop.call_soon(self._read_ready)
        else:
            self._next = self._loop.call_later(ROUND_S, self._read_ready) if self._readers else None
        for descriptor, _ in ready:
            self._readers[descriptor]()
