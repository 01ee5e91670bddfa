"""Telling, as it arrives, a title or a summary from the turn that a person is waiting for."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ttft.apis.segments import ASSISTANT, SYSTEM, TOOLS, USER, Segment

_BESIDE_S = 120  # A client makes its side requests this near to a turn.
_ALIKE_OPENING_SHARE = 0.1  # Instructions this near in size are taken for the same, edited.
_SMALL_SHARE = 0.5
_LEAST_OPENING_CHARS = 1000
_QUOTED_CHARS = 80
_LEAST_QUOTED_CHARS = 12  # Fewer words may recur by chance.
_SEARCHED_CHARS = 1 << 16
_KIND_CHARS = 24
_MOST_EARLY_KINDS = 16


@dataclass(frozen=True, slots=True)
class Outward:
    """What a request looks like from outside."""

    has_tools: bool
    is_stream: bool
    is_first: bool  # No answer is among its messages.
    opening_chars: int  # Of its tools and instructions.
    chars: int
    kind: str  # How its text begins.
    question: str  # How its last question begins.
    text: str  # Of a first request without tools, which may quote a conversation.

    @classmethod
    def of(cls, segments: Sequence[Segment], is_stream: bool) -> "Outward":
        roles = {each.role for each in segments}
        is_lone = not roles & {TOOLS, ASSISTANT}
        questions = (each.text for each in reversed(segments) if each.role == USER)
        return cls(
            has_tools=TOOLS in roles,
            is_stream=is_stream,
            is_first=ASSISTANT not in roles,
            opening_chars=sum(len(each.text) for each in segments if each.role in (TOOLS, SYSTEM)),
            chars=sum(len(each.text) for each in segments),
            kind=segments[0].text[:_KIND_CHARS] if segments else "",
            question=next(questions, "")[: 4 * _QUOTED_CHARS].strip()[:_QUOTED_CHARS],
            text="\n".join(s.text for s in segments)[-_SEARCHED_CHARS:] if is_lone else "",
        )

    def is_aside_of(self, turn: "Outward") -> bool:
        if self.has_tools:
            return False
        if turn.has_tools:
            return True
        if not self.is_first or self._opens_like(turn):
            return False
        is_small = self.chars < _SMALL_SHARE * turn.chars
        lacks_opening = is_small and turn.opening_chars >= _LEAST_OPENING_CHARS
        return lacks_opening or (turn.is_stream and not self.is_stream) or self.quotes(turn)

    def quotes(self, turn: "Outward") -> bool:
        """The same question with nothing around it is a retry."""
        is_retry = self.question == turn.question and self.kind == turn.kind
        is_telling = len(turn.question) >= _LEAST_QUOTED_CHARS and not is_retry
        return is_telling and turn.question in self.text

    def _opens_like(self, turn: "Outward") -> bool:
        apart_chars = abs(self.opening_chars - turn.opening_chars)
        return apart_chars < _ALIKE_OPENING_SHARE * turn.opening_chars


class Habits:
    """One client's latest turn, and the kinds of side request that it sends just ahead of one."""

    def __init__(self) -> None:
        self._turn: Outward | None = None
        self._turn_s = 0.0
        self._early_kinds: deque[str] = deque(maxlen=_MOST_EARLY_KINDS)

    def is_side(self, request: Outward, now_s: float) -> bool:
        is_beside = now_s - self._turn_s < _BESIDE_S
        is_aside = bool(self._turn and is_beside and request.is_aside_of(self._turn))
        return is_aside or self.comes_early(request)

    def comes_early(self, request: Outward) -> bool:
        return request.is_first and not request.has_tools and request.kind in self._early_kinds

    def on_turn(self, turn: Outward, now_s: float) -> None:
        """As it begins, and as it ends."""
        self._turn, self._turn_s = turn, now_s

    def on_overtaken(self, request: Outward, turn: Outward) -> bool:
        """A turn came while the request ran. Returns whether that shows it to be its forerunner."""
        is_forerunner = request.quotes(turn) and request.is_aside_of(turn)
        if is_forerunner and request.kind != turn.kind and not self.comes_early(request):
            self._early_kinds.append(request.kind)
        return is_forerunner
