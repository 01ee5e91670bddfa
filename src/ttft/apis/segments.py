"""A request body of any API as the pieces that a server lays before the model, in that order."""

import hashlib
from collections.abc import Iterator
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
    return isinstance(part, dict) and any(part.get(name) for name in _MARKERS)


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
            segments += _message(message, f"{name}[{number}]")
    if segments and body.get("cache_control"):  # At the top level, it marks the last block.
        segments[-1] = segments[-1]._replace(is_breakpoint=True)
    return segments


def _message(message: object, where: str) -> Iterator[Segment]:
    if not isinstance(message, dict):
        yield from _content(message, where, USER)
        return
    role = _ROLES.get(str(message.get("role") or message.get("type")), USER)
    field = next((name for name in ("content", "parts", "output") if name in message), None)
    if field:
        yield from _content(message[field], f"{where}.{field}", role)
    elif "role" not in message:
        yield Segment(where, role, _json(message))
    if message.get("tool_calls"):
        yield Segment(f"{where}.tool_calls", role, _json(message["tool_calls"]))


def _content(content: object, where: str, role: str) -> Iterator[Segment]:
    if isinstance(content, str) and content:
        yield Segment(where, role, content)
    for number, part in enumerate(content if isinstance(content, list) else ()):
        is_result = isinstance(part, dict) and (
            part.get("type") == "tool_result" or "functionResponse" in part
        )
        yield Segment(
            f"{where}[{number}]", RESULT if is_result else role, _text(part), _is_marked(part)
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


def prompt_text(body: Body) -> str:
    """All the text that a body puts before the model."""
    return "\n".join(segment.text for segment in segments_of(body))
