"""What the scheduler is given, and what it decides."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False, slots=True)
class Request:
    """There are no phases: a request has tokens, of which some are computed."""

    tokens: list[int]  # The prompt, then the answer as it grows.
    max_tokens: int
    arrival_s: float
    prompt_tokens: int = field(init=False)

    # The scheduler keeps the rest.
    slot: int | None = None
    started_s: float | None = None
    cached_tokens: int = 0
    overdue_s: float = 0.0

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.tokens)

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens


class Clear(NamedTuple):
    """Forget a slot's tokens from `start` on."""

    slot: int
    start: int


class Share(NamedTuple):
    """Let an empty slot use the first `length` tokens of another, in the same memory."""

    source: int
    slot: int
    length: int


Move = Clear | Share


class Chunk(NamedTuple):
    request: Request
    slot: int
    start: int
    tokens: list[int]
    samples: bool  # Whether it reaches the request's last token, and so yields the next.


@dataclass(slots=True)
class Plan:
    """Make the moves in order, then run the chunks as one batch."""

    moves: list[Move] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
