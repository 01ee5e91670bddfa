"""One request inside the engine, and what it reports back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ttft.engine.requests import Common
from ttft.engine.runner import Output, State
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
class Finished:
    reason: str  # "stop", "length" or "tool_calls"
    last_text: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    timings: ServerTimings
    workers: tuple[str, ...] = ()  # Of a cluster, in the order that they had it.


@dataclass(frozen=True, slots=True)
class Failed:
    message: str
    status: int


Event = str | Finished | Failed
STOPPING = Failed("The server is stopping.", 503)


class Samples(Protocol):
    def sample(self, output: Output) -> int: ...


@dataclass(eq=False, slots=True)
class Generation:
    """Its callbacks are called on the engine's thread."""

    order: Order
    request: Request
    sampler: Samples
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
        cached_tokens = min(request.cached_tokens, request.prompt_tokens)
        return Finished(
            reason, last_text, request.prompt_tokens, cached_tokens, request.output_tokens, timings
        )
