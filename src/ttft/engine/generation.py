"""One request inside the engine, and what it reports back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ttft.apis.serving import Ending
from ttft.engine.backends.seam import Model, State
from ttft.engine.chat.requests import Common
from ttft.engine.sampling import Sampler
from ttft.engine.text import TextStream
from ttft.record.record import ServerTimings
from ttft.schedule.plan import Request
from ttft.schedule.shelf import Stored


@dataclass(frozen=True, slots=True)
class Order:
    """All that any engine with this model needs to answer a request."""

    body: Common
    prompt: list[int]
    max_tokens: int
    salt: int
    in_thought: bool  # The prompt ends inside a thought.


@dataclass(frozen=True, slots=True)
class Finished(Ending):
    last_text: str = ""
    workers: tuple[str, ...] = ()  # Of a cluster, in the order that they had it.


@dataclass(frozen=True, slots=True)
class Failed:
    message: str
    status: int


Event = str | Finished | Failed
STOPPING = Failed("The server is stopping.", 503)


@dataclass(eq=False, slots=True)
class Generation:
    """Its callbacks are called on the engine's thread."""

    order: Order
    request: Request
    sampler: Sampler
    text: TextStream
    tokenize_ms: float = 0.0
    emit: Callable[[Event], None] = lambda event: None
    first_token_s: float | None = None
    # If set, the engine stops after the first text and gives up the state, if it can be copied.
    hand_over: Callable[[Stored[State] | None], None] | None = None
    handed_state: Stored[State] | None = None  # From another engine.

    def finished(self, reason: str, last_text: str, now_s: float) -> Finished:
        request = self.request
        started_s = request.started_s or now_s
        first_token_s = self.first_token_s or now_s
        timings = ServerTimings(
            tokenize_ms=round(self.tokenize_ms, 3),
            queue_ms=round((started_s - request.arrival_s) * 1000, 3),
            prefill_ms=round((first_token_s - started_s) * 1000, 3),
            decode_ms=round((now_s - first_token_s) * 1000, 3),
        )
        return Finished(
            reason=reason,
            prompt_tokens=request.prompt_tokens,
            cached_tokens=min(request.cached_tokens, request.prompt_tokens),
            output_tokens=request.output_tokens,
            timings=timings,
            stop_text=self.text.stop_text,
            last_text=last_text,
        )


class Gauges(NamedTuple):
    """Those of several engines add up."""

    running: int = 0
    kv_used_cells: int = 0
    kv_cells: int = 0
    cache_ram_bytes: int = 0
    cache_disk_bytes: int = 0
    preemptions: int = 0
    engines_up: int = 0


class Answerer(Protocol):
    """One engine, or a cluster of them. Its methods may be called from any thread."""

    model: Model
    context_tokens: int
    slots: int
    error: Exception | None  # Why it has stopped for good.
    on_error: Callable[[], object]

    def gauges(self) -> Gauges: ...
    def submit(self, generation: Generation) -> None: ...
    def cancel(self, generation: Generation) -> None: ...
    def stop(self) -> None: ...
