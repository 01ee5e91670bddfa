"""A user's own request, made fit to send again: fresh where theirs differ, and capped."""

from dataclasses import dataclass

from ttft.apis.api import Api, Dialect
from ttft.apis.known import APIS
from ttft.apis.request import Body, TextPrompt, merged, objects_in
from ttft.apis.segments import INSTRUCTION_FIELDS, PROMPT_FIELDS, SYSTEM, TOOLS, segments_of
from ttft.servers.ollama import OLLAMA

OPTIONS = "options"
_EFFORT_PATHS = tuple(dict.fromkeys(api.effort_path for api in APIS if api.effort_path))
_LOW_EFFORTS = ("none", "minimal", "low")
# A gateway passes one API's fields on in another.
_NEVER_SENT = {name for api in APIS for name in api.never_resent_fields}


@dataclass(frozen=True, slots=True)
class Specimen:
    """Stands for all of a user's requests that have its traits."""

    body: Body
    share: float
    tokens: int
    # The first of its segments that differs from other requests', and the characters that don't.
    new_segment: int
    shared_chars: int
    api: Api | None = None  # If a record named it.


def load_options(body: Body) -> dict[str, str]:
    """Those whose change makes Ollama load the model again."""
    options = body.get(OPTIONS)
    if not isinstance(options, dict):
        return {}
    values = {name: options.get(name) for name in OLLAMA.reload_options}
    return {name: str(value) for name, value in values.items() if isinstance(value, int | float)}


def as_text(body: Body, dialect: Dialect) -> Body:
    """Its text alone, for a server that does not speak its API."""
    segments = segments_of(body)
    opening = [each.text for each in segments if each.role in (TOOLS, SYSTEM)]
    rest = [each.text for each in segments if each.role not in (TOOLS, SYSTEM)]
    return dialect.body(TextPrompt("\n".join(rest), 1, "\n".join(opening)))


def capped(body: Body, dialect: Dialect, tokens: int) -> Body:
    api = dialect.api
    tokens = max(tokens, dialect.least_output_tokens)
    thinking = body.get("thinking")
    if isinstance(thinking, dict) and isinstance(budget := thinking.get("budget_tokens"), int):
        tokens += budget  # A cap within the thinking's budget is refused.
    body = {name: value for name, value in body.items() if name not in _NEVER_SENT}
    if api.limit_holder:
        return dialect.streaming(merged(body, {api.limit_holder: {api.limit_fields[0]: tokens}}))
    usual = api.body(TextPrompt("", tokens), dialect)
    limits = {name: usual.get(name) for name in api.limit_fields}
    return dialect.streaming(merged(body, limits))


def with_lower_efforts(body: Body) -> list[Body] | None:
    """One for each effort below the one it names, least first. None if it names no effort."""
    for path in _EFFORT_PATHS:
        effort: object = body
        for name in path:
            effort = effort.get(name) if isinstance(effort, dict) else None
        if isinstance(effort, str):
            effort = effort.lower()
            lower = _LOW_EFFORTS[: _LOW_EFFORTS.index(effort) if effort in _LOW_EFFORTS else None]
            return [merged(body, _nested(path, each)) for each in lower]
    return None


def _nested(path: tuple[str, ...], value: str) -> Body:
    return {path[0]: _nested(path[1:], value) if path[1:] else value}


def freshened(body: Body, specimen: Specimen, words: str) -> Body:
    """With these words where the user's requests begin to differ, so that a cache serves what it
    would of theirs, and no more."""
    segments = segments_of(body)
    tools = [each for each in segments if each.role == TOOLS]
    if specimen.new_segment == 0 and tools and (changed := _in_tools(body, words)):
        return changed
    place = min(specimen.new_segment, len(segments) - 1)
    # An image or a tool call takes no words. They go at the end of the text before it, or else at
    # the start of the text after it.
    spots = [(segments[place].text, specimen.shared_chars)]
    spots += [(each.text, len(each.text)) for each in reversed(segments[:place])]
    spots += [(each.text, 0) for each in segments[place + 1 :]]
    for text, at in spots:
        fresh = f"{text[:at]} {words} {text[at:]}" if at else f"{words} {text}"
        if changed := with_text_replaced(body, text, fresh):
            return changed
    return body


def with_text_replaced(body: Body, old: str, new: str) -> Body | None:
    """None if no instruction or message has that whole text."""
    for name in (*INSTRUCTION_FIELDS, *PROMPT_FIELDS):
        if (value := _replaced(body.get(name), old, new)) != body.get(name):
            return {**body, name: value}
    return None


def _in_tools(body: Body, words: str) -> Body | None:
    if not (tools := objects_in(body, "tools")):
        return None
    first, function = tools[0], tools[0].get("function")
    holder = function if isinstance(function, dict) else first
    if "name" not in holder:
        return None
    described = {**holder, "description": f"{words} {holder.get('description', '')}"}
    first = {**first, "function": described} if holder is function else described
    return {**body, "tools": [first, *tools[1:]]}


def _replaced(value: object, old: str, new: str) -> object:
    if isinstance(value, list):
        return [_replaced(each, old, new) for each in value]
    if isinstance(value, dict):
        return {
            name: each if name in ("role", "type") else _replaced(each, old, new)
            for name, each in value.items()
        }
    return new if value == old else value
