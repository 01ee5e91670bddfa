"""What a router believes of one replica: its requests, its cache and its pace."""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ttft.schedule.prefix_index import PrefixIndex, common_length
from ttft.schedule.wait import Situation

# Fewer shared tokens than this are no reason to choose a replica, or to wait for one.
WORTH_SHARING_TOKENS = 128
_MAX_PROMPTS = 2048
_MAX_BLOCKS = 1 << 18
_PACE_SAMPLES = 9
_PACE_HOLDS_S = 30.0  # After that, a replica that was shunned as slow gets another try.
_LEAST_TRUST = 0.25


class Outline(NamedTuple):
    """A prompt as keys of its blocks. Prompts with the same leading keys share that prefix."""

    blocks: list[int]
    ends: list[float]  # Tokens up to the end of each block.

    @property
    def tokens(self) -> float:
        return self.tokens_in(len(self.ends))

    def tokens_in(self, blocks: int) -> float:
        return self.ends[blocks - 1] if blocks else 0.0

    def shared_with(self, other: "Outline") -> float:
        return self.tokens_in(common_length(self.blocks, other.blocks))


class Sharing(Enum):
    """From when an engine lets a second request use what it computes for a first."""

    IN_FLIGHT = "in flight"
    AT_FIRST_TOKEN = "at the first token"
    AT_THE_END = "at the end"  # Each slot has a cache of its own.


@dataclass(eq=False, slots=True)
class Ticket:
    """One attempt at a request."""

    outline: Outline
    arrival_s: float
    priority: int = 0
    is_streamed: bool = True
    avoids: frozenset["Replica"] = frozenset()

    # The router keeps the rest.
    replica: "Replica | None" = None
    started_s: float = 0.0
    prefilled_s: float = math.inf  # A guess, for an answer that is not streamed.
    situation: Situation = Situation(0.0, 0.0, 0)  # noqa: RUF009 (immutable)
    matched_tokens: float = 0.0
    matched_number: int | None = None  # Of an earlier prompt that must have been cached.


class Replica:
    def __init__(self) -> None:
        self.is_up = True
        self.sharing = Sharing.AT_FIRST_TOKEN
        self.tickets: dict[Ticket, int] = {}  # In flight, with their prompts' numbers.
        self.numbers_in_flight: set[int] = set()
        self._prefilling: dict[Ticket, None] = {}  # Those of them that were, when last looked at.
        self.recent_new_tokens = 0.0
        self.trust = 1.0  # The share of expected cache hits that came true.
        self._index: PrefixIndex[int] = PrefixIndex()
        self._sizes: dict[int, int] = {}  # By number, the oldest first.
        self._blocks = self._count = 0
        self._paces: deque[float] = deque(maxlen=_PACE_SAMPLES)
        self._pace = 1.0
        self._paced_s = 0.0

    def match(self, outline: Outline) -> tuple[float, int | None]:
        """The leading tokens that it has been sent before, and with which prompt."""
        found = self._index.longest(outline.blocks)
        return (outline.tokens_in(found[0]), found[1]) if found else (0.0, None)

    def situation(self, outline: Outline, matched_tokens: float, now_s: float) -> Situation:
        self._prefilling = {each: None for each in self._prefilling if each.prefilled_s > now_s}
        ahead = sum(each.situation.uncached_tokens for each in self._prefilling)
        return Situation(outline.tokens - self.trust * matched_tokens, ahead, len(self.tickets))

    def pace(self, now_s: float) -> float:
        """Its waits, over those of the replicas as a whole."""
        return self._pace if now_s - self._paced_s < _PACE_HOLDS_S else 1.0

    def observe_pace(self, ratio: float, now_s: float) -> None:
        self._paces.append(ratio)
        self._paced_s = now_s
        if len(self._paces) > _PACE_SAMPLES // 2:
            self._pace = statistics.median(self._paces)

    def take(self, ticket: Ticket) -> None:
        self.tickets[ticket] = self._count = self._count + 1
        self.numbers_in_flight.add(self._count)
        self._prefilling[ticket] = None
        self._index.extend(self._count, ticket.outline.blocks)
        self._sizes[self._count] = len(ticket.outline.blocks)
        self._blocks += len(ticket.outline.blocks)
        while len(self._sizes) > _MAX_PROMPTS or self._blocks > _MAX_BLOCKS:
            self.forget(next(iter(self._sizes)))

    def release(self, ticket: Ticket) -> int:
        """Returns its prompt's number."""
        number = self.tickets.pop(ticket)
        self.numbers_in_flight.remove(number)
        self._prefilling.pop(ticket, None)
        return number

    def observe_cache(self, ticket: Ticket, cached_tokens: float) -> None:
        if ticket.matched_number is None or ticket.matched_tokens < WORTH_SHARING_TOKENS:
            return
        is_hit = cached_tokens >= ticket.matched_tokens / 2
        self.trust = max(self.trust + (is_hit - self.trust) / 16, _LEAST_TRUST)
        if not is_hit:  # Caches drop the oldest first, so all that is older has gone too.
            self.forget_through(ticket.matched_number)

    def forget(self, number: int) -> None:
        self._index.remove(number)
        self._blocks -= self._sizes.pop(number, 0)

    def forget_through(self, last: float = math.inf) -> None:
        while self._sizes and (oldest := next(iter(self._sizes))) <= last:
            self.forget(oldest)
