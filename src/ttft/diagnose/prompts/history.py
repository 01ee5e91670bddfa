"""The requests seen so far: what a cache holds of them, and which one a new request resembles."""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Generic, TypeVar

from ttft.apis.segments import ASSISTANT, SYSTEM, TOOLS
from ttft.inputs.logged import Logged
from ttft.schedule.prefix_index import PrefixIndex
from ttft.servers.caching import LOOK_BACK_BLOCKS, CacheRules

Value = TypeVar("Value")

# As much text as 12 million tokens, which is more than a real cache keeps.
REMEMBERED_CHARS = 48_000_000
# What remembering takes beside the text.
_BOOKS_CHARS = 2000
_BOOKS_CHARS_A_SEGMENT = 200
_ANCHOR_CHARS = 48
_KIN = 4
_ANCHORED_ANSWERS = 3
_HEAD_SEGMENTS = 4


@dataclass(eq=False, slots=True)
class Sent:
    logged: Logged
    text: str  # Each segment, then a separator.
    ends: list[int]  # Of the segments, in `text`.
    chains: list[int]  # Of the segments: a hash of the model and of all up to its end.
    has_rewritten_history: bool = False

    @property
    def held_chars(self) -> int:
        return len(self.text) + _BOOKS_CHARS_A_SEGMENT * len(self.ends) + _BOOKS_CHARS

    @classmethod
    def of(cls, logged: Logged) -> "Sent":
        texts = [segment.text for segment in logged.segments]
        chains = accumulate(
            texts, lambda chain, text: hash((chain, text)), initial=hash(logged.model)
        )
        ends = list(accumulate(len(text) + 1 for text in texts))
        return cls(logged._replace(body={}), "\0".join(texts) + "\0", ends, list(chains)[1:])


@dataclass(slots=True)
class _Recent(Generic[Value]):
    """Forgets what has not been set in two turns of `age`."""

    new: dict[Hashable, Value] = field(default_factory=dict)
    old: dict[Hashable, Value] = field(default_factory=dict)

    def get(self, key: Hashable) -> Value | None:
        return self.new.get(key, self.old.get(key))

    def age(self) -> None:
        self.new, self.old = {}, self.new


