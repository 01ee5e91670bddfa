"""How one prompt differs from another: by its lines, or else by what fingerprints tell."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from enum import StrEnum
from itertools import islice, zip_longest
from typing import NamedTuple

from ttft.apis.segments import TOOLS, Segment
from ttft.apis.tokens import size_bytes
from ttft.record.record import DIGEST_CHARS, Fingerprint
from ttft.record.scrubbing import keepable_body, without_credentials
from ttft.schedule.prefix_index import common_length
from ttft.units import counted

MAX_STRETCHES = 24
_STRETCHES_AN_END = 5
MAX_CHANGED_LINES = 40  # Shown of one part.
_MAX_WHOLE_LINES = 8  # Shown of a part, or of a passage, that was added or removed.
_MAX_COMPARED_LINES = 2000  # Between the first and the last change. Matching is quadratic.
_CONTEXT_LINES = 2
_CONTEXT_CHARS = 100
_MAX_CHANGED_CHARS = 400
_MAX_SCRUBBED_CHARS = 4000  # On each side of a change. No credential is longer.


class Fate(StrEnum):
    SAME = "same"
    CHANGED = "changed"
    ADDED = "added"
    REMOVED = "removed"
    SKIPPED = "skipped"  # Stands for what is not shown.


class ShownLine(NamedTuple):
    fate: Fate
    start: str
    marked: str = ""  # What differs from the line that it replaces, or that replaces it.
    end: str = ""


@dataclass
class Stretch:
    """One part of a prompt that differs, or a run of parts that don't."""

    fate: Fate
    first_place: str
    last_place: str
    role: str
    parts: int
    size_bytes: int
    lines: list[ShownLine] = field(default_factory=list)
    changed_bytes: range | None = None  # Roughly, where there is no text to show.


class _ComparedPart(NamedTuple):
    where: str
    role: str
    size_bytes: int
    content: str  # Text, or digests.


class _Pair(NamedTuple):
    stretch: Stretch
    old: _ComparedPart | None
    new: _ComparedPart | None


def text_difference(
    old: Sequence[Segment],
    new: Sequence[Segment],
    secrets: Sequence[str] = (),
    shows_ends: bool = False,
) -> list[Stretch]:
    """Whatever looks like a credential is left out of the lines, and so are `secrets`.

    Of many changes it gives the first, or with `shows_ends` a few at each end.
    """

    def parts(segments: Sequence[Segment]) -> list[_ComparedPart]:
        return [_ComparedPart(s.where, s.role, size_bytes(s.text), s.text) for s in segments]

    first, last = (_STRETCHES_AN_END, _STRETCHES_AN_END) if shows_ends else (MAX_STRETCHES, 0)
    pairs = _limited(list(_aligned(parts(old), parts(new))), first, last)
    for stretch, before, after in pairs:
        if stretch.fate is Fate.CHANGED:
            lines = _changed_lines(_lines_of(before), _lines_of(after), secrets)
            stretch.lines = list(islice(lines, MAX_CHANGED_LINES))
            if next(lines, None):
                stretch.lines.append(ShownLine(Fate.SKIPPED, "later changes are not shown"))
        elif before or after:
            stretch.lines = _passage(stretch.fate, _lines_of(before or after), secrets)
    return [pair.stretch for pair in pairs]


