"""Why one text differs from another: where they match again, and what lies between."""

import json
import re
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from ttft.schedule.prefix_index import common_length

SMALL_CHARS = 160
_WINDOW = 40
_MAX_PROBES = 24
_MAX_MATCHES = 8
_CONTEXT = 40

_TIMESTAMP = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[\d:.,]*)?|\d\d?:\d\d(?::\d\d[.,\d]*)?"
    r"|\b1\d{9}(?:\d{3})*\b[.\d]*"
    r"|\d\d?[/.]\d\d?[/.]\d{4}|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
    r"|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]* \d\d?"
)
_ID = re.compile(
    r"(?=[\w-]*\d)[A-Za-z0-9_-]{8,}|[0-9a-f]{8,}|(?i:id|nonce|session|trace)\W{1,4}[\w-]+"
)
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
    stride = max((len(ours) - at) // _MAX_PROBES, 200)
    for probe in (at + 16, at + 48, *range(at + 120, len(ours), stride)):
        if probe + _WINDOW > len(ours):
            break
        if (found := theirs.find(ours[probe : probe + _WINDOW], their_at)) >= 0:
            # In text that repeats itself, the place as far from the end is the true one.
            aligned = len(theirs) - len(ours) + probe
            if aligned >= their_at and theirs.startswith(ours[probe : probe + _WINDOW], aligned):
                found = aligned
            back = common_length(ours[at:probe][::-1], theirs[their_at:found][::-1])
            return probe - back, found - back
    return None


def _covers(pattern: re.Pattern[str], text: str, at: int) -> bool:
    found = pattern.finditer(text, max(at - _CONTEXT, 0), at + _CONTEXT)
    return any(match.start() <= at <= match.end() for match in found)


def is_timestamp(ours: str, theirs: str, match: Match) -> bool:
    return _covers(_TIMESTAMP, ours, match.changed) and _covers(
        _TIMESTAMP, theirs, match.their_changed
    )


def why_text_differs(ours: str, theirs: str, match: Match) -> Why:
    at = match.changed
    if match.follows_much:
        return Why.EVIDENCE_FIRST
    before = ours[max(at - _CONTEXT, 0) : at]
    if is_timestamp(ours, theirs, match):
        return Why.TIMESTAMP
    if _OF_A_TENANT.search(before):
        return Why.VALUE
    if _covers(_ID, ours, at) and _covers(_ID, theirs, match.their_changed):
        return Why.RANDOM_ID
    is_name = _covers(_NAME, ours, at) and _OF_A_USER.search(before + ours[at : match.start + 20])
    return Why.USER_NAME if is_name else Why.VALUE


def are_keys_reordered(ours: str, theirs: str) -> bool:
    """Whether JSON at the first difference holds the same, in another order."""
    at = common_length(ours, theirs)
    opening = ours.rfind("{", 0, at)
    for _ in range(8):  # Outward, until the object that holds the difference.
        if opening < 0:
            break
        try:
            (first, end), (second, _) = (
                json.JSONDecoder().raw_decode(t, opening) for t in (ours, theirs)
            )
        except (ValueError, RecursionError):
            break
        if end > at:
            return bool(first == second)
        opening = ours.rfind("{", 0, opening)
    return False


def why_tools_differ(ours: str, theirs: str) -> Why:
    first, second = json.loads(ours), json.loads(theirs)
    if first == second:
        return Why.KEY_ORDER
    for tools in (first, second):  # Gemini lists its functions inside one tool.
        if len(tools) == 1 and isinstance(tools[0], dict) and len(tools[0]) == 1:
            tools[:] = next((v for v in tools[0].values() if isinstance(v, list)), tools)
    is_same_set = len(first) == len(second) and all(tool in second for tool in first)
    return Why.TOOL_ORDER if is_same_set else Why.TOOL_SET
