"""Conversations that the APIs allow and some templates refuse, put in ways that they take."""

import hashlib
from collections.abc import Iterator
from itertools import takewhile

from ttft.engine.chat.requests import Json

_ID_CHARS = 9  # Mistral's template takes no other length.


def ever_plainer(context: Json) -> Iterator[Json]:
    """A template's variables as they are, and then after each step that changes something."""
    yield context
    if tools := context.get("tools"):
        context = {**context, "tools": list(map(_in_full, tools))}
        yield context
    for step in (_with_one_system, _with_short_ids, _taking_turns, _with_no_system):
        if (messages := step(context["messages"])) != context["messages"]:
            context = {**context, "messages": messages}
            yield context


def _in_full(tool: Json) -> Json:
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": usual | tool["function"]} if "function" in tool else tool


def _with_one_system(messages: list[Json]) -> list[Json]:
    """Later instructions become the user's."""
    opening = list(takewhile(lambda each: each["role"] == "system", messages))
    text = "\n\n".join(each["content"] for each in opening)
    later = (e | {"role": "user"} if e["role"] == "system" else e for e in messages[len(opening) :])
    return [*([{"role": "system", "content": text}] if opening else []), *later]


def _with_short_ids(messages: list[Json]) -> list[Json]:
    def shortened(holder: Json, name: str) -> Json:
        given = holder.get(name)
        if given is None or (len(given) == _ID_CHARS and given.isalnum()):
            return holder
        return holder | {name: hashlib.sha256(ascii(given).encode()).hexdigest()[:_ID_CHARS]}

    return [
        each | {"tool_calls": [shortened(call, "id") for call in each["tool_calls"]]}
        if "tool_calls" in each
        else shortened(each, "tool_call_id")
        for each in messages
    ]


def _taking_turns(messages: list[Json]) -> list[Json]:
    """What a user says next, or after a tool's result, is joined to the message before."""
    joined: list[Json] = []
    for each in messages:
        last = joined[-1] if joined else {"role": None}
        is_more = each["role"] == "user" and last["role"] in ("user", "tool")
        if is_more or (each["role"] == last["role"] == "assistant" and "tool_calls" not in last):
            content = f"{last['content']}\n\n{each['content']}"
            joined[-1] = last | each | {"role": last["role"], "content": content}
        else:
            joined.append(each)
    return joined


def _with_no_system(messages: list[Json]) -> list[Json]:
    return _taking_turns([e | {"role": "user"} if e["role"] == "system" else e for e in messages])
