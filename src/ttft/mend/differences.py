"""Where two versions of a text differ: by lines, and more finely within a very long line."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from ttft.schedule.prefix_index import common_length

PARAGRAPH_BREAK = "\n\n"
_SEPARATORS = ("\n", ". ", " ")
_LONGEST_UNIT_CHARS = 500
# Short units recur by chance. Texts agree again where so much of them matches, or so many.
_DISTINCT_CHARS, _DISTINCT_UNITS = 64, 3
# The search for where two texts agree again ends here, which bounds the time that it takes.
_FARTHEST_UNITS = 2000
_MOST_DIFFERENCES = 200


class Replacement(NamedTuple):
    """A stretch of the old text, and what stands in its place in the new."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int

    @property
    def growth(self) -> int:
        return (self.new_end - self.new_start) - (self.old_end - self.old_start)

    @property
    def is_replacement(self) -> bool:
        return self.old_end > self.old_start and self.new_end > self.new_start


def differences(old: str, new: str, by_paragraph: bool = False) -> list[Replacement]:
    """In order. All that lies between them is the same in both."""
    separators = (PARAGRAPH_BREAK,) if by_paragraph else _SEPARATORS
    return list(_within(old, new, Replacement(0, len(old), 0, len(new)), separators))


def is_edit(old_line: str, new_line: str) -> bool:
    """Whether the new line says the same kind of thing, as after a change of its value."""
    if old_line.split(maxsplit=1)[:1] == new_line.split(maxsplit=1)[:1]:
        return True
    same_chars = common_length(old_line, new_line) + common_length(old_line[::-1], new_line[::-1])
    return 2 * same_chars >= max(len(old_line), len(new_line))


def withdraws(old: str, new: str) -> bool:
    """Whether a line has gone, and nothing has come that could stand for it."""
    old_lines, new_lines = set(old.splitlines()) - {""}, set(new.splitlines()) - {""}
    gone, come = old_lines - new_lines, new_lines - old_lines
    if len(gone) <= len(come):
        return False
    return all(any(is_edit(earlier, line) for earlier in gone) for line in come)


def _within(
    old: str, new: str, window: Replacement, separators: tuple[str, ...]
) -> Iterator[Replacement]:
    separator, *finer = separators
    window = _trimmed(old, new, window, separator)
    old_units = _units(old[window.old_start : window.old_end], separator)
    new_units = _units(new[window.new_start : window.new_end], separator)
    old_ends = list(accumulate(map(len, old_units), initial=window.old_start))
    new_ends = list(accumulate(map(len, new_units), initial=window.new_start))
    for run in _unequal_runs(old_units, new_units):
        found = Replacement(
            old_start=old_ends[run.old_start],
            old_end=old_ends[run.old_end],
            new_start=new_ends[run.new_start],
            new_end=new_ends[run.new_end],
        )
        longest_chars = max(map(len, new_units[run.new_start : run.new_end]), default=0)
        if finer and found.is_replacement and longest_chars > _LONGEST_UNIT_CHARS:
            yield from _within(old, new, found, tuple(finer))
        else:
            yield found


def _trimmed(old: str, new: str, window: Replacement, separator: str) -> Replacement:
    """Without the whole units that both have at either end, so that few are left to split."""
    ours, theirs = old[window.old_start : window.old_end], new[window.new_start : window.new_end]
    last = ours.rfind(separator, 0, common_length(ours, theirs))
    head = 0 if last < 0 else last + len(separator)
    same_end_chars = common_length(ours[head:][::-1], theirs[head:][::-1])
    first = ours.find(separator, len(ours) - same_end_chars)
    tail = 0 if first < 0 else len(ours) - first - len(separator)
    return Replacement(
        old_start=window.old_start + head,
        old_end=window.old_end - tail,
        new_start=window.new_start + head,
        new_end=window.new_end - tail,
    )


def _units(text: str, separator: str) -> list[str]:
    *whole, last = text.split(separator)
    units = [unit + separator for unit in whole]
    return [*units, last] if last else units


def _unequal_runs(old: list[str], new: list[str]) -> Iterator[Replacement]:
    """Counted in units. difflib would take seconds over a long list that was shuffled."""
    old_at = new_at = 0
    for _ in range(_MOST_DIFFERENCES):
        while old_at < len(old) and new_at < len(new) and old[old_at] == new[new_at]:
            old_at += 1
            new_at += 1
        if not (agreement := _next_agreement(old, new, old_at, new_at)):
            break
        yield Replacement(old_at, agreement[0], new_at, agreement[1])
        old_at, new_at = agreement
    if old[old_at:] != new[new_at:]:
        yield Replacement(old_at, len(old), new_at, len(new))


def _next_agreement(
    old: list[str], new: list[str], old_at: int, new_at: int
) -> tuple[int, int] | None:
    """The nearest pair of places from which the two match again."""
    old_places: dict[str, int] = {}
    new_places: dict[str, int] = {}
    for step in range(min(max(len(old) - old_at, len(new) - new_at), _FARTHEST_UNITS)):
        old_mark, new_mark = _mark(old, old_at + step), _mark(new, new_at + step)
        old_places.setdefault(old_mark, old_at + step)
        new_places.setdefault(new_mark, new_at + step)
        for mark in (old_mark, new_mark):
            if mark and mark in old_places and mark in new_places:
                old_place, new_place = old_places[mark], new_places[mark]
                if old[old_place] == new[new_place]:
                    return old_place, new_place
    return None


def _mark(units: list[str], at: int) -> str:
    """What has to match for the texts to agree at this unit. Empty past the end."""
    mark = ""
    for unit in units[at : at + _DISTINCT_UNITS]:
        if len(mark) < _DISTINCT_CHARS:
            mark += unit
    return mark
