"""Results by key until they expire, with one call in flight for each key. Safe across threads."""

import asyncio
import contextlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ttft.sdk.running import outcome_of

Result = TypeVar("Result")

MAX_ENTRIES = 10_000


@dataclass(slots=True)
class _Flight(Generic[Result]):
    task: asyncio.Task[Result]
    future: Future[Result] = field(default_factory=Future)
    waiters: int = 0


class ResultCache(Generic[Result]):
    def __init__(self, lifetime_s: float) -> None:
        self._lifetime_s = lifetime_s
        self._kept: OrderedDict[Hashable, tuple[float, Result]] = OrderedDict()  # Oldest first.
        self._flights: dict[Hashable, _Flight[Result]] = {}
        self._lock = threading.Lock()

    async def get(self, key: Hashable, fetch: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """A call is cancelled once nobody waits for it. A failure is not kept."""
        with self._lock:
            while self._kept and next(iter(self._kept.values()))[0] <= time.monotonic():
                self._kept.popitem(last=False)
            if key in self._kept:
                return self._kept[key][1]
            if (flight := self._flights.get(key)) is None:
                flight = self._flights[key] = _Flight(asyncio.create_task(fetch()))
                flight.task.add_done_callback(lambda _, own=flight: self._land(key, own))  # type: ignore[misc]
            flight.waiters += 1
        try:
            result: Result = await outcome_of(flight.future)
            return result
        finally:
            with self._lock:
                flight.waiters -= 1
                if not flight.waiters and self._flights.get(key) is flight:
                    del self._flights[key]
                    with contextlib.suppress(RuntimeError):  # Its loop may have closed.
                        flight.task.get_loop().call_soon_threadsafe(flight.task.cancel)

    def _land(self, key: Hashable, flight: _Flight[Result]) -> None:
        task = flight.task
        error = RuntimeError("the call was cancelled") if task.cancelled() else task.exception()
        with self._lock:
            if self._flights.get(key) is flight:
                del self._flights[key]
                if not error and self._lifetime_s > 0:
                    self._kept[key] = time.monotonic() + self._lifetime_s, task.result()
                    if len(self._kept) > MAX_ENTRIES:
                        self._kept.popitem(last=False)
        if error:
            flight.future.set_exception(error)
        else:
            flight.future.set_result(task.result())
