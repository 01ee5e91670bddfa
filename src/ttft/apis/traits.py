"""What a request of any API asks for besides its text, named from a fixed vocabulary."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ttft.apis.request import Body
from ttft.apis.segments import PROMPT_FIELDS, plain_role

_SHORT_KEEP_ALIVE_S = 300  # Ollama's default.
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h|$)")
_UNIT_S = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}


class _Field(NamedTuple):
    """One way in which a body asks for a feature."""

    path: str  # With a dot between an object and its field.
    asks: Callable[[Any], object] = bool
    off: object = None  # The value that turns it off, where leaving it out may not.


def _has_type(*types: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and value.get("type") in types


def _is_object(value: object) -> bool:
    return isinstance(value, dict)


def _is_several(value: object) -> bool:
    return isinstance(value, int) and value > 1


def _is_effort(value: object) -> bool:
    return bool(value) and value != "none"


def _has_schema(value: object) -> bool:
    """llama-server takes a schema under either type."""
    return isinstance(value, dict) and (value.get("type") == "json_schema" or "schema" in value)


def _is_any_json(value: object) -> bool:
    return _has_type("json_object")(value) and not _has_schema(value)


def _forces_tool(value: object) -> bool:
    return value == "required" or _has_type("function", "custom", "tool", "any")(value)


def _is_mode_any(value: object) -> bool:
    return isinstance(value, dict) and value.get("mode") == "ANY"


def _is_short_duration(value: object) -> bool:
    """Seconds, or text such as 1m30s. A negative one is for ever."""
    parts = _DURATION.findall(str(value)[:40])
    seconds = sum(float(number) * _UNIT_S[unit] for number, unit in parts)
    return bool(parts) and not str(value).startswith("-") and seconds < _SHORT_KEEP_ALIVE_S


_FIELDS = {
    "tools": [_Field("tools"), _Field("functions")],
    "forced-tool": [
        _Field("tool_choice", _forces_tool),
        _Field("function_call", _is_object),
        _Field("toolConfig.functionCallingConfig", _is_mode_any),
    ],
    "schema": [
        _Field("response_format", _has_schema),
        _Field("text.format", _has_schema),
        _Field("output_config.format"),
        _Field("output_format", _has_schema),
        _Field("format", _is_object),
        _Field("json_schema"),
        _Field("guided_json"),
        _Field("structured_outputs.json"),
        _Field("generationConfig.responseSchema"),
        _Field("generationConfig.responseJsonSchema"),
    ],
    "json": [
        _Field("response_format", _is_any_json),
        _Field("text.format", _is_any_json),
        _Field("format", lambda value: value == "json"),
        _Field("structured_outputs.json_object"),
        _Field("generationConfig.responseMimeType", lambda value: value == "application/json"),
    ],
    "grammar": [
        _Field("grammar"),
        _Field("ebnf"),
        _Field("regex"),
        _Field("guided_grammar"),
        _Field("guided_regex"),
        _Field("guided_choice"),
        _Field("structured_outputs.grammar"),
        _Field("structured_outputs.regex"),
        _Field("structured_outputs.choice"),
    ],
    "images": [_Field("images")],
    "thinking": [
        _Field("thinking", _has_type("enabled", "adaptive")),
        _Field("think", off=False),
        _Field("reasoning_effort", _is_effort),
        _Field("reasoning.effort", _is_effort),
        _Field("reasoning.max_tokens"),
        _Field("reasoning.enabled", off=False),
        _Field("enable_thinking", off=False),
        _Field("chat_template_kwargs.enable_thinking", off=False),
        _Field("chat_template_kwargs.thinking", off=False),
        _Field("generationConfig.thinkingConfig.thinkingBudget", off=0),
        _Field("generationConfig.thinkingConfig.thinkingLevel"),
    ],
    "logprobs": [
        _Field("logprobs"),
        _Field("top_logprobs"),
        _Field("n_probs"),
        _Field("generationConfig.responseLogprobs"),
        _Field("generationConfig.logprobs"),
    ],
    # Scoring the prompt needs each of its tokens computed, cached or not.
    "prompt-logprobs": [_Field("prompt_logprobs", lambda value: True), _Field("echo")],
    "several-answers": [
        _Field("n", _is_several),
        _Field("best_of", _is_several),
        _Field("use_beam_search"),
        _Field("generationConfig.candidateCount", _is_several),
    ],
    "logit-bias": [_Field("logit_bias"), _Field("bad_words")],
    "prediction": [_Field("prediction")],
    "lora": [_Field("lora"), _Field("lora_path")],
    "web-search": [_Field("web_search_options", _is_object), _Field("search_parameters")],
    "hosted-tools": [_Field("mcp_servers"), _Field("data_sources")],
    "guardrails": [_Field("guardrails")],
    "low-priority": [_Field("service_tier", lambda value: value == "flex")],
    "stored-history": [_Field("previous_response_id"), _Field("conversation"), _Field("context")],
    "cache-off": [_Field("cache_prompt", lambda value: value is False)],
    "short-keep-alive": [_Field("keep_alive", _is_short_duration)],
}
# A server refuses these in a request that has no tools.
_TOOL_SETTINGS = ("tool_choice", "parallel_tool_calls", "function_call", "toolConfig")

# By how the type of a tool starts, or the name of its only field.
_TOOL_KINDS = {
    "web-search": ("web_search", "web_fetch", "googleSearch", "google_search"),
    "hosted-tools": ("mcp", "file_search", "code_interpreter", "code_execution", "codeExecution"),
}
_MEDIA_OF_TYPE = {
    **dict.fromkeys(("image", "image_url", "input_image"), "images"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("document", "file", "input_file"), "files"),
}
_BLOB_FIELDS = ("inlineData", "inline_data", "fileData", "file_data")
_PART_LISTS = ("content", "parts", "output")
_MAX_DEPTH = 3  # A message, a tool's result in it, and an image in that.
_IN_PLACE_OF_MEDIA = "(left out)"

MEDIA = tuple(dict.fromkeys(_MEDIA_OF_TYPE.values()))
FEATURES = tuple(dict.fromkeys([*_FIELDS, *MEDIA]))

_FIELDS_UNDER: dict[str, list[tuple[str, _Field]]] = {}
for _feature, _fields in _FIELDS.items():
    for _field in _fields:
        _FIELDS_UNDER.setdefault(_field.path.partition(".")[0], []).append((_feature, _field))


def features_of(body: Body) -> list[str]:
    """In the order of FEATURES. A body may have any shape."""
    found = {
        feature
        for name in body.keys() & _FIELDS_UNDER
        for feature, field in _FIELDS_UNDER[name]
        if _is_asked(body, field)
    }
    found.update(filter(None, map(_tool_kind, _list_at(body, "tools"))))
    for name in PROMPT_FIELDS:
        found.update(_media_in(_list_at(body, name), _MAX_DEPTH))
    return [feature for feature in FEATURES if feature in found]


def has_stored_history(body: Body) -> bool:
    """Whether the server is to supply the earlier turns."""
    return any(_is_asked(body, field) for field in _FIELDS["stored-history"])


def without_feature(body: Body, name: str) -> Body:
    """A copy that does not ask for it. A few words take the place of an image or a file."""
    body = dict(body)
    for field in _FIELDS.get(name, ()):
        if _is_asked(body, field):
            body = _with_value(body, field.path, field.off)
    if name in _TOOL_KINDS and (tools := _list_at(body, "tools")):
        others = [tool for tool in tools if _tool_kind(tool) != name]
        body = _with_value(body, "tools", others or None)
    if name in ("tools", *_TOOL_KINDS) and not body.get("tools") and not body.get("functions"):
        body = {key: value for key, value in body.items() if key not in _TOOL_SETTINGS}
    if name in MEDIA:
        for key in PROMPT_FIELDS:
            if items := _list_at(body, key):
                body[key] = [_without_media(item, name, _MAX_DEPTH) for item in items]
    return body


def _is_asked(body: Body, field: _Field) -> bool:
    value: object = body
    for name in field.path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value is not None and bool(field.asks(value))


def _with_value(body: Body, path: str, value: object) -> Body:
    """None removes the field, and with it an object that held nothing else."""
    name, _, rest = path.partition(".")
    if rest:
        value = _with_value(body[name], rest, value) or None
    if value is None:
        return {key: item for key, item in body.items() if key != name}
    return {**body, name: value}


def _list_at(holder: Body, name: str) -> list[Any]:
    value = holder.get(name)
    return value if isinstance(value, list) else []


def _tool_kind(tool: object) -> str | None:
    name = str(tool.get("type") or next(iter(tool), "")) if isinstance(tool, dict) else ""
    return next((kind for kind, starts in _TOOL_KINDS.items() if name.startswith(starts)), None)


def _media_kind(part: Body) -> str | None:
    if isinstance(kind := part.get("type"), str):
        return _MEDIA_OF_TYPE.get(kind)
    for name in _BLOB_FIELDS:
        if isinstance(blob := part.get(name), dict):
            mime_type = str(blob.get("mimeType") or blob.get("mime_type"))
            return _MEDIA_OF_TYPE.get(mime_type.partition("/")[0], "files")
    return None


def _media_in(items: list[Any], depth: int) -> Iterator[str]:
    for item in items if depth else ():
        if not isinstance(item, dict) or plain_role(item):
            continue
        if item.get("images"):
            yield "images"
        if kind := _media_kind(item):
            yield kind
        for name in _PART_LISTS:
            if parts := _list_at(item, name):
                yield from _media_in(parts, depth - 1)


def _without_media(item: object, kind: str, depth: int) -> object:
    if not (depth and isinstance(item, dict)):
        return item
    if _media_kind(item) == kind:
        if "type" not in item:
            return {"text": _IN_PLACE_OF_MEDIA}
        is_responses = item["type"] in ("input_image", "input_file")
        return {"type": "input_text" if is_responses else "text", "text": _IN_PLACE_OF_MEDIA}
    kept = _with_value(item, "images", None) if kind == "images" else dict(item)
    for name in _PART_LISTS:
        if parts := _list_at(item, name):
            kept[name] = [_without_media(part, kind, depth - 1) for part in parts]
    return kept