class History:
    def __init__(self) -> None:
        self._indexes: dict[str, PrefixIndex[Sent]] = {}
        self._order: deque[Sent] = deque()
        self._chars = 0
        self._chars_since_ageing = 0
        self._by_last_chain: _Recent[bool] = _Recent()
        self._by_anchor: _Recent[Sent] = _Recent()
        self._kin: _Recent[tuple[str, ...]] = _Recent()
        self._used_at: _Recent[float] = _Recent()
        self._written_at: _Recent[float] = _Recent()

    def longest(self, seen: Sent) -> tuple[int, Sent | None]:
        index = self._indexes.get(seen.logged.model)
        return (index and index.longest(seen.text)) or (0, None)

    def is_next_turn(self, seen: Sent) -> bool:
        """Whether it is an earlier request, whole, then the answer to that, and then more."""
        roles = [segment.role for segment in seen.logged.segments]
        for number in range(len(roles) - 1, 0, -1):
            if roles[number] == ASSISTANT and roles[number - 1] != ASSISTANT:
                return bool(self._by_last_chain.get(seen.chains[number - 1]))
        return False

    def look_alikes(self, seen: Sent, nearest: Sent | None) -> list[Sent]:
        """The previous turn of its conversation, if that can be told; else any look-alikes."""
        for anchor in _turn_anchors(seen):
            if earlier := self._by_anchor.get(anchor):
                return [earlier] if nearest is None or nearest is earlier else [earlier, nearest]
        others = (self._by_anchor.get(anchor) for anchor in _head_anchors(seen))
        return list(dict.fromkeys(filter(None, (*others, nearest))))

    def kin(self, seen: Sent) -> tuple[str, ...]:
        """The last few requests that began as this does, or else of any kind."""
        own = self._kin.get((seen.logged.model, seen.text[:_ANCHOR_CHARS])) or ()
        return own if len(own) >= _KIN else self._kin.get(seen.logged.model) or ()

    def unexpired(self, seen: Sent, shared: int, rules: CacheRules) -> int:
        """How much of the shared prefix was last used recently enough."""
        if rules.retention_s is None or seen.logged.at_s is None:
            return shared
        since_s = seen.logged.at_s - rules.retention_s
        fresh = 0
        for end, chain in ((0, seen.logged.model), *zip(seen.ends, seen.chains, strict=True)):
            if end > shared:
                break
            if (used_at := self._used_at.get(chain)) is not None and used_at < since_s:
                return fresh
            fresh = end
        return shared

    def at_breakpoints(self, seen: Sent, shared: int, rules: CacheRules) -> int:
        """The longest part of it that ends where an earlier request set a breakpoint."""
        found = 0
        for marked in _breakpoints(seen, rules):
            for number in range(marked, max(marked - LOOK_BACK_BLOCKS, -1), -1):
                is_written = self._written_at.get(seen.chains[number]) is not None
                if is_written and seen.ends[number] <= shared:
                    found = max(found, seen.ends[number])
                    break
        return found

    def add(self, seen: Sent, rules: CacheRules) -> None:
        model, at_s = seen.logged.model, seen.logged.at_s
        self._indexes.setdefault(model, PrefixIndex()).extend(seen, seen.text)
        self._order.append(seen)
        self._by_last_chain.new[seen.chains[-1]] = True
        self._by_anchor.new.update(
            dict.fromkeys((*_turn_anchors(seen), *_head_anchors(seen)), seen)
        )
        for key in (model, (model, seen.text[:_ANCHOR_CHARS])):
            self._kin.new[key] = (*(self._kin.get(key) or ())[1 - _KIN :], seen.text)
        if at_s is not None and rules.retention_s:
            self._used_at.new.update(dict.fromkeys((model, *seen.chains), at_s))
        for number in _breakpoints(seen, rules):
            self._written_at.new[seen.chains[number]] = at_s or 0.0

        self._chars += seen.held_chars
        self._chars_since_ageing += seen.held_chars
        while self._chars > REMEMBERED_CHARS and len(self._order) > 1:
            old = self._order.popleft()
            self._indexes[old.logged.model].remove(old)
            self._chars -= old.held_chars
        if self._chars_since_ageing > REMEMBERED_CHARS:
            self._chars_since_ageing = 0
            self._by_last_chain.age()
            self._by_anchor.age()
            self._kin.age()
            self._used_at.age()
            self._written_at.age()


def _breakpoints(seen: Sent, rules: CacheRules) -> list[int]:
    if rules.marker is None:
        return []
    marked = [number for number, each in enumerate(seen.logged.segments) if each.is_breakpoint]
    return [*marked, len(seen.ends) - 1] if rules.marks_the_end else marked


def _turn_anchors(seen: Sent) -> Iterator[Hashable]:
    """Its last few answers, each with what led to it, and then its last question."""
    segments = seen.logged.segments
    answers = [n for n in range(len(segments) - 1, 0, -1) if segments[n].role == ASSISTANT]
    for number in answers[:_ANCHORED_ANSWERS]:
        yield hash((seen.logged.model, segments[number - 1].text, segments[number].text))
    if answers:
        yield hash((seen.logged.model, segments[answers[0] - 1].text))
    else:
        yield hash((seen.logged.model, segments[-1].text))


def _head_anchors(seen: Sent) -> Iterator[Hashable]:
    """Places in its instructions that a change at their start leaves alone."""
    segments, model = seen.logged.segments, seen.logged.model
    heads = [each.text for each in segments[:_HEAD_SEGMENTS] if each.role in (SYSTEM, TOOLS)]
    longest = max(heads, key=len, default=segments[0].text)
    middle = longest.find("\n", len(longest) // 8) + 1
    yield hash((model, longest[-_ANCHOR_CHARS:]))
    yield hash((model, longest[middle : middle + _ANCHOR_CHARS]))
    yield model
