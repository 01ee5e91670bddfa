"""The books of the KV cache: which slot holds which tokens, in which cells."""

from collections import Counter
from dataclasses import dataclass, field

from ttft.schedule.plan import Clear, Move, Share
from ttft.schedule.prefix_index import PrefixIndex


@dataclass(slots=True)
class _Slot:
    tokens: list[int] = field(default_factory=list)
    # One a token, plus those reserved for the step being planned. Slots may share cells.
    cells: list[int] = field(default_factory=list)


class KvMemory:
    """Every change is also queued as a move, for the model to make."""

    def __init__(self, cells: int, slots: int, can_cut: bool) -> None:
        """`can_cut` is false for a model whose state can't be wound back to an earlier token."""
        self._can_cut = can_cut
        self._slots = [_Slot() for _ in range(slots)]
        self._empty = list(reversed(range(slots)))
        self._idle: dict[int, None] = {}  # Cached prefixes, least recently used first.
        self._free_cells = list(range(cells))
        self._users = [0] * cells
        self._index: PrefixIndex[int] = PrefixIndex()
        self._moves: list[Move] = []

    @property
    def free_cells(self) -> int:
        return len(self._free_cells)

    def length(self, slot: int | None) -> int:
        return 0 if slot is None else len(self._slots[slot].tokens)

    def take_moves(self) -> list[Move]:
        moves, self._moves = self._moves, []
        return moves

    def reusable(self, tokens: list[int]) -> int:
        """How many leading tokens need no computing. Changes nothing."""
        return (self._match(tokens) or (0,))[0]

    def _match(self, tokens: list[int]) -> tuple[int, int] | None:
        # The last token is always computed, as its logits are not kept.
        find = self._index.longest if self._can_cut else self._index.longest_whole
        return find(tokens[:-1])

    def open(self, tokens: list[int]) -> int:
        """A slot that holds as much of these tokens as any does. Needs one that is not in use."""
        length, source = self._match(tokens) or (0, None)
        if source is not None and source in self._idle:
            is_extended = self._can_cut and length == self.length(source)
            if is_extended or not (self._empty or len(self._idle) > 1):
                del self._idle[source]
                self._cut(source, length)
                return source
        if not self._empty:
            self._evict(next(slot for slot in self._idle if slot != source))
        slot = self._empty.pop()
        if source is not None:
            self._share(source, slot, length)
        return slot

    def catch_up(self, slot: int, tokens: list[int]) -> None:
        """Take over whatever more of these tokens other requests have computed meanwhile."""
        length, source = self._match(tokens) or (0, slot)
        if length > self.length(slot):
            self._cut(slot, 0)
            self._share(source, slot, length)

    def close(self, slot: int) -> None:
        """The slot's request is over; its tokens stay as a cached prefix."""
        state = self._slots[slot]
        self._release(state, len(state.tokens))
        if state.tokens:
            self._idle[slot] = None
        else:
            self._empty.append(slot)

    def make_room(self, cells: int) -> bool:
        """Evict cached prefixes until this many cells are free, if that can be done."""
        while self.free_cells < cells and self._idle:
            self._evict(next(iter(self._idle)))
        return self.free_cells >= cells

    def reserve(self, slot: int, cells: int) -> None:
        for _ in range(cells):
            self._slots[slot].cells.append(cell := self._free_cells.pop())
            self._users[cell] = 1

    def append(self, slot: int, tokens: list[int]) -> None:
        """These tokens have been computed, into cells reserved for them."""
        self._slots[slot].tokens += tokens
        self._index.extend(slot, tokens)

    def check_books(self) -> None:
        held = Counter(cell for slot in self._slots for cell in slot.cells)
        assert len(held) + self.free_cells == len(self._users), "cells were lost or counted twice"
        assert all(self._users[cell] == count for cell, count in held.items())
        assert all(len(slot.cells) == len(slot.tokens) for slot in self._slots)

    def _evict(self, slot: int) -> None:
        del self._idle[slot]
        self._cut(slot, 0)
        self._empty.append(slot)

    def _share(self, source: int, slot: int, length: int) -> None:
        origin, state = self._slots[source], self._slots[slot]
        state.cells = origin.cells[:length]
        for cell in state.cells:
            self._users[cell] += 1
        self.append(slot, origin.tokens[:length])
        self._moves.append(Share(source, slot, length))
        # Sharing no more than a chat template's opening is no sign that a prefix is in use.
        if source in self._idle and 2 * length >= len(origin.tokens):
            self._idle[source] = self._idle.pop(source)

    def _cut(self, slot: int, length: int) -> None:
        state = self._slots[slot]
        if length < len(state.tokens):
            self._release(state, length)
            del state.tokens[length:]
            self._index.remove(slot)
            if length:
                self._index.extend(slot, state.tokens)
            self._moves.append(Clear(slot, length))

    def _release(self, state: _Slot, keep: int) -> None:
        for cell in state.cells[keep:]:
            self._users[cell] -= 1
            if not self._users[cell]:
                self._free_cells.append(cell)
        del state.cells[keep:]
