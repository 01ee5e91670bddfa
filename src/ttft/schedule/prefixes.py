"""Finding the computed sequence of which a prompt may reuse the most."""

from collections.abc import Sequence
from typing import Generic

from ttft.schedule.prefix_index import Key, PrefixIndex


class Prefixes(Generic[Key]):
    """A sequence's salt leads it in the index, so tenants part at the root."""

    def __init__(self, can_cut: bool) -> None:
        """`can_cut` is false for a model whose state can't be wound back to an earlier token."""
        self.can_cut = can_cut
        self._index: PrefixIndex[Key] = PrefixIndex()

    def extend(self, key: Key, salt: int, tokens: Sequence[int]) -> None:
        self._index.extend(key, tokens if key in self._index else [salt, *tokens])

    def remove(self, key: Key) -> None:
        self._index.remove(key)

    def reusable(self, salt: int, tokens: list[int]) -> tuple[int, Key | None]:
        return self.common(salt, tokens) if self.can_cut else self.whole(salt, tokens)

    def common(self, salt: int, tokens: list[int]) -> tuple[int, Key | None]:
        """The most leading tokens that any sequence shares with these, and that sequence."""
        return _unsalted(self._index.longest([salt, *tokens]))

    def whole(self, salt: int, tokens: list[int]) -> tuple[int, Key | None]:
        """The longest sequence that these tokens begin with, all of it."""
        return _unsalted(self._index.longest_whole([salt, *tokens]))


def _unsalted(match: tuple[int, Key] | None) -> tuple[int, Key | None]:
    return (match[0] - 1, match[1]) if match and match[0] > 1 else (0, None)
