"""Following a generation from the event loop, while the engine's thread runs it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from ttft.engine.generation import Answerer, Event, Generation


@contextmanager
def submitted(generation: Generation, engine: Answerer) -> Iterator[asyncio.Queue[Event]]:
    """Leaving the block stops the work."""
    loop, events = asyncio.get_running_loop(), asyncio.Queue[Event]()

    def emit(event: Event) -> None:
        loop.call_soon_threadsafe(events.put_nowait, event)

    generation.emit = emit
    engine.submit(generation)
    try:
        yield events
    finally:
        engine.cancel(generation)
