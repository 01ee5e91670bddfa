"""Lining a request up against an earlier one, to find what repeats and what stands in its way."""

from dataclasses import dataclass, field

from ttft.apis.segments import ASSISTANT, RESULT, SYSTEM, TOOLS, Segment
from ttft.diagnose.prompts.changes import (
    OF_HISTORY,
    SMALL_CHARS,
    Why,
    are_keys_reordered,
    has_slid,
    is_timestamp,
    matches,
    why_text_differs,
    why_tools_differ,
)
from ttft.diagnose.prompts.history import Sent
from ttft.schedule.prefix_index import common_length

_DISTINCT_CHARS = 40  # A shorter message may well recur by chance.
_EXCERPT_CHARS = 36
_HEADING_CHARS = 200  # A summary says that it is one this near its start.


@dataclass(slots=True)
class Break:
    why: Why
    segment: Segment
    theirs: Segment
    at: int = 0
    their_at: int = 0
    repeated_chars: int = 0  # From here to the next break, that no cache serves now.

    @property
    def edits_result(self) -> bool:
        return self.why is Why.REWRITTEN and self.segment.role == self.theirs.role == RESULT

    def excerpts(self) -> tuple[str, str]:
        def around(text: str, at: int) -> str:
            start = max(at - _EXCERPT_CHARS // 2, 0)
            end = at + _EXCERPT_CHARS
            words = " ".join(text[start:end].split())
            return f"{'…' if start else ''}{words}{'…' if end < len(text) else ''}"

        return around(self.segment.text, self.at), around(self.theirs.text, self.their_at)


@dataclass(slots=True)
class Alignment:
    seen: Sent
    earlier: Sent
    shared: int  # Characters that it shares from the start with any request.
    kin: tuple[str, ...]
    breaks: list[Break] = field(default_factory=list)
    repeats: list[tuple[int, int]] = field(default_factory=list)  # Stretches of `seen.text`.
    _is_in_step: bool = True  # The last segments of the two ended alike.
    _is_after_evidence: bool = False
    _may_be_chance: bool = False

    @property
    def repeated_chars(self) -> int:
        return sum(each.repeated_chars for each in self.breaks)

    @property
    def _ours(self) -> list[Segment]:
        return self.seen.logged.segments

    @property
    def _theirs(self) -> list[Segment]:
        return self.earlier.logged.segments

    def run(self) -> "Alignment":
        """Walk both from where they part. `number` counts our segments, and `place` theirs."""
        ours, theirs = self._ours, self._theirs
        first = common_length(self.seen.chains, self.earlier.chains)
        places: dict[str, list[int]] = {}
        for place in range(first, len(theirs)):
            places.setdefault(theirs[place].text, []).append(place)
        shared_numbers = (n for n in range(first, len(ours)) if ours[n].text in places)
        last_shared = max(shared_numbers, default=-1)
        place = first
        for number in range(first, len(ours)):
            if place >= len(theirs):
                break
            is_instruction = ours[number].role in (SYSTEM, TOOLS)
            if (found := self._find(number, places, place)) is not None:
                self._match(number, place, found)
                place = found + 1
            elif is_instruction or number < last_shared or self._is_opening(number):
                place = self._mismatch(number, place)
            else:
                break
        return self

    def _match(self, number: int, place: int, found: int) -> None:
        """Ours is theirs at `found`, so any of theirs from `place` to there were left out."""
        segment, other = self._ours[number], self._theirs[place]
        if found > place and self._is_in_step:
            drops_turn = other.role not in (SYSTEM, TOOLS) and self._has_answer(place, found + 1)
            self._break(Why.SLIDING if drops_turn else Why.EVIDENCE_FIRST, segment, other)
        neighbours = self._ours[max(number - 1, 0) : number + 2]
        is_turn = any(each.role == ASSISTANT for each in neighbours)
        self._repeat(number, 0, len(segment.text), is_sure=is_turn)
        self._is_in_step = True

    def _mismatch(self, number: int, place: int) -> int:
        """Ours was inserted, or took the place of theirs. Returns their next place."""
        segment, other = self._ours[number], self._theirs[place]
        is_inserted = other.role != segment.role or any(
            later.text == other.text for later in self._ours[number:]
        )
        if is_inserted or (not self._is_in_step and segment.role != SYSTEM):
            if self._is_in_step:
                self._break(self._why_replaced(number, other), segment, other)
            self._is_in_step = False
        else:
            self._is_in_step = self._compare(number, other)
        return place if is_inserted else place + 1

    def _find(self, number: int, places: dict[str, list[int]], since: int) -> int | None:
        text = self._ours[number].text
        for place in places.get(text, ()):
            if place == since:
                return place
            is_sure = len(text) >= _DISTINCT_CHARS or self._agree(number + 1, place + 1)
            if place > since and is_sure and not self._is_read_again(number, place):
                return place
        return None

    def _agree(self, number: int, place: int) -> bool:
        ours = [each.text for each in self._ours[number : number + 1]]
        return ours == [each.text for each in self._theirs[place : place + 1]]

    def _is_read_again(self, number: int, place: int) -> bool:
        """Another call that gave the same result, as when a file is read twice, is new text."""
        return self._ours[number].role == RESULT and not self._agree(number - 1, place - 1)

    def _has_answer(self, start: int, end: int) -> bool:
        return any(each.role == ASSISTANT for each in self._theirs[start : end + 1])

    def _is_opening(self, number: int) -> bool:
        """The first message of a conversation often holds the instructions too."""
        return all(each.role != ASSISTANT for each in self._ours[: number + 1])

    def _why_replaced(self, number: int, other: Segment) -> Why:
        segment = self._ours[number]
        if segment.role == TOOLS:
            return Why.TOOL_SET
        if segment.role == other.role == RESULT:
            return Why.REWRITTEN
        is_turn = segment.role != SYSTEM and any(
            each.role == ASSISTANT for each in self._ours[number : number + 2]
        )
        is_summary = "summary" in segment.text[:_HEADING_CHARS].lower()
        return Why.REWRITTEN if is_turn or is_summary else Why.EVIDENCE_FIRST

    def _compare(self, number: int, other: Segment) -> bool:
        """Returns whether the two end alike."""
        segment = self._ours[number]
        ours, theirs = segment.text, other.text
        at = common_length(ours, theirs)
        if segment.role == TOOLS:
            why = why_tools_differ(ours, theirs)
            self._break(why, segment, other, at, at)
            if why is not Why.TOOL_SET:
                self._repeat(number, at, len(ours), is_sure=True)
            return True
        if len(ours) == len(theirs) and are_keys_reordered(ours, theirs):
            self._break(Why.KEY_ORDER, segment, other, at, at)
            self._repeat(number, at, len(ours), is_sure=True)
            return True
        found = list(matches(ours, theirs))
        if len(self._ours) == 1 and found and has_slid(ours, theirs, found[0]):
            self._break(Why.SLIDING, segment, other, at, at)
            self._repeat(number, found[0].start, found[0].end, is_sure=True)
            return False
        self._may_be_chance |= segment.role != SYSTEM and any(m.follows_much for m in found)
        for match in found:
            why = why_text_differs(ours, theirs, match)
            if why is Why.EVIDENCE_FIRST:
                if not self._is_after_evidence and is_timestamp(ours, theirs, match):
                    self._break(Why.TIMESTAMP, segment, other, match.changed, match.their_changed)
                heading = ours[max(match.changed - _HEADING_CHARS, 0) : match.changed]
                is_summary = segment.role != RESULT and "summary" in heading.lower()
                why = Why.REWRITTEN if is_summary else self._why_replaced(number, other)
            # Whatever else differs among retrieved passages is part of the same change.
            if not (self._is_after_evidence and self.breaks[-1].segment is segment):
                self._break(why, segment, other, match.changed, match.their_changed)
            self._repeat(number, match.start, match.end, is_sure=False)
        return segment.role == SYSTEM or ours[-SMALL_CHARS:] == theirs[-SMALL_CHARS:]

    def _break(
        self, why: Why, segment: Segment, theirs: Segment, at: int = 0, their_at: int = 0
    ) -> None:
        is_conversation = segment.role not in (SYSTEM, TOOLS)
        if is_conversation and self.breaks and self.breaks[-1].why in OF_HISTORY:
            return  # One edit of the history may touch many of its messages.
        self.breaks.append(Break(why, segment, theirs, at, their_at))
        self._is_after_evidence |= why is Why.EVIDENCE_FIRST

    def _repeat(self, number: int, start: int, end: int, is_sure: bool) -> None:
        """A passage that two searches both happened to find is not stable text."""
        text = self._ours[number].text
        if (self._is_after_evidence or self._may_be_chance) and not is_sure:
            middle = text[(start + end) // 2 :][: min(_DISTINCT_CHARS, (end - start) // 2)]
            if not all(middle in other for other in self.kin):
                return
        offset = self.seen.ends[number] - len(text) - 1
        start = max(offset + start, self.shared)
        end += offset
        if end > start and self.breaks:
            self.breaks[-1].repeated_chars += end - start
            self.repeats.append((start, end))
