"""The event loop, on which Ctrl-C and SIGTERM cancel the work instead of killing it."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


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
        with contextlib.suppress(NotImplementedError, ValueError):  # Windows; not the main thread.
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await work

    with asyncio.Runner(loop_factory=_new_loop) as runner:
        try:
            return runner.run(stoppable())
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
