"""What the API needs of whatever generates: one engine, or a cluster of them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ttft.engine.generation import Generation
from ttft.engine.model import Model


class Gauges(NamedTuple):
    """Those of several engines add up."""

    running: int = 0
    kv_used_cells: int = 0
    kv_cells: int = 0
    cache_ram_bytes: int = 0
    cache_disk_bytes: int = 0
    preemptions: int = 0
    engines_up: int = 0


class Backend(Protocol):
    """Its methods may be called from any thread."""

    model: Model
    context_tokens: int
    slots: int
    error: Exception | None  # Why it has stopped for good.
    on_error: Callable[[], object]

    def gauges(self) -> Gauges: ...
    def submit(self, generation: Generation) -> None: ...
    def cancel(self, generation: Generation) -> None: ...
    def stop(self) -> None: ...
