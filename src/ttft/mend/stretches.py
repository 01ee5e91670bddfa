"""Learning which stretches of a text keep changing, from one turn's version and the next's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ttft.mend.differences import PARAGRAPH_BREAK, Replacement, is_edit

MOST_MOVED_CHARS = 16_000
_REMEMBERED_TURNS = 8  # After so many, a stretch that changed once is taken to have been an edit.
_NEAR_CHARS = 1000


@dataclass(frozen=True, slots=True)
class ChangingStretch:
    """Of the latest version. One that is not moved has changed once, and may again."""

    start: int
    end: int
    is_moved: bool
    is_listing: bool  # Its lines come and go, where others only change their values.
    quiet_turns: int = 0
    ending: str = ""  # The blank space that it first ended with, which stays in place.

    @property
    def chars(self) -> int:
        return self.end - self.start


@dataclass(slots=True)
class _Overlap:
    """Known stretches and differences that touch each other, in the old version."""

    start: int
    end: int
    stretches: list[ChangingStretch]
    differences: list[Replacement]


def followed(
    stretches: Sequence[ChangingStretch],
    old: str,
    new: str,
    found: Sequence[Replacement],
    is_first_chance: bool,
) -> list[ChangingStretch]:
    """A stretch is moved at its second change, or at its first if that came as soon as it could."""
    result: list[ChangingStretch] = []
    fresh = []
    growth = 0
    for overlap in _overlaps(stretches, found):
        start = overlap.start + growth
        growth += sum(each.growth for each in overlap.differences)
        stretch = _after(overlap, start, overlap.end + growth, old, new, is_first_chance)
        if not overlap.stretches:
            fresh.append(stretch)
        if stretch.is_moved or stretch.quiet_turns < _REMEMBERED_TURNS:
            result.append(stretch)
    for stretch in fresh:
        if stretch in result and (wider := _widened(stretch, result, new)):
            result = _with(wider, result, new)
    return [each for each in result if each.chars <= MOST_MOVED_CHARS]


def _overlaps(stretches: Sequence[ChangingStretch], found: Sequence[Replacement]) -> list[_Overlap]:
    singles = [_Overlap(each.start, each.end, [each], []) for each in stretches]
    singles += (_Overlap(each.old_start, each.old_end, [], [each]) for each in found)
    joined: list[_Overlap] = []
    for single in sorted(singles, key=lambda each: each.start):
        if joined and single.start <= joined[-1].end:
            joined[-1].end = max(joined[-1].end, single.end)
            joined[-1].stretches += single.stretches
            joined[-1].differences += single.differences
        else:
            joined.append(single)
    return joined


def _after(
    overlap: _Overlap, start: int, end: int, old: str, new: str, is_first_chance: bool
) -> ChangingStretch:
    known = overlap.stretches
    if not overlap.differences and len(known) == 1:
        return replace(known[0], start=start, end=end, quiet_turns=known[0].quiet_turns + 1)
    is_replaced = all(each.is_replacement for each in overlap.differences)
    only_values = all(_only_edits(each, old, new) for each in overlap.differences)
    return ChangingStretch(
        start=start,
        end=end,
        is_moved=bool(known) or (is_first_chance and is_replaced),
        is_listing=not only_values or any(each.is_listing for each in known),
        ending=known[-1].ending if known else _ending(new[start:end]),
    )


def _only_edits(difference: Replacement, old: str, new: str) -> bool:
    old_lines = old[difference.old_start : difference.old_end].splitlines()
    new_lines = new[difference.new_start : difference.new_end].splitlines()
    return len(old_lines) == len(new_lines) and all(map(is_edit, old_lines, new_lines))


def _ending(text: str) -> str:
    return text[len(text.rstrip()) :] if text.strip() else "\n"


def _widened(
    fresh: ChangingStretch, stretches: list[ChangingStretch], text: str
) -> tuple[int, int] | None:
    """A block changes in another place each time, and every new place would cost a miss."""
    start, end = _in_paragraphs(fresh.start, fresh.end, text)
    others = [each for each in stretches if each is not fresh]
    earlier = [each for each in others if each.is_moved or each.quiet_turns]
    is_in_a_block = any(start <= each.start and each.end <= end for each in earlier)
    near = [
        each
        for each in earlier
        if (each.is_listing or not each.is_moved)
        and max(each.start - fresh.end, fresh.start - each.end) <= _NEAR_CHARS
    ]
    if near:
        start, end = min(start, near[0].start), max(end, near[-1].end)
        return _in_paragraphs(start, end, text)
    return (start, end) if is_in_a_block or (fresh.is_moved and fresh.is_listing) else None


def _in_paragraphs(start: int, end: int, text: str) -> tuple[int, int]:
    """Widened to whole paragraphs, unless those are much of the text and so no block within it."""
    before = text.rfind(PARAGRAPH_BREAK, 0, start)
    after = text.find(PARAGRAPH_BREAK, max(end - 1, 0))
    wide_start = 0 if before < 0 else before + len(PARAGRAPH_BREAK)
    wide_end = len(text) if after < 0 else max(after + 1, end)
    is_block = wide_end - wide_start <= min(len(text) / 2, MOST_MOVED_CHARS)
    return (wide_start, wide_end) if is_block else (start, end)


def _with(
    wider: tuple[int, int], stretches: list[ChangingStretch], text: str
) -> list[ChangingStretch]:
    start, end = wider
    inside = [each for each in stretches if each.start <= end and each.end >= start]
    start, end = min(start, inside[0].start), max(end, inside[-1].end)
    block = ChangingStretch(
        start, end, is_moved=True, is_listing=True, ending=_ending(text[start:end])
    )
    outside = [each for each in stretches if each not in inside]
    return sorted([*outside, block], key=lambda each: each.start)
