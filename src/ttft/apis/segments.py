"""A request body of any API as the pieces that a server lays before the model, in that order."""

import hashlib
from itertools import takewhile
from typing import NamedTuple

import msgspec

from ttft.apis.known import APIS
from ttft.apis.request import Body

TOOLS, SYSTEM, USER, ASSISTANT, RESULT = "tools", "system", "user", "assistant", "result"

# A file of bodies does not say which API each is for, so every API's names are looked for.
INSTRUCTION_FIELDS = tuple(dict.fromkeys(name for api in APIS for name in api.instruction_fields))
PROMPT_FIELDS = tuple(dict.fromkeys(api.prompt_field for api in APIS))
_ROLES = {
    "system": SYSTEM,
    "developer": SYSTEM,
    **{name: ASSISTANT for api in APIS for name in api.assistant_roles},
    **{name: RESULT for api in APIS for name in api.result_roles},
}
_CONTENT_FIELDS = ("content", "parts", "output")
_MARKERS = {api.cache_marker for api in APIS if api.cache_marker}
_MEDIA = {name for api in APIS for name in api.media_fields}


class Segment(NamedTuple):
    where: str
    role: str
    text: str
    is_breakpoint: bool = False


def _json(value: object) -> str:
    """In the order given: a server does not sort keys either."""
    return msgspec.json.encode(value).decode()


def _is_marked(part: object) -> bool:
    return isinstance(part, dict) and any(map(part.get, _MARKERS))


def _unmarked(part: object) -> object:
    if isinstance(part, dict) and _is_marked(part):
        return {name: value for name, value in part.items() if name not in _MARKERS}
    return part


def segments_of(body: Body) -> list[Segment]:
    segments: list[Segment] = []
    if isinstance(tools := body.get("tools") or body.get("functions"), list):
        text = _json(list(map(_unmarked, tools)))
        segments.append(Segment("tools", TOOLS, text, any(map(_is_marked, tools))))
    for name in INSTRUCTION_FIELDS:
        if isinstance(value := body.get(name), dict):
            segments += _content(value.get("parts"), f"{name}.parts", SYSTEM)
        else:
            segments += _content(value, name, SYSTEM)
    for name in PROMPT_FIELDS:
        if not isinstance(value := body.get(name), list):
            segments += _content(value, name, USER)
            continue
        for number, message in enumerate(value):
            if role := plain_role(message):
                parts = (f"{name}[{number}].content", role, message["content"], False)
                segments.append(tuple.__new__(Segment, parts))  # In half the time of a call.
            else:
                segments += message_segments(message, f"{name}[{number}]")
    if segments and body.get("cache_control"):  # At the top level, it marks the last block.
        segments[-1] = segments[-1]._replace(is_breakpoint=True)
    return segments


def plain_role(message: object) -> str | None:
    """If the message is only a role and a text, as most are. It is then one segment."""
    if type(message) is dict and len(message) == 2:
        role, content = message.get("role"), message.get("content")
        if type(role) is str and type(content) is str and role and content:
            return _ROLES.get(role, USER)
    return None


def message_segments(message: object, where: str) -> list[Segment]:
    if not isinstance(message, dict):
        return _content(message, where, USER)
    role = _ROLES.get(str(message.get("role") or message.get("type")), USER)
    for field in _CONTENT_FIELDS:
        if field in message:
            segments = _content(message[field], f"{where}.{field}", role)
            break
    else:
        segments = [] if "role" in message else [Segment(where, role, _json(message))]
    if calls := message.get("tool_calls"):
        segments.append(Segment(f"{where}.tool_calls", role, _json(calls)))
    return segments


def _content(content: object, where: str, role: str) -> list[Segment]:
    if not isinstance(content, list):
        return [Segment(where, role, content)] if content and isinstance(content, str) else []
    return [
        Segment(
            f"{where}[{number}]",
            RESULT if _is_result(part) else role,
            _text(part),
            _is_marked(part),
        )
        for number, part in enumerate(content)
    ]


def _is_result(part: object) -> bool:
    return isinstance(part, dict) and (
        part.get("type") == "tool_result" or "functionResponse" in part
    )


def _text(part: object) -> str:
    if not isinstance(part, dict):
        return str(part)
    inner = part.get("text", part.get("content"))
    if isinstance(inner, str):
        return inner
    if isinstance(inner, list) and all(isinstance(p, dict) and "text" in p for p in inner):
        return "\n".join(str(each["text"]) for each in inner)
    text = _json(_unmarked(part))
    # An image's bytes say nothing of its tokens; it only has to differ from another's.
    is_media = any(name in part for name in _MEDIA)
    return f"[media {hashlib.sha1(text.encode()).hexdigest()[:8]}]" if is_media else text


def with_tools_after_system(segments: list[Segment]) -> list[Segment]:
    """As most open models' templates lay them out."""
    if not segments or segments[0].role != TOOLS:
        return segments
    tools, *rest = segments
    system = list(takewhile(lambda each: each.role == SYSTEM, rest))
    return [*system, tools, *rest[len(system) :]]


def prompt_text(body: Body) -> str:
    """All the text that a body puts before the model."""
    return "\n".join(segment.text for segment in segments_of(body))
