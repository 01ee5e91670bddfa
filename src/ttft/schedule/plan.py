"""What the scheduler is given, and what it decides."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ttft.schedule.shelf import Stored


@dataclass(eq=False, slots=True)
class Request:
    """There are no phases: a request has tokens, of which some are computed."""

    tokens: list[int]  # The prompt, then the answer as it grows.
    max_tokens: int
    arrival_s: float
    priority: int = 0  # Lower goes first.
    salt: int = 0  # Only requests with the same one share what they compute.
    # Lengths at which to keep the state of a model that can't be wound back to them.
    checkpoints: set[int] = field(default_factory=set)
    prompt_tokens: int = field(init=False)

    # The scheduler keeps the rest.
    slot: int | None = None
    started_s: float | None = None
    cached_tokens: int = 0
    reached_tokens: int = 0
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


class Save(NamedTuple):
    """Copy a slot's state, which is that of these tokens, to the shelf."""

    slot: int
    salt: int
    tokens: list[int]


class Restore(NamedTuple):
    """Copy a state from the shelf into an empty slot."""

    stored: Stored[Any]
    slot: int


Move = Clear | Share | Save | Restore


class Chunk(NamedTuple):
    request: Request
    slot: int
    start: int
    tokens: list[int]
    samples: bool  # Whether it reaches the request's last token, and so yields the next.


@dataclass(slots=True)
class Plan:
    """Make the moves in order, then run the chunks."""

    moves: list[Move] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
