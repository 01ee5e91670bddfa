"""What a prompt is made of, and what in it is dead weight."""

import re
from collections import Counter
from collections.abc import Iterator

from ttft.apis.segments import ASSISTANT, RESULT, SYSTEM, TOOLS, USER, Segment
from ttft.diagnose.prompts.changes import Why
from ttft.diagnose.prompts.history import Sent

PARTS = ("instructions", "tools", "history", "evidence", "question")

_QUESTION_CHARS = 600
_PASSAGE_CHARS = 100
_DUMP_CHARS = 2000
_DUMP_LINES = 20
_SAMPLE_LINES = 24
_SAMPLE_CHARS = 60
_MOST_REPEATED_LINES = 240  # Each takes a search of the prompt.
_CHARS_A_JSON_KEY = 80  # At most, in a dump.
_KEPT_SHARE = 0.25  # Of a log or a dump, once it is filtered.
_LOG_LINE = re.compile(
    r"\W{0,2}(\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d|[A-Z][a-z]{2} +\d+ \d\d:|\d+\.\d+\.\d+\.\d+ )"
    r"|.{0,48}\b(TRACE|DEBUG|INFO|WARN(ING)?|ERROR|FATAL)\b|\s+(at \S+\(|File \")"
)


def parts_of(seen: Sent, repeats: list[tuple[int, int]]) -> Iterator[tuple[str, Segment, int, int]]:
    """Each part with its segment, its characters, and those of them that are new.

    What is new in the instructions is taken for evidence, if there is much of it.
    """
    segments = seen.logged.segments
    asked = max((n for n, each in enumerate(segments) if each.role == USER), default=len(segments))
    answered = max(
        (n for n, each in enumerate(segments[:asked]) if each.role == ASSISTANT), default=-1
    )
    for number, (segment, end) in enumerate(zip(segments, seen.ends, strict=True)):
        size = len(segment.text) + 1
        old = sum(max(min(end, until) - max(end - size, since), 0) for since, until in repeats)
        if segment.role == TOOLS:
            yield "tools", segment, size, size - old
        elif segment.role == SYSTEM and old and size - old > _QUESTION_CHARS:
            yield "instructions", segment, old, 0
            yield "evidence", segment, size - old, size - old
        elif segment.role == SYSTEM:
            yield "instructions", segment, size, size - old
        elif number <= answered:
            yield "history", segment, size, size - old
        elif number != asked:
            yield "evidence", segment, size, size - old
        else:
            question = min(size - max(segment.text.rstrip().rfind("\n\n"), 0), _QUESTION_CHARS)
            stable = min(old, size - question) if answered < 0 and old > _QUESTION_CHARS else 0
            yield "instructions", segment, stable, 0
            yield "evidence", segment, size - question - stable, max(size - question - old, 0)
            yield "question", segment, question, question


def dead_weight(
    seen: Sent, repeats: list[tuple[int, int]]
) -> Iterator[tuple[Why, Segment, int, str]]:
    """With the characters to be saved and a sample. What a cache could serve costs no time."""
    fresh = []
    for segment, end in zip(seen.logged.segments, seen.ends, strict=True):
        start = end - len(segment.text) - 1
        for since, until in repeats:
            start = until if since <= start + _PASSAGE_CHARS and until > start else start
        if segment.role != TOOLS and end - start > _PASSAGE_CHARS:
            fresh.append((segment, start, seen.text[start : end - 1]))
    passages: Counter[str] | None = None
    for segment, start, text in fresh:
        lines = text.split("\n")
        if len(text) >= _DUMP_CHARS and (why := _kind_of_dump(text, lines)):
            middle = len(text) // 2
            yield (
                why,
                segment,
                round(len(text) * (1 - _KEPT_SHARE)),
                text[middle : middle + _SAMPLE_CHARS],
            )
            continue
        if segment.role == RESULT:  # The model asked for it, as when it reads a file again.
            continue
        if passages is None:
            earlier = seen.text[:start].replace("\0", "\n").split("\n")
            passages = Counter(line[-_PASSAGE_CHARS:] for line in earlier)
        repeated = []
        for line in lines:
            if len(line) >= _PASSAGE_CHARS:  # By its end, as each copy may have a label of its own.
                passages[line[-_PASSAGE_CHARS:]] += 1
                if (
                    passages[line[-_PASSAGE_CHARS:]] > 1
                    and seen.text.count(line[len(line) // 4 :]) > 1
                ):
                    repeated.append(line)
                if len(repeated) > _MOST_REPEATED_LINES:
                    break
        if repeated:
            yield Why.REPEATS, segment, sum(map(len, repeated)), repeated[0][:_SAMPLE_CHARS]


def _kind_of_dump(text: str, lines: list[str]) -> Why | None:
    if text.count('":') * _CHARS_A_JSON_KEY > len(text):
        return Why.JSON_DUMP
    sample = lines[:: max(len(lines) // _SAMPLE_LINES, 1)]
    is_log = (
        len(lines) >= _DUMP_LINES and sum(map(bool, map(_LOG_LINE.match, sample))) > len(sample) / 2
    )
    return Why.LOGS if is_log else None
