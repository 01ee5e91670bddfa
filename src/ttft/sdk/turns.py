"""A conversation as whole turns, which can be kept or dropped without breaking the API's rules.

Messages may be in OpenAI's chat format or Anthropic's.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from ttft.sdk.counting import Json

Turn = list[Json]  # A user's message, and all that follows it until the next.


def canonical(value: Any) -> Any:
    """Plain data with its keys sorted, so that it is serialised the same way every time."""
    if isinstance(value, str):
        return value
    if hasattr(value, "model_dump"):  # An SDK's own object.
        value = value.model_dump(exclude_none=True)
    if isinstance(value, dict):
        return {name: canonical(value[name]) for name in sorted(value)}
    return list(map(canonical, value)) if isinstance(value, list | tuple) else value


def blocks_of(message: Json, kind: str) -> list[Json]:
    content = message.get("content")
    return (
        [part for part in content if part.get("type") == kind] if isinstance(content, list) else []
    )


def calls_of(message: Json) -> list[Json]:
    return [*(message.get("tool_calls") or ()), *blocks_of(message, "tool_use")]


def result_ids(message: Json) -> list[str]:
    if message["role"] == "tool":
        return [message.get("tool_call_id", "")]
    return [block.get("tool_use_id", "") for block in blocks_of(message, "tool_result")]


def valid_messages(messages: Iterable[Any]) -> Iterator[tuple[Json, str | None]]:
    """Each message, with why an API would refuse it, if it would."""
    plain: list[Json] = list(map(canonical, messages))
    if not all(isinstance(message, dict) and "role" in message for message in plain):
        raise TypeError("Each message must be a dict with a role, or an SDK's message.")
    at = 0
    while at < len(plain):
        message = plain[at]
        end = at + 1
        fault = None
        if calls := calls_of(message):
            while end < len(plain) and result_ids(plain[end]):
                end += 1
            answered = [id for result in plain[at + 1 : end] for id in result_ids(result)]
            if sorted(answered) != sorted(call.get("id", "") for call in calls):
                fault = "a tool call and its results don't match"
        elif result_ids(message):
            fault = "a tool result without its call"
        elif message["role"] not in ("user", "assistant"):
            fault = "history takes no system message: give it as instructions"
        elif not message.get("content") or (
            isinstance(message["content"], str) and message["content"].isspace()
        ):
            fault = "empty"
        yield from ((each, fault) for each in plain[at:end])
        at = end


def split_turns(history: Iterable[Any]) -> tuple[list[Turn], list[tuple[Json, str]]]:
    """Also returns the messages left out, and why."""
    turns: list[Turn] = []
    left_out = []
    for message, fault in valid_messages(history):
        if not fault and message["role"] == "user" and not result_ids(message):
            turns.append([message])
        elif fault or not turns:
            left_out.append((message, fault or "it comes before the user's first message"))
        else:
            turns[-1].append(message)
    return turns, left_out
