"""Lining a request up against an earlier one, to find what repeats and what stands in its way."""

from dataclasses import dataclass, field

from ttft.apis.segments import ASSISTANT, SYSTEM, TOOLS, Segment
from ttft.diagnose.prompts.changes import (
    SMALL_CHARS,
    Why,
    are_keys_reordered,
    is_timestamp,
    matches,
    why_text_differs,
    why_tools_differ,
)
from ttft.diagnose.prompts.history import Sent
from ttft.schedule.prefix_index import common_length

_DISTINCT_CHARS = 40  # A shorter message may well recur by chance.
_EXCERPT_CHARS = 36


@dataclass(slots=True)
class Break:
    why: Why
    segment: Segment
    theirs: Segment
    at: int = 0
    their_at: int = 0
    repeated_chars: int = 0  # From here to the next break, that no cache serves now.

    def excerpts(self) -> tuple[str, str]:
        def around(text: str, at: int) -> str:
            start, end = max(at - _EXCERPT_CHARS // 2, 0), at + _EXCERPT_CHARS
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
    _is_after_evidence: bool = False
    _may_be_chance: bool = False

    @property
    def repeated_chars(self) -> int:
        return sum(each.repeated_chars for each in self.breaks)

    def run(self) -> "Alignment":
        ours, theirs = self.seen.logged.segments, self.earlier.logged.segments
        place = first = common_length(self.seen.chains, self.earlier.chains)
        places: dict[str, list[int]] = {}
        for number in range(first, len(theirs)):
            places.setdefault(theirs[number].text, []).append(number)
        last_shared = max(
            (n for n in range(first, len(ours)) if ours[n].text in places), default=-1
        )
        is_in_step = True
        for number in range(first, len(ours)):
            if place >= len(theirs):
                break
            segment, other = ours[number], theirs[place]
            if (found := self._find(number, places, place)) is not None:
                if found > place and is_in_step:
                    is_turn = other.role not in (SYSTEM, TOOLS) and self._has_answer(
                        place, found + 1
                    )
                    self._break(Why.SLIDING if is_turn else Why.EVIDENCE_FIRST, segment, other)
                is_turn = any(
                    each.role == ASSISTANT for each in ours[max(number - 1, 0) : number + 2]
                )
                self._repeat(number, 0, len(segment.text), is_turn)
                place, is_in_step = found + 1, True
            elif (
                segment.role in (SYSTEM, TOOLS) or number < last_shared or self._is_opening(number)
            ):
                is_new = other.role != segment.role or any(
                    o.text == other.text for o in ours[number:]
                )
                if is_new or (not is_in_step and segment.role != SYSTEM):
                    if is_in_step:
                        self._break(self._why_replaced(number), segment, other)
                    is_in_step = False
                else:
                    is_in_step = self._compare(number, other)
                place += not is_new
            else:
                break
        return self

    def _find(self, number: int, places: dict[str, list[int]], since: int) -> int | None:
        ours, theirs = self.seen.logged.segments, self.earlier.logged.segments
        for place in places.get(ours[number].text, ()):
            following = [
                each.text
                for each in (*ours[number + 1 : number + 2], *theirs[place + 1 : place + 2])
            ]
            is_sure = len(ours[number].text) >= _DISTINCT_CHARS or following[:1] == following[1:]
            if place == since or (place > since and is_sure):
                return place
        return None

    def _has_answer(self, start: int, end: int) -> bool:
        return any(each.role == ASSISTANT for each in self.earlier.logged.segments[start : end + 1])

    def _is_opening(self, number: int) -> bool:
        """The first message of a conversation often holds the instructions too."""
        return all(each.role != ASSISTANT for each in self.seen.logged.segments[: number + 1])

    def _why_replaced(self, number: int) -> Why:
        segment, following = (
            self.seen.logged.segments[number],
            self.seen.logged.segments[number + 1 :],
        )
        if segment.role == TOOLS:
            return Why.TOOL_SET
        is_turn = segment.role != SYSTEM and any(
            each.role == ASSISTANT for each in (segment, *following[:1])
        )
        is_summary = "summary" in segment.text[:200].lower()
        return Why.REWRITTEN if is_turn or is_summary else Why.EVIDENCE_FIRST

    def _compare(self, number: int, other: Segment) -> bool:
        """Returns whether the two end alike."""
        segment = self.seen.logged.segments[number]
        ours, theirs, at = segment.text, other.text, common_length(segment.text, other.text)
        if segment.role == TOOLS:
            self._break(why := why_tools_differ(ours, theirs), segment, other, at, at)
            if why is not Why.TOOL_SET:
                self._repeat(number, at, len(ours), is_sure=True)
            return True
        if len(ours) == len(theirs) and are_keys_reordered(ours, theirs):
            self._break(Why.KEY_ORDER, segment, other, at, at)
            self._repeat(number, at, len(ours), is_sure=True)
            return True
        found = list(matches(ours, theirs))
        self._may_be_chance |= segment.role != SYSTEM and any(m.follows_much for m in found)
        for match in found:
            why = why_text_differs(ours, theirs, match)
            if why is Why.EVIDENCE_FIRST:
                if not self._is_after_evidence and is_timestamp(ours, theirs, match):
                    self._break(Why.TIMESTAMP, segment, other, match.changed, match.their_changed)
                is_summary = "summary" in ours[max(match.changed - 200, 0) : match.changed].lower()
                why = Why.REWRITTEN if is_summary else self._why_replaced(number)
            # Whatever else differs among retrieved passages is part of the same change.
            if not (self._is_after_evidence and self.breaks[-1].segment is segment):
                self._break(why, segment, other, match.changed, match.their_changed)
            self._repeat(number, match.start, match.end, is_sure=False)
        return segment.role == SYSTEM or ours[-SMALL_CHARS:] == theirs[-SMALL_CHARS:]

    def _break(
        self, why: Why, segment: Segment, theirs: Segment, at: int = 0, their_at: int = 0
    ) -> None:
        self.breaks.append(Break(why, segment, theirs, at, their_at))
        self._is_after_evidence |= why is Why.EVIDENCE_FIRST

    def _repeat(self, number: int, start: int, end: int, is_sure: bool) -> None:
        """A passage that two searches both happened to find is not stable text."""
        text = self.seen.logged.segments[number].text
        if (self._is_after_evidence or self._may_be_chance) and not is_sure:
            middle = text[(start + end) // 2 :][: min(_DISTINCT_CHARS, (end - start) // 2)]
            if not all(middle in other for other in self.kin):
                return
        offset = self.seen.ends[number] - len(text) - 1
        start, end = max(offset + start, self.shared), offset + end
        if end > start and self.breaks:
            self.breaks[-1].repeated_chars += end - start
            self.repeats.append((start, end))
