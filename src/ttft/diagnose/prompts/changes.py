"""Why one text differs from another: where they match again, and what lies between."""

import json
import re
from collections.abc import Iterator
from enum import StrEnum
from itertools import chain
from typing import NamedTuple

from ttft.schedule.prefix_index import common_length

SMALL_CHARS = 160
_WINDOW_CHARS = 40  # So much alike is a match.
_NEAR_PROBES_CHARS = (16, 48)  # After a difference, as most changes are short.
_FAR_PROBES_FROM_CHARS = 120
_LEAST_STRIDE_CHARS = 200
_MAX_PROBES = 24
_MAX_MATCHES = 8
_CONTEXT_CHARS = 40
_AFTER_A_NAME_CHARS = 20
_DEEPEST_JSON = 8

_TIMESTAMP = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[\d:.,]*)?|\d\d?:\d\d(?::\d\d[.,\d]*)?"
    r"|\b1\d{9}(?:\d{3})*\b[.\d]*"
    r"|\d\d?[/.]\d\d?[/.]\d{4}|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
    r"|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]* \d\d?"
)
_ID = re.compile(
    r"(?=[\w-]*\d)[A-Za-z0-9_-]{8,}|[0-9a-f]{8,}|(?i:id|nonce|session|trace)\W{1,4}[\w-]+"
    r"|(?<==)[0-9a-f]{5,}\b"
)
_VALUE_START = re.compile(r"[\w:.,/-]*$")
_NAME = re.compile(r"[\w.+-]+@[\w.-]+|[^\W\d_][\w'-]*")
_OF_A_USER = re.compile(r"(?i)user|name|customer|talking|speaking|helping|assisting|hello|dear|@")
_OF_A_TENANT = re.compile(r"(?i)tenant|company|organi[sz]ation|workspace|account|brand")


class Why(StrEnum):
    TIMESTAMP = "timestamp"
    RANDOM_ID = "random-id"
    USER_NAME = "user-name"
    VALUE = "changing-value"
    TOOL_ORDER = "tool-order"
    KEY_ORDER = "key-order"
    TOOL_SET = "tool-set"
    EVIDENCE_FIRST = "evidence-first"
    SLIDING = "sliding-history"
    REWRITTEN = "rewritten-history"
    TOO_SHORT = "under-minimum"
    EXPIRED = "expired"
    NO_BREAKPOINT = "no-breakpoint"
    MISPLACED_BREAKPOINT = "misplaced-breakpoint"
    REPEATS = "repeated-passages"
    LOGS = "raw-logs"
    JSON_DUMP = "json-dump"
    LONG_HISTORY = "long-history"
    MUCH_EVIDENCE = "much-evidence"
    MANY_TOOLS = "many-tools"
    LONG_INSTRUCTIONS = "long-instructions"


OF_A_VALUE = (Why.TIMESTAMP, Why.RANDOM_ID, Why.USER_NAME, Why.VALUE)
OF_HISTORY = (Why.SLIDING, Why.REWRITTEN)


class Match(NamedTuple):
    """Our text differs from `changed` on, and is the same as theirs from `start` to `end`."""

    changed: int
    their_changed: int
    start: int
    end: int
    their_start: int

    @property
    def follows_much(self) -> bool:
        return max(self.start - self.changed, self.their_start - self.their_changed) > SMALL_CHARS


def matches(ours: str, theirs: str) -> Iterator[Match]:
    """The stretches that match after the first difference. The last may be empty."""
    at = their_at = common_length(ours, theirs)
    for _ in range(_MAX_MATCHES):
        found = _next_match(ours, theirs, at, their_at)
        if found is None:
            break
        start, their_start = found
        length = common_length(ours[start:], theirs[their_start:])
        yield Match(at, their_at, start, start + length, their_start)
        at, their_at = start + length, their_start + length
    if at < len(ours) or their_at < len(theirs):
        suffix = common_length(ours[at:][::-1], theirs[their_at:][::-1])
        yield Match(at, their_at, len(ours) - suffix, len(ours), len(theirs) - suffix)


