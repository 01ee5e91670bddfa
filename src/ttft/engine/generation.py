"""One request inside the engine, and what it reports back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ttft.engine.runner import Output
from ttft.engine.text import TextStream
from ttft.record.record import ServerTimings
from ttft.schedule.plan import Request


@dataclass(frozen=True, slots=True)
class Finished:
    reason: str  # "stop", "length" or "tool_calls"
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    timings: ServerTimings


@dataclass(frozen=True, slots=True)
class Failed:
    message: str
    status: int


Event = str | Finished | Failed


class Samples(Protocol):
    def sample(self, output: Output) -> int: ...


@dataclass(eq=False, slots=True)
class Generation:
    request: Request
    sampler: Samples
    text: TextStream
    tokenize_ms: float
    emit: Callable[[Event], None] = lambda event: None  # Called on the engine's thread.
    first_token_s: float | None = None

    def finished(self, reason: str, now_s: float) -> Finished:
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
            reason, request.prompt_tokens, cached_tokens, request.output_tokens, timings
        )
