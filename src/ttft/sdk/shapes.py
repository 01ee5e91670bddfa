"""A prompt's parts as the arguments of the `openai` or `anthropic` client."""

import hashlib
import json
import re
from typing import Any

from ttft.sdk.counting import Json, dumps, text_of, without_breakpoint
from ttft.sdk.turns import blocks_of, canonical
from ttft.servers.openai import takes_cache_breakpoints

_STEM_CHARS = 5  # So that "weather" and "weathers" match.
_EPHEMERAL = {"type": "ephemeral"}


def tool_name(tool: Json) -> str:
    return str((tool.get("function") or tool).get("name") or tool.get("type"))


def shaped_tool(tool: Any, is_anthropic: bool) -> Json:
    """Either API's shape of a function becomes this one's."""
    tool = canonical(tool)
    if is_anthropic and "function" in tool:
        function = dict(tool["function"])
        tool = {"input_schema": function.pop("parameters", {"type": "object"}), **function}
    elif not is_anthropic and "input_schema" in tool:
        tool["parameters"] = tool.pop("input_schema")
        tool = {"type": "function", "function": tool}
    tool.pop("cache_control", None)
    return dict(canonical(tool))


def relevance(tool: Json, question: str) -> int:
    """The question's words that its name and description share."""
    function = tool.get("function") or tool
    description = f"{function.get('name')} {function.get('description', '')}"
    return len(_stems(question) & _stems(description))


def _stems(text: str) -> set[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", text)  # Splits camelCase.
    return {word[:_STEM_CHARS] for word in re.findall(r"[^\W_]{3,}", spaced.lower())}


def for_openai(
    system: list[str], stable: list[Json], fresh: list[Json], tools: list[Json], model: str | None
) -> Json:
    """`system` is the instructions, the tenant's material and the summary."""
    messages = [each for message in (*stable, *fresh) for each in _openai_messages(message)]
    if text := "\n\n".join(filter(None, system)):
        content: object = text
        if takes_cache_breakpoints(model or ""):
            marker = {"mode": "explicit"}
            content = [{"type": "text", "text": text, "prompt_cache_breakpoint": marker}]
        messages.insert(0, {"role": "system", "content": content})
    key = hashlib.sha256(dumps([tools, system[:2]]).encode(errors="replace")).hexdigest()[:32]
    return {"messages": _joined(messages, _join_texts), "prompt_cache_key": key}


def _openai_messages(message: Json) -> list[Json]:
    if results := blocks_of(message, "tool_result"):
        answers = [
            {"content": text_of(r), "role": "tool", "tool_call_id": r["tool_use_id"]}
            for r in results
        ]
        said = blocks_of(message, "text")
        return [*answers, {"content": said, "role": "user"}] if said else answers
    if uses := blocks_of(message, "tool_use"):
        functions = ({"arguments": dumps(use["input"]), "name": use["name"]} for use in uses)
        calls = [
            {"function": f, "id": u["id"], "type": "function"}
            for f, u in zip(functions, uses, strict=True)
        ]
        text = text_of({"content": blocks_of(message, "text")})
        return [{"content": text, "role": "assistant", "tool_calls": calls}]
    return [message]


def _join_texts(first: Json, second: Json) -> Json | None:
    """Many chat templates demand that user and assistant alternate."""
    if first["role"] == "tool":
        return None
    if all(isinstance(each.get("content") or "", str) for each in (first, second)):
        return {**second, "content": "\n\n".join(filter(None, map(text_of, (first, second))))}
    return {**second, "content": [*_as_blocks(first), *_as_blocks(second)]}


def for_anthropic(system: list[str], stable: list[Json], fresh: list[Json]) -> Json:
    """Breakpoints go after the instructions, the rest of the system prompt, and the history."""
    blocks: list[Json] = [{"type": "text", "text": text} for text in system if text.strip()]
    for block in blocks[:1] + blocks[-1:]:
        block["cache_control"] = dict(_EPHEMERAL)
    history = list(map(_anthropic_message, stable))
    rest = list(map(_anthropic_message, fresh))
    # Steps of the current turn are sent again with each further one.
    for messages in (history, rest[1:]):
        markable = [b for m in messages[-1:] for b in m["content"] if "thinking" not in b["type"]]
        for block in markable[-1:]:
            block["cache_control"] = dict(_EPHEMERAL)
    messages = _joined(
        [*history, *rest], lambda a, b: {**a, "content": a["content"] + b["content"]}
    )
    return {"messages": messages} | ({"system": blocks} if blocks else {})


def _anthropic_message(message: Json) -> Json:
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
        return {"role": "user", "content": [{**result, "content": text_of(message)}]}
    blocks = _as_blocks(message)
    for call in message.get("tool_calls") or ():
        arguments = call["function"].get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            arguments = {"arguments": arguments}
        blocks.append(
            {
                "type": "tool_use",
                "id": call["id"],
                "name": call["function"]["name"],
                "input": arguments,
            }
        )
    return {"role": message["role"], "content": blocks}


def _as_blocks(message: Json) -> list[Json]:
    content = message.get("content") or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    # Breakpoints left from earlier requests would soon pass the limit of four.
    return list(map(without_breakpoint, content))


def _joined(messages: list[Json], join: Any) -> list[Json]:
    result: list[Json] = []
    for message in messages:
        is_same_role = bool(result) and result[-1]["role"] == message["role"]
        if is_same_role and (both := join(result[-1], message)):
            result[-1] = both
        else:
            result.append(message)
    return result
