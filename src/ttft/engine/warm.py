"""Prefilling the prompts of `--warm FILE` before the server says that it is ready."""

import queue
from pathlib import Path

import msgspec

from ttft.apis.serving import ApiError
from ttft.engine.chat.requests import Json, decoded
from ttft.engine.engine import Engine
from ttft.engine.generation import Event, Failed
from ttft.engine.prepare import Preparer
from ttft.errors import InputError, TtftError
from ttft.inputs.documents import json_values
from ttft.inputs.text import read_text


def read_warm_file(path: Path) -> dict[str, Json]:
    """Request bodies by where they stand. A file that is not JSON is one system prompt."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(
        ('{"', '[{"')
    )
    if not is_json:  # Whether the application keeps the file's last line break costs a few tokens.
        return {str(path): _body(text, str(path))}
    values = {f"{path}, line {line}": value for line, value in json_values(text, path)}
    return {place: _body(value, place) for place, value in values.items()}


def _body(value: object, place: str) -> Json:
    if isinstance(value, dict) and value.get("role") == "system":
        value = {"messages": [value]}
    elif isinstance(value, dict) and "system" in value and "messages" not in value:
        value = value["system"]
    if isinstance(value, str):
        value = {"messages": [{"role": "system", "content": value}]}
    if not isinstance(value, dict) or not value.keys() & {"messages", "prompt"}:
        raise InputError(f"{place}: expected a system prompt, or a body with messages or a prompt.")
    messages = value.get("messages")
    ending = messages[-1] if isinstance(messages, list) and messages else None
    if isinstance(ending, dict) and ending.get("role") in ("system", "developer"):
        # Many templates want a user's turn, and some put the system prompt inside it.
        value = {**value, "messages": [*value["messages"], {"role": "user", "content": "."}]}
    return {**value, "max_completion_tokens": 0}


def prefill(engine: Engine, bodies: dict[str, Json]) -> None:
    if not bodies:
        return
    preparer = Preparer(engine.model, engine.context_tokens)
    for place, body in bodies.items():
        try:
            checked = decoded(msgspec.json.encode(body))
            generation = preparer.prepare(checked, "messages" in body).generation
        except (ApiError, UnicodeError) as error:
            raise InputError(f"{place}: {error}") from None
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        generation.emit = events.put
        engine.submit(generation)
        if isinstance(events.get(), Failed):
            raise TtftError(f"The engine stopped: {engine.error}")
