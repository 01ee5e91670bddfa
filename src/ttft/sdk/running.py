"""Running a caller's function, sync or async, in a way that a deadline can walk away from."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


async def call(
    function: Callable[..., Any], threads: threading.Semaphore, /, *args: Any, **kwargs: Any
) -> Any:
    """A sync one gets a daemon thread, so that one which hangs holds up no pool and no exit."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    if not threads.acquire(blocking=False):
        raise RuntimeError("too many earlier calls have not returned")
    future: Future[Any] = Future()

    def run() -> None:
        try:
            result = function(*args, **kwargs)
            future.set_result(list(result) if inspect.isgenerator(result) else result)
        except BaseException as error:
            future.set_exception(error)
        finally:
            threads.release()

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    result = await outcome_of(future)
    return await result if inspect.isawaitable(result) else result


async def outcome_of(future: Future[Any]) -> Any:
    """Unlike `wrap_future`, it spares the future when cancelled, and passes on any error."""
    loop = asyncio.get_running_loop()
    done = asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    await done.wait()
    return future.result()


def background_loop() -> asyncio.AbstractEventLoop:
    return _loop_of(os.getpid())  # A forked child has none of its parent's threads.


@functools.cache
def _loop_of(process_id: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ttft-retrieval", daemon=True).start()
    return loop
