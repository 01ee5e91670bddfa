"""Telling the terminal how far a long prompt has been read."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ttft.schedule.plan import Request

EVERY_S = 5.0
PROGRESS_OPENING = "Reading a prompt:"


class PrefillProgress:
    """However many requests wait, there is one line at a time."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._waiting: dict[Request, int] = {}  # How far each was at the last line.
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def watching(self, request: Request) -> Iterator[None]:
        self._waiting[request] = 0
        self._timer = self._timer or asyncio.get_running_loop().call_later(EVERY_S, self._tell)
        try:
            yield
        finally:
            del self._waiting[request]
            if not self._waiting:
                self._timer.cancel()
                self._timer = None

    def _tell(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(EVERY_S, self._tell)
        request, before_tokens = next(iter(self._waiting.items()))
        self._waiting[request] = read_tokens = request.reached_tokens
        if not read_tokens or time.monotonic() - request.arrival_s < EVERY_S / 2:
            return
        text = f"{PROGRESS_OPENING} {read_tokens:,} of {request.prompt_tokens:,} tokens"
        if (gained_tokens := read_tokens - max(before_tokens, request.cached_tokens)) > 0:
            left_s = EVERY_S * (request.prompt_tokens - read_tokens) / gained_tokens
            text += f", at least {max(left_s, 1):.0f} s left"
        self._say(f"{text}.")
