"""Which of many token sequences shares the longest prefix with a new one."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Tokens = Any  # Lists of token ids, or texts: one kind throughout an index.

_NEAR = 16


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Bisects on slices, which compare at the speed of C."""
    low, high = 0, min(len(first), len(second))
    if first[:_NEAR] != second[:_NEAR]:  # Most differences come early.
        high = min(high, _NEAR)
    if first[:high] == second[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle
    return low


class _Node(Generic[Key]):
    __slots__ = ("children", "keys", "parent", "tokens")

    def __init__(self, tokens: Tokens, parent: "_Node[Key] | None") -> None:
        self.tokens = tokens
        self.parent = parent
        self.children: dict[object, _Node[Key]] = {}
        self.keys: dict[Key, None] = {}  # Those that end here, in a repeatable order.


class PrefixIndex(Generic[Key]):
    """A radix tree. Every leaf holds a key, so any path down leads to one."""

    def __init__(self) -> None:
        self._root: _Node[Key] = _Node([], None)
        self._ends: dict[Key, _Node[Key]] = {}

    def __len__(self) -> int:
        return len(self._ends)

    def __contains__(self, key: Key) -> bool:
        return key in self._ends

    def extend(self, key: Key, tokens: Tokens) -> None:
        """Append tokens to the sequence under `key`, which starts empty."""
        start = node = self._ends.get(key, self._root)
        if node.parent and len(node.keys) == 1 and not node.children:  # Its own leaf just grows.
            node.tokens += tokens
            return
        rest = tokens[:]
        start.keys.pop(key, None)
        while rest:
            child = node.children.get(rest[0])
            if child is None:
                child = node.children[rest[0]] = _Node(rest, node)
            shared = common_length(child.tokens, rest)
            node = child if shared == len(child.tokens) else self._split(child, shared)
            rest = rest[shared:]
        node.keys[key] = None
        self._ends[key] = node
        self._tidy(start)

    def remove(self, key: Key) -> None:
        if (node := self._ends.pop(key, None)) is not None:
            del node.keys[key]
            self._tidy(node)

    def longest(self, tokens: Tokens) -> tuple[int, Key] | None:
        """The most leading tokens that any sequence shares with these, and one such sequence."""
        node, length = self._walk(tokens, lambda node, length: None)
        if not length:
            return None
        while not node.keys:
            node = next(iter(node.children.values()))
        return length, next(iter(node.keys))

    def longest_whole(self, tokens: Tokens) -> tuple[int, Key] | None:
        """The longest sequence that these tokens begin with, all of it."""
        found: list[tuple[int, Key]] = []
        self._walk(tokens, lambda node, length: found.extend((length, key) for key in node.keys))
        return found[-1] if found else None

    def _walk(
        self, tokens: Tokens, on_whole_node: Callable[[_Node[Key], int], None]
    ) -> tuple[_Node[Key], int]:
        node, length = self._root, 0
        while length < len(tokens) and (child := node.children.get(tokens[length])):
            shared = common_length(child.tokens, tokens[length : length + len(child.tokens)])
            node, length = child, length + shared
            if shared < len(child.tokens):
                break
            on_whole_node(node, length)
        return node, length

    @staticmethod
    def _split(node: _Node[Key], length: int) -> _Node[Key]:
        """Returns the new upper part. The lower stays the same object, as keys point to it."""
        assert node.parent is not None
        upper = node.parent.children[node.tokens[0]] = _Node(node.tokens[:length], node.parent)
        node.tokens, node.parent = node.tokens[length:], upper
        upper.children[node.tokens[0]] = node
        return upper

    @staticmethod
    def _tidy(node: _Node[Key]) -> None:
        """Drop a branch that leads to no key, and join a node to its only child."""
        while (parent := node.parent) is not None and not node.keys and len(node.children) < 2:
            if node.children:
                (child,) = node.children.values()
                node.tokens += child.tokens
                child.tokens, child.parent = node.tokens, parent
                parent.children[child.tokens[0]] = child
                return
            del parent.children[node.tokens[0]]
            node = parent
