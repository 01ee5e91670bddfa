"""The books of the KV cache: which slot holds which tokens, in which cells."""

from dataclasses import dataclass, field
from typing import Any

from ttft.schedule.cells import Cells
from ttft.schedule.plan import Clear, Move, Request, Restore, Save, Share
from ttft.schedule.prefixes import Prefixes
from ttft.schedule.shelf import WORTH_MOVING_TOKENS, Shelf, Stored


@dataclass(slots=True)
class _Slot:
    salt: int = 0
    tokens: list[int] = field(default_factory=list)
    was_offered: bool = False  # To the shelf, since it last grew.


class KvMemory:
    """Every change is also queued as a move, for the model to make.

    Whoever makes a `Save` puts its result on the shelf.
    """

    def __init__(self, cells: int, slots: int, shelf: Shelf[Any]) -> None:
        self.can_cut = shelf.prefixes.can_cut
        self._shelf = shelf
        self._slots = [_Slot() for _ in range(slots)]
        self._empty = list(reversed(range(slots)))
        self._idle: dict[int, None] = {}  # Cached prefixes, least recently used first.
        self._cells = Cells(cells, slots)  # One a token, plus those reserved for the next step.
        self._live: Prefixes[int] = Prefixes(self.can_cut)
        self._moves: list[Move] = []

    @property
    def free_cells(self) -> int:
        return self._cells.free

    def length(self, slot: int | None) -> int:
        return 0 if slot is None else len(self._slots[slot].tokens)

    def take_moves(self) -> list[Move]:
        moves, self._moves = self._moves, []
        return moves

    def reusable(self, request: Request) -> int:
        """How many leading tokens need no computing. Changes nothing."""
        live = self._live_match(request)[0]
        return self._shelf_match(request, live)[0] or live

    def seen(self, request: Request) -> int:
        """How many leading tokens any known sequence shares, reusable or not."""
        tiers: tuple[Prefixes[Any], ...] = (self._live, self._shelf.prefixes)
        return max(tier.common(request.salt, request.tokens[:-1])[0] for tier in tiers)

    def _live_match(self, request: Request) -> tuple[int, int | None]:
        # The last token is always computed, as its logits are not kept.
        return self._live.reusable(request.salt, request.tokens[:-1])

    def _shelf_match(self, request: Request, to_beat: int) -> tuple[int, Stored[Any] | None]:
        match = self._shelf.prefixes.reusable(request.salt, request.tokens[:-1])
        return match if match[0] >= to_beat + WORTH_MOVING_TOKENS else (0, None)

    def open(self, request: Request) -> int:
        """A slot that holds as much of the request as any does. Needs one that is not in use."""
        length, source = self._live_match(request)
        if source is not None and source in self._idle:
            is_extended = self.can_cut and length == self.length(source)
            if is_extended or not (self._empty or len(self._idle) > 1):
                del self._idle[source]
                if length < self.length(source):
                    self.save(source)
                self._cut(source, length)
                return source
        if not self._empty:
            self._evict(next(slot for slot in self._idle if slot != source))
        slot = self._empty.pop()
        self._slots[slot].salt = request.salt
        if source is not None:
            self._share(source, slot, length)
        return slot

    def catch_up(self, slot: int, request: Request) -> None:
        """Take over whatever more of the request others have computed, or the shelf holds."""
        length, source = self._live_match(request)
        if source is not None and length > self.length(slot):
            self._cut(slot, 0)
            self._share(source, slot, length)
        length, stored = self._shelf_match(request, self.length(slot))
        if (
            stored
            and len(stored.tokens) <= self._cells.total
            and self.make_room(len(stored.tokens))
        ):
            self._cut(slot, 0)
            self.reserve(slot, len(stored.tokens))
            self.append(slot, stored.tokens)
            self._moves.append(Restore(stored, slot))
            self._shelf.touch(stored)
            self._cut(slot, length)

    def close(self, slot: int) -> None:
        """The slot's request is over; its tokens stay as a cached prefix."""
        self.unreserve(slot)
        if self.length(slot):
            self._idle[slot] = None
        else:
            self._empty.append(slot)

    def make_room(self, cells: int) -> bool:
        """Evict cached prefixes until this many cells are free, if that can be done."""
        while self._cells.free < cells and self._idle:
            self._evict(next(iter(self._idle)))
        return self._cells.free >= cells

    def reserve(self, slot: int, cells: int) -> None:
        self._cells.add(slot, cells)

    def unreserve(self, slot: int) -> None:
        self._cells.cut(slot, self.length(slot))

    def append(self, slot: int, tokens: list[int]) -> None:
        """These tokens have been computed, into cells reserved for them."""
        state = self._slots[slot]
        state.tokens += tokens
        state.was_offered = False
        self._live.extend(slot, state.salt, tokens)

    def save(self, slot: int) -> None:
        state = self._slots[slot]
        state.was_offered = True
        if self._shelf.lacks(state.salt, state.tokens):
            self._moves.append(Save(slot, state.salt, state.tokens.copy()))

    def save_one_idle(self) -> bool:
        """Offer the shelf one cached prefix, newest first. False if it has been offered all."""
        for slot in reversed(self._idle):
            if not self._slots[slot].was_offered:
                self.save(slot)
                return True
        return False

    def wipe(self) -> None:
        """Forget every cached prefix, and save none: the model's state can't be trusted."""
        while self._idle:
            self._cut(slot := self._idle.popitem()[0], 0)
            self._empty.append(slot)
        self._moves = [Clear(slot, 0) for slot in range(len(self._slots))]

    def check_books(self) -> None:
        self._cells.check_books()
        assert self._cells.counts == [len(slot.tokens) for slot in self._slots]

    def _evict(self, slot: int) -> None:
        del self._idle[slot]
        self.save(slot)
        self._cut(slot, 0)
        self._empty.append(slot)

    def _share(self, source: int, slot: int, length: int) -> None:
        origin = self._slots[source]
        self._cells.share(source, slot, length)
        self.append(slot, origin.tokens[:length])
        self._moves.append(Share(source, slot, length))
        # Sharing no more than a chat template's opening is no sign that a prefix is in use.
        if source in self._idle and 2 * length >= len(origin.tokens):
            self._idle[source] = self._idle.pop(source)

    def _cut(self, slot: int, length: int) -> None:
        state = self._slots[slot]
        if length < len(state.tokens):
            self._cells.cut(slot, length)
            del state.tokens[length:]
            self._live.remove(slot)
            if length:
                self._live.extend(slot, state.salt, state.tokens)
            self._moves.append(Clear(slot, length))
