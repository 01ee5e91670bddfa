"""The event loop, on which Ctrl-C and SIGTERM cancel the work instead of killing it."""

import asyncio
import contextlib
import signal
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")

_POLL_S = 0.02


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.SelectorEventLoop()  # The default one can't watch a socket.
    import uvloop

    return uvloop.new_event_loop()


def run(work: Coroutine[Any, Any, Result]) -> Result:
    """Work that catches its cancellation may still return what it has."""

    async def stoppable() -> Result:
        task = asyncio.current_task()
        assert task is not None
        on_stop_signal(task.cancel)
        return await work

    with asyncio.Runner(loop_factory=_new_loop) as runner:
        try:
            return runner.run(stoppable())
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None


def on_stop_signal(action: Callable[[], object]) -> None:
    """From now on, Ctrl-C and SIGTERM do this."""
    with contextlib.suppress(NotImplementedError, ValueError):  # Windows; not the main thread.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, action)


async def wait_until(is_met: Callable[[], bool], timeout_s: float) -> None:
    """Returns at the time-out too."""
    deadline_s = time.monotonic() + timeout_s
    while not is_met() and time.monotonic() < deadline_s:
        await asyncio.sleep(_POLL_S)
