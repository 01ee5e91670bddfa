"""The books of a cache tier below the live one: whole states, dropped least recently used first."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from ttft.schedule.prefixes import Prefixes

Place = TypeVar("Place")

# Fewer tokens than this are computed again, rather than moved between tiers.
WORTH_MOVING_TOKENS = 32
# A state is copied whole, so it must also be new in one token of this many.
_NEW_IN = 32


@dataclass(eq=False, frozen=True, slots=True)
class Stored(Generic[Place]):
    salt: int
    tokens: list[int]
    size_bytes: int
    place: Place


class Shelf(Generic[Place]):
    def __init__(self, capacity_bytes: int, can_cut: bool) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.prefixes: Prefixes[Stored[Place]] = Prefixes(can_cut)
        self._by_use: dict[Stored[Place], None] = {}

    def lacks(self, salt: int, tokens: list[int]) -> bool:
        """Whether the state of these tokens would add enough to be worth keeping."""
        new_tokens = len(tokens) - self.prefixes.reusable(salt, tokens)[0]
        return new_tokens >= max(WORTH_MOVING_TOKENS, len(tokens) // _NEW_IN)

    def put(self, stored: Stored[Place]) -> list[Stored[Place]]:
        """Returns those that it makes needless. The shelf may be over capacity until `trim`."""
        outdated = []
        while self.prefixes.can_cut and (old := self.prefixes.whole(stored.salt, stored.tokens)[1]):
            self.remove(old)
            outdated.append(old)
        self._by_use[stored] = None
        self.used_bytes += stored.size_bytes
        self.prefixes.extend(stored, stored.salt, stored.tokens)
        return outdated

    def touch(self, stored: Stored[Place]) -> None:
        self._by_use[stored] = self._by_use.pop(stored)

    def remove(self, stored: Stored[Place]) -> None:
        if stored in self._by_use:
            del self._by_use[stored]
            self.used_bytes -= stored.size_bytes
            self.prefixes.remove(stored)

    def clear(self) -> None:
        for stored in list(self._by_use):
            self.remove(stored)

    def trim(self) -> list[Stored[Place]]:
        """Returns those dropped. One that could never fit goes first, and spares the rest."""
        dropped = []
        if self.used_bytes > self.capacity_bytes:
            for stored in sorted(self._by_use, key=lambda s: s.size_bytes <= self.capacity_bytes):
                if self.used_bytes > self.capacity_bytes:
                    self.remove(stored)
                    dropped.append(stored)
        return dropped
