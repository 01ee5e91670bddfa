"""Changing a request to suit a server whose refusal names its cause."""

import re
from dataclasses import replace

from ttft.apis.api import Dialect
from ttft.apis.known import output_limit
from ttft.apis.request import Body
from ttft.record.record import Failure, FailureKind

_STATUSES = (400, 422, 500)
_NO_SYSTEM_ROLE = re.compile(
    r"(?i)system.*(support|allow)|(support|allow)\w*.{0,20}\bsystem\b|must alternate"
    r"|(developer|system) instruction.*not enabled"
)
_OUTPUT_CAP = re.compile(
    r"(?i)max(imum)?[_ ]?(completion|output|new)?[_ ]?tokens|num_predict|output (token )?limit"
)
_TOO_LOW = re.compile(
    r"(?i)reached|at least|minimum|>=?|greater than|larger than|(no|not be) (less|fewer|lower)"
    r"|too (low|small|few)|below|higher|increase|between|range"
)
_STATED_FLOOR = re.compile(
    r"(?i)(at least|minimum(?: \w+){0,3}:?|>=|or equal to|(?:no|not be) \w+ than|between"
    r"|range(?: \w+){0,4} \[|(?P<exclusive>greater than|larger than|>))\s*(?P<tokens>\d[\d,]{0,6})"
)
# A floor that is not stated is felt for, from the lowest that is known to exist.
_FIRST_GUESS_TOKENS = 16
_GUESS_GROWTH = 4
_HIGHEST_FLOOR_TOKENS = 16_384


def adapted(dialect: Dialect, sent: Body, failure: Failure | None) -> Dialect | None:
    """A dialect that avoids what the server refused in this body. None if nothing would."""
    if failure is None or failure.status not in _STATUSES:
        return None
    if failure.kind in (FailureKind.AUTH, FailureKind.TOO_LONG):
        return None
    complaint = failure.message
    if _OUTPUT_CAP.search(complaint) and _TOO_LOW.search(complaint):
        return _with_higher_cap(dialect, output_limit(sent), complaint)
    if dialect.takes_stream_options and re.search("stream_options|include_usage", complaint):
        return replace(dialect, takes_stream_options=False)
    if dialect.takes_cache_breakpoints and "prompt_cache_breakpoint" in complaint:
        return replace(dialect, takes_cache_breakpoints=False)
    if dialect.takes_system_role and _NO_SYSTEM_ROLE.search(complaint):
        return replace(dialect, takes_system_role=False)
    if "max_tokens" in sent and "max_completion_tokens" in complaint:
        return _without(dialect, "max_tokens")
    needed = ("model", "stream", dialect.api.prompt_field, *dialect.api.instruction_fields)
    for name in sent:
        if name not in needed and re.search(rf"\b{re.escape(name)}\b", complaint):
            return _without(dialect, name)
    return None


def _without(dialect: Dialect, name: str) -> Dialect | None:
    """The cap on the answer is never given up: it may go under its other name."""
    api, refused = dialect.api, (*dialect.refused_fields, name)
    if name == api.limit_holder or set(api.limit_fields) <= set(refused):
        return None
    if name in api.limit_fields:
        return replace(dialect, refused_fields=refused, takes_max_tokens=name != "max_tokens")
    return replace(dialect, refused_fields=refused)


def _with_higher_cap(dialect: Dialect, sent_tokens: int | None, complaint: str) -> Dialect | None:
    if sent_tokens is None:
        return None
    tokens = max(_FIRST_GUESS_TOKENS, _GUESS_GROWTH * sent_tokens)
    if stated := _STATED_FLOOR.search(complaint):
        floor_tokens = int(stated["tokens"].replace(",", "")) + (1 if stated["exclusive"] else 0)
        if floor_tokens > sent_tokens:  # Otherwise the number was ours, quoted back.
            tokens = floor_tokens
    if not max(sent_tokens, dialect.least_output_tokens) < tokens <= _HIGHEST_FLOOR_TOKENS:
        return None
    return replace(dialect, least_output_tokens=tokens)