def _next_match(ours: str, theirs: str, at: int, their_at: int) -> tuple[int, int] | None:
    stride = max((len(ours) - at) // _MAX_PROBES, _LEAST_STRIDE_CHARS)
    near = [at + chars for chars in _NEAR_PROBES_CHARS]
    for probe in chain(near, range(at + _FAR_PROBES_FROM_CHARS, len(ours), stride)):
        if probe + _WINDOW_CHARS > len(ours):
            break
        if (found := theirs.find(ours[probe : probe + _WINDOW_CHARS], their_at)) >= 0:
            # In text that repeats itself, the place as far from the end is the true one.
            aligned = len(theirs) - len(ours) + probe
            if aligned >= their_at and theirs.startswith(
                ours[probe : probe + _WINDOW_CHARS], aligned
            ):
                found = aligned
            back = common_length(ours[at:probe][::-1], theirs[their_at:found][::-1])
            return probe - back, found - back
    return None


def _covers(pattern: re.Pattern[str], text: str, at: int) -> bool:
    found = pattern.finditer(text, max(at - _CONTEXT_CHARS, 0), at + _CONTEXT_CHARS)
    return any(match.start() <= at <= match.end() for match in found)


def is_timestamp(ours: str, theirs: str, match: Match) -> bool:
    return _covers(_TIMESTAMP, ours, match.changed) and _covers(
        _TIMESTAMP, theirs, match.their_changed
    )


def has_slid(ours: str, theirs: str, match: Match) -> bool:
    """For a whole conversation in one text: some is left out, the rest kept, and more added."""
    kept_chars = match.end - match.start
    dropped_chars = match.their_start - match.their_changed
    their_rest_chars = len(theirs) - match.their_start - kept_chars
    return (
        match.start == match.changed
        and dropped_chars > 0
        and kept_chars > SMALL_CHARS
        and their_rest_chars <= _WINDOW_CHARS  # The cue for the answer may not be sent again.
        and len(ours) - match.end > their_rest_chars + _WINDOW_CHARS
    )


def why_text_differs(ours: str, theirs: str, match: Match) -> Why:
    at = match.changed
    if match.follows_much:
        return Why.EVIDENCE_FIRST
    before = ours[max(at - _CONTEXT_CHARS, 0) : at]
    if is_timestamp(ours, theirs, match):
        return Why.TIMESTAMP
    if _OF_A_TENANT.search(before):
        return Why.VALUE
    if _covers(_ID, ours, at) and _covers(_ID, theirs, match.their_changed):
        return Why.RANDOM_ID
    around = before + ours[at : match.start + _AFTER_A_NAME_CHARS]
    is_name = _covers(_NAME, ours, at) and _OF_A_USER.search(around)
    return Why.USER_NAME if is_name else Why.VALUE


def label_before(text: str, at: int) -> str:
    """The fixed words ahead of a value that changes at this place."""
    before = _VALUE_START.sub("", text[max(at - 2 * _CONTEXT_CHARS, 0) : at], count=1)
    return before[-_CONTEXT_CHARS // 2 :]


def are_keys_reordered(ours: str, theirs: str) -> bool:
    """Whether JSON at the first difference holds the same, in another order."""
    at = common_length(ours, theirs)
    opening = ours.rfind("{", 0, at)
    for _ in range(_DEEPEST_JSON):  # Outward, until the object that holds the difference.
        if opening < 0:
            break
        try:
            first, end = json.JSONDecoder().raw_decode(ours, opening)
            second, _ = json.JSONDecoder().raw_decode(theirs, opening)
        except (ValueError, RecursionError):
            break
        if end > at:
            return bool(first == second)
        opening = ours.rfind("{", 0, opening)
    return False


def _functions(tools: list[object]) -> list[object]:
    """Gemini lists them inside one tool."""
    match tools:
        case [dict() as only] if len(only) == 1:
            (inner,) = only.values()
            return inner if isinstance(inner, list) else tools
    return tools


def why_tools_differ(ours: str, theirs: str) -> Why:
    first, second = _functions(json.loads(ours)), _functions(json.loads(theirs))
    if first == second:
        return Why.KEY_ORDER
    is_same_set = len(first) == len(second) and all(tool in second for tool in first)
    return Why.TOOL_ORDER if is_same_set else Why.TOOL_SET
