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
_PROMPT_READS = 5  # A first token waits for so many others at most.


class Rounds:
    """Linux only, like the timestamps.

    Prompt ones do not pause, for tokens that someone awaits. They only let all else go first.
    """

    def __init__(self, is_prompt: bool = False) -> None:
        self._is_prompt = is_prompt
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._next: asyncio.Handle | None = None

    def add(self, descriptor: int, read: Callable[[], object]) -> None:
        self._epoll.register(descriptor, select.EPOLLIN)
        self._readers[descriptor] = read
        if not self._is_prompt:
            self._next = self._next or self._loop.call_later(ROUND_S, self._read_and_pause)
        elif len(self._readers) == 1:
            self._loop.add_reader(self._epoll.fileno(), self._on_ready)

    def remove(self, descriptor: int) -> None:
        del self._readers[descriptor]
        self._epoll.unregister(descriptor)
        if self._is_prompt and not self._readers:
            self._loop.remove_reader(self._epoll.fileno())

    def close(self) -> None:
        if self._next:
            self._next.cancel()
        self._epoll.close()

    def _read_and_pause(self) -> None:
        ready = self._epoll.poll(0, _READS_BEFORE_YIELDING)
        if len(ready) == _READS_BEFORE_YIELDING:
            self._next = self._loop.call_soon(self._read_and_pause)
        elif self._readers:
            self._next = self._loop.call_later(ROUND_S, self._read_and_pause)
        else:
            self._next = None
        self._read(ready)

    def _on_ready(self) -> None:
        if self._next is None:
            self._read_some()

    def _read_some(self) -> None:
        """A backlog is read after all else that is ready, and not in turn with it."""
        ready = self._epoll.poll(0, _PROMPT_READS)
        self._next = self._loop.call_soon(self._read_some) if len(ready) == _PROMPT_READS else None
        self._read(ready)

    def _read(self, ready: list[tuple[int, int]]) -> None:
        for descriptor, _ in ready:
            if read := self._readers.get(descriptor):  # An earlier read may have closed it.
                read()
