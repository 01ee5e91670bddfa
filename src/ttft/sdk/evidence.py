"""Choosing passages by score, each once."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

_SHINGLE_WORDS = 4
_LEAST_OVERLAP_WORDS = 8
_DUPLICATE_SHARE = 0.6
_WORD = re.compile(r"\w+")
# Scripts without spaces have a word in each character, as far as this goes.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


@dataclass(frozen=True, slots=True)
class Evidence:
    """A passage for the prompt. A higher score is better."""

    text: str
    score: float = 0.0
    source: str = ""

    def __str__(self) -> str:
        return f"[{self.source}] {self.text}" if self.source else self.text


def as_evidence(items: Iterable["Evidence | str"], source: str = "") -> list[Evidence]:
    """Bare text is taken to come best first."""
    found = []
    for rank, item in enumerate(items, 1):
        if not isinstance(item, Evidence | str):
            raise TypeError(f"Evidence must be text or ttft.Evidence, not {type(item).__name__}.")
        item = Evidence(item, 1 / rank) if isinstance(item, str) else item
        found.append(item if item.source or not source else replace(item, source=source))
    return found


def select(
    candidates: list[Evidence], limit_tokens: int, count: Callable[[str], int]
) -> Iterator[tuple[Evidence, Evidence | None, str | None]]:
    """Each candidate, best first, with what is kept of it and why any of it is not."""
    seen: set[int] = set()
    kept_tokens = kept_chars = 0
    for candidate in sorted(candidates, key=lambda each: -each.score):
        # Counting is the slow part, so spare it for one that would not fit at twice the density.
        left_tokens = limit_tokens - kept_tokens
        if len(candidate.text) * kept_tokens > 2 * left_tokens * max(kept_chars, 1):
            yield candidate, None, "over the limit"
            continue
        text, shingles = _without_overlap(candidate.text, seen)
        if not text:
            yield candidate, None, "a near-duplicate of a better passage" if shingles else "empty"
            continue
        kept = candidate if text is candidate.text else replace(candidate, text=text)
        if kept_tokens + (tokens := count(str(kept)) + 1) > limit_tokens:
            yield candidate, None, "over the limit"
            continue
        seen.update(shingles)
        kept_tokens += tokens
        kept_chars += len(text)
        why = None if kept is candidate else "its overlap with a better passage was cut"
        yield candidate, kept, why


def _without_overlap(text: str, seen: set[int]) -> tuple[str, list[int]]:
    """What is new in a passage, and its shingles: the hashes of each run of a few words."""
    if not text.strip():
        return "", []
    pattern = _WORD if text.isascii() else _UNSPACED
    words = pattern.findall(text.lower() if text.isascii() else text)
    rows = zip(*(words[start:] for start in range(_SHINGLE_WORDS)), strict=False)
    shingles = list(map(hash, rows)) or [hash(tuple(words) or text)]
    if seen.isdisjoint(shingles):
        return text, shingles
    is_seen = [shingle in seen for shingle in shingles]
    if all(is_seen):
        return "", shingles
    head = _leading_overlap(is_seen)
    tail = _leading_overlap(is_seen[::-1])
    middle = is_seen[head : len(is_seen) - tail]
    if sum(middle) >= _DUPLICATE_SHARE * len(middle):
        return "", shingles
    first = head + _SHINGLE_WORDS - 1 if head else 0
    last = len(words) - (tail + _SHINGLE_WORDS - 1 if tail else 0)
    if not (head or tail):
        return text, shingles
    if last - first < _LEAST_OVERLAP_WORDS:
        return "", shingles
    starts = [match.start() for match in pattern.finditer(text)]
    return text[starts[first] if head else 0 : starts[last] if tail else None].strip(), shingles


def _leading_overlap(is_seen: list[bool]) -> int:
    """In shingles, or 0 if it is too short to cut."""
    shingles = is_seen.index(False)
    return shingles if shingles + _SHINGLE_WORDS > _LEAST_OVERLAP_WORDS else 0
