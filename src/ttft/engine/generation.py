"""One request inside the engine, and what it reports back."""

from collections.abc import Callable
from dataclasses import dataclass

from ttft.engine.sampling import Sampler
from ttft.engine.text import TextStream
from ttft.schedule.plan import Request


@dataclass(frozen=True, slots=True)
class Finished:
    reason: str  # "stop" or "length"
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    queue_ms: float
    prefill_ms: float
    decode_ms: float


@dataclass(frozen=True, slots=True)
class Failed:
    message: str


Event = str | Finished | Failed


@dataclass(eq=False, slots=True)
class Generation:
    request: Request
    sampler: Sampler
    text: TextStream
    emit: Callable[[Event], None]  # Called on the engine's thread.
    first_token_s: float | None = None

    def finished(self, reason: str, now_s: float) -> Finished:
        request = self.request
        started_s = request.started_s or now_s
        first_token_s = self.first_token_s or now_s
        return Finished(
            reason,
            request.prompt_tokens,
            min(request.cached_tokens, request.prompt_tokens),
            request.output_tokens,
            queue_ms=(started_s - request.arrival_s) * 1000,
            prefill_ms=(first_token_s - started_s) * 1000,
            decode_ms=(now_s - first_token_s) * 1000,
        )
