"""Folding old turns into a summary, in large steps and off the request's path.

Turns form blocks of half their limit, counted from the conversation's start. The prompt keeps the
latest blocks that fit, so it changes only when a block leaves, and is the same in every process.
A block's summary is begun as soon as the block is full, which is long before it is needed.
"""

import asyncio
import contextvars
import hashlib
import inspect
import logging
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from ttft.sdk.counting import Json, dumps
from ttft.sdk.turns import Turn

Summarize = Callable[[str, list[Json]], str | Awaitable[str]]

_REMEMBERED_SUMMARIES = 10_000
_MAX_PENDING = 256
_THREADS = 4


def block_starts(turn_tokens: list[int], limit_tokens: int) -> list[int]:
    """The first turn of each block. The last block is not full, and may be empty."""
    starts = [0]
    size = 0
    for number, tokens in enumerate(turn_tokens, 1):
        size += tokens
        if 2 * size >= limit_tokens:
            starts.append(number)
            size = 0
    return starts


class Summaries:
    """Keyed by the turns that they stand for, so no conversation can get another's."""

    def __init__(self, summarize: Summarize) -> None:
        self._summarize = summarize
        self._done: OrderedDict[bytes, str] = OrderedDict()
        self._pending: set[bytes] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "ttft-summary")

    def get(self, turns: list[Turn], starts: list[int], kept_block: int) -> tuple[str, int]:
        """The latest summary of blocks before `kept_block`, and how many turns it stands for."""
        digest = hashlib.sha256()
        keys = [b""]
        for start, end in pairwise(starts[: kept_block + 2]):
            digest.update(dumps(turns[start:end]).encode(errors="replace"))
            keys.append(digest.digest())
        with self._lock:
            texts = {0: ""} | {
                n: self._done[key] for n, key in enumerate(keys) if key in self._done
            }
            for number in texts.keys() - {0}:
                self._done.move_to_end(keys[number])
            wanted = next((n for n in range(kept_block, len(keys)) if n not in texts), None)
            is_busy = not self._pending.isdisjoint(keys) or len(self._pending) >= _MAX_PENDING
            if wanted is not None and not is_busy:
                self._pending.add(keys[wanted])
                base = max(number for number in texts if number < wanted)
                messages = [m for turn in turns[starts[base] : starts[wanted]] for m in turn]
                self._start(keys[wanted], texts[base], messages)
        ready = max(number for number in texts if number <= kept_block)
        return texts[ready], starts[ready]

    def _start(self, key: bytes, earlier: str, messages: list[Json]) -> None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            self._threads.submit(lambda: asyncio.run(self._run(key, earlier, messages, None)))
        else:  # In a context of its own, as it is no part of this request's trace.
            work = self._run(key, earlier, messages, self._threads)
            self._tasks.add(task := loop.create_task(work, context=contextvars.Context()))
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: self._pending.discard(key))

    async def _run(
        self, key: bytes, earlier: str, messages: list[Json], threads: ThreadPoolExecutor | None
    ) -> None:
        try:
            if threads:
                loop = asyncio.get_running_loop()
                result = await loop.run_in_executor(threads, self._summarize, earlier, messages)
            else:
                result = self._summarize(earlier, messages)
            text = await result if inspect.isawaitable(result) else result
            if not isinstance(text, str):
                raise TypeError("summarize must return text")
            with self._lock:
                self._done[key] = text
                if len(self._done) > _REMEMBERED_SUMMARIES:
                    self._done.popitem(last=False)
        except Exception as error:  # The next request tries again.
            logging.getLogger("ttft").warning("A summary failed: %s", type(error).__name__)
        finally:
            self._pending.discard(key)