def fingerprint_difference(old: Sequence[Fingerprint], new: Sequence[Fingerprint]) -> list[Stretch]:
    def parts(fingerprints: Sequence[Fingerprint]) -> list[_ComparedPart]:
        return [_ComparedPart(f.where, f.role, f.size_bytes, f.digests) for f in fingerprints]

    pairs = _limited(list(_aligned(parts(old), parts(new))))
    for stretch, before, after in pairs:
        if before and after:
            pieces = max(len(after.content) // DIGEST_CHARS, 1)
            start, end = (n // DIGEST_CHARS for n in _alike_ends(before.content, after.content))
            piece_bytes = after.size_bytes / pieces
            last_byte = round((pieces - end) * piece_bytes)
            stretch.changed_bytes = range(round(start * piece_bytes), last_byte)
    return [pair.stretch for pair in pairs]


def _alike_ends(old: Sequence[object], new: Sequence[object]) -> tuple[int, int]:
    """How many items the two share at their start, and how many others at their end."""
    start = common_length(old, new)
    return start, common_length(old[start:][::-1], new[start:][::-1])


def _aligned(old: list[_ComparedPart], new: list[_ComparedPart]) -> Iterator[_Pair]:
    old_keys, new_keys = ([(part.role, part.content) for part in side] for side in (old, new))
    # A server reads from the start, so what is alike there is matched first.
    if alike := common_length(old_keys, new_keys):
        yield _run_of(Fate.SAME, new[:alike])
    old, new = old[alike:], new[alike:]
    matcher = SequenceMatcher(None, old_keys[alike:], new_keys[alike:])
    for tag, old_start, old_end, start, end in matcher.get_opcodes():
        if tag == "equal":
            yield _run_of(Fate.SAME, new[start:end])
            continue
        for before, after in zip_longest(old[old_start:old_end], new[start:end]):
            if before and after and before.role == after.role:
                yield _Pair(_run_of(Fate.CHANGED, [after]).stretch, before, after)
                continue
            if before:
                yield _run_of(Fate.REMOVED, [before])._replace(old=before)
            if after:
                yield _run_of(Fate.ADDED, [after])._replace(new=after)


def _run_of(fate: Fate, parts: Sequence[_ComparedPart]) -> _Pair:
    stretch = Stretch(
        fate,
        first_place=parts[0].where,
        last_place=parts[-1].where,
        role=parts[0].role if len(parts) == 1 else "",
        parts=len(parts),
        size_bytes=sum(part.size_bytes for part in parts),
    )
    return _Pair(stretch, None, None)


def _limited(pairs: list[_Pair], first: int = MAX_STRETCHES, last: int = 0) -> list[_Pair]:
    shown, end = pairs[:first], max(len(pairs) - last, first)
    if rest := [pair.stretch for pair in pairs[first:end]]:
        skipped = Stretch(
            Fate.SKIPPED,
            first_place=rest[0].first_place,
            last_place=rest[-1].last_place,
            role="",
            parts=sum(each.parts for each in rest),
            size_bytes=sum(each.size_bytes for each in rest),
        )
        shown.append(_Pair(skipped, None, None))
    return shown + pairs[end:]


def _lines_of(part: _ComparedPart | None) -> list[str]:
    """Tools are one line of JSON as they are sent, and may hold the key of a tool's server."""
    if part is None:
        return []
    if part.role != TOOLS:
        return part.content.split("\n")
    try:
        kept = keepable_body({"tools": json.loads(part.content)}) or {}
        return json.dumps(kept.get("tools"), indent=1, ensure_ascii=False).split("\n")
    except (ValueError, RecursionError):  # Too deep to be searched for keys, so not shown.
        return []


def _changed_lines(old: list[str], new: list[str], secrets: Sequence[str]) -> Iterator[ShownLine]:
    alike_at_start, alike_at_end = _alike_ends(old, new)
    first = max(alike_at_start - _CONTEXT_LINES, 0)
    unread = max(alike_at_end - _CONTEXT_LINES, 0)
    old = old[first : len(old) - unread][:_MAX_COMPARED_LINES]
    new = new[first : len(new) - unread][:_MAX_COMPARED_LINES]
    for group in SequenceMatcher(None, old, new).get_grouped_opcodes(_CONTEXT_LINES):
        yield ShownLine(Fate.SKIPPED, f"line {first + group[0][3] + 1:,}")
        for tag, old_start, old_end, start, end in group:
            if tag == "equal":
                yield from (_whole(Fate.SAME, text, secrets) for text in new[start:end])
            else:
                yield from _replaced(old[old_start:old_end], new[start:end], secrets)


def _replaced(old: list[str], new: list[str], secrets: Sequence[str]) -> Iterator[ShownLine]:
    if len(old) == len(new):
        for before, after in zip(old, new, strict=True):
            yield from _edited(before, after, secrets)
        return
    yield from _passage(Fate.REMOVED, old, secrets)
    yield from _passage(Fate.ADDED, new, secrets)


def _passage(fate: Fate, lines: list[str], secrets: Sequence[str]) -> list[ShownLine]:
    shown = [_whole(fate, text, secrets) for text in lines[:_MAX_WHOLE_LINES]]
    if others := len(lines) - len(shown):
        shown.append(ShownLine(Fate.SKIPPED, f"{counted(others, 'more line')} {fate}"))
    return shown


def _edited(old: str, new: str, secrets: Sequence[str]) -> Iterator[ShownLine]:
    """Credentials go before the lines are cut, as half of one would not be recognised."""
    start, alike_at_end = _alike_ends(old, new)
    near = slice(max(start - _MAX_SCRUBBED_CHARS, 0), start + 2 * _MAX_SCRUBBED_CHARS)
    unread = max(alike_at_end - _MAX_SCRUBBED_CHARS, 0)
    old = without_credentials(old[: len(old) - unread][near], secrets)
    new = without_credentials(new[: len(new) - unread][near], secrets)
    start, alike_at_end = _alike_ends(old, new)
    lead = "…" if start > _CONTEXT_CHARS else ""
    for fate, text in ((Fate.REMOVED, old), (Fate.ADDED, new)):
        end = len(text) - alike_at_end
        yield ShownLine(
            fate,
            start=lead + text[max(start - _CONTEXT_CHARS, 0) : start],
            marked=_shortened(text[start:end], _MAX_CHANGED_CHARS),
            end=_shortened(text[end:], _CONTEXT_CHARS),
        )


def _whole(fate: Fate, text: str, secrets: Sequence[str]) -> ShownLine:
    most_chars = 2 * _CONTEXT_CHARS if fate is Fate.SAME else _MAX_CHANGED_CHARS
    scrubbed = without_credentials(text[:_MAX_SCRUBBED_CHARS], secrets)
    return ShownLine(fate, _shortened(scrubbed, most_chars))


def _shortened(text: str, most_chars: int) -> str:
    return text if len(text) <= most_chars else text[:most_chars] + "…"
