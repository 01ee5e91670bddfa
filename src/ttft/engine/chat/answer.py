"""Telling a chat model's thinking, answer and tool calls apart, as its text streams."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from ttft.engine.chat.requests import Function, Json
from ttft.engine.text import partial_match_length

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
# Of Qwen and Hermes, Mistral, and Llama 3. Llama 3 may also answer with the bare object.
_CALL_MARKERS = (CALL_OPEN, "[TOOL_CALLS]", "<|python_tag|>")
_BARE_CALLS = ('{"name"', '{"type": "function"')
# Control tokens are left out of an answer's text, but for these.
MARKERS = (THINK_OPEN, THINK_CLOSE, CALL_CLOSE, *_CALL_MARKERS)

_FORCED_OPENING = re.compile(r'\{"name": (".*?"), "arguments": ')
_XML_CALL = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def call_opening(name: str) -> str:
    """How a call that the request demands is made to begin."""
    return f'{{"name": {json.dumps(name)}, "arguments": '


class _Part(Enum):
    OPENING = auto()
    THOUGHT = auto()
    TEXT = auto()
    CALLS = auto()
    FORCED_NAME = auto()
    FORCED_ARGUMENTS = auto()


class AnswerParser:
    """Yields the deltas of OpenAI's stream. It holds back only what may turn out to be a marker."""

    def __init__(
        self,
        in_thought: bool = False,
        functions: Sequence[Function] = (),
        must_call: bool = False,
        is_json: bool = False,
        is_single: bool = False,
    ) -> None:
        self.calls = 0
        self._functions = {function.name: function for function in functions}
        self._is_single = is_single
        # JSON may quote any marker, so there a call counts only at the very start.
        self._markers = _CALL_MARKERS if functions and not is_json else ()
        self._call_openings: tuple[str, ...] = ()
        if functions:
            self._call_openings = (CALL_OPEN,) if is_json else _BARE_CALLS
        self._after_thought = _Part.FORCED_NAME if must_call else _Part.OPENING
        self._part = _Part.THOUGHT if in_thought else self._after_thought
        self._skips_space = in_thought
        self._held = ""

    def feed(self, text: str, is_last: bool = False) -> list[Json]:
        self._held += text
        deltas: list[Json] = []
        while True:
            if self._skips_space:
                self._held = self._held.lstrip()
                self._skips_space = not self._held
            before = self._part
            deltas += self._advance(is_last)
            if self._part is before:
                return deltas

    def _advance(self, is_last: bool) -> Iterator[Json]:
        match self._part:
            case _Part.OPENING:
                yield from self._opening(is_last)
            case _Part.THOUGHT:
                thought, is_closed = self._take_until((THINK_CLOSE,), is_last)
                if thought:
                    yield {"reasoning_content": thought}
                if is_closed:
                    self._drop(THINK_CLOSE, self._after_thought)
            case _Part.TEXT:
                text, is_call = self._take_until(self._markers, is_last)
                if text:
                    yield {"content": text}
                if is_call:
                    self._part = _Part.CALLS
            case _Part.CALLS if is_last or CALL_CLOSE in self._held:
                yield from self._finished_calls(is_last)
            case _Part.FORCED_NAME if opening := _FORCED_OPENING.match(self._held):
                yield from self._call(json.loads(opening[1]), "")
                self._drop(opening[0], _Part.FORCED_ARGUMENTS)
            case _Part.FORCED_ARGUMENTS if self._held:
                yield {"tool_calls": [{"index": 0, "function": {"arguments": self._held}}]}
                self._held = ""

    def _opening(self, is_last: bool) -> Iterator[Json]:
        text = self._held.lstrip()
        if space := self._held[: len(self._held) - len(text)]:
            self._held = text
            yield {"content": space}
        if text.startswith(THINK_OPEN):
            self._drop(THINK_OPEN, _Part.THOUGHT)
        elif text.startswith(self._call_openings):
            self._part = _Part.CALLS
        elif is_last or not any(m.startswith(text) for m in (THINK_OPEN, *self._call_openings)):
            self._part = _Part.TEXT

    def _drop(self, marker: str, then: _Part) -> None:
        self._held = self._held[len(marker) :]
        self._part = then
        self._skips_space = True

    def _take_until(self, markers: Sequence[str], is_last: bool) -> tuple[str, bool]:
        held = self._held
        starts = [start for marker in markers if (start := held.find(marker)) >= 0]
        undecided = 0 if is_last else partial_match_length(held, markers)
        end = min(starts, default=len(held) - undecided)
        self._held = held[end:]
        return held[:end], bool(starts)

    def _finished_calls(self, is_last: bool) -> Iterator[Json]:
        end = len(self._held) if is_last else self._held.rindex(CALL_CLOSE) + len(CALL_CLOSE)
        text, self._held = self._held[:end], self._held[end:]
        calls = list(self._read_calls(text))
        for name, arguments in calls:
            yield from self._call(name, json.dumps(arguments, ensure_ascii=False))
        if not calls:  # What is no call after all is the model's answer.
            yield {"content": text}
        self._part = _Part.TEXT
        self._skips_space = bool(calls)

    def _read_calls(self, text: str) -> Iterator[tuple[str, object]]:
        if tagged := _XML_CALL.findall(text):
            for name, inside in tagged:
                if name in self._functions:
                    yield name, _xml_arguments(inside, self._functions[name])
            return
        end = 0
        while (start := text.find("{", end)) >= 0:
            try:
                call, end = json.JSONDecoder().raw_decode(text, start)
            except (ValueError, RecursionError):
                return
            if isinstance(name := call.get("name"), str) and name in self._functions:
                yield name, call.get("arguments") or call.get("parameters") or {}

    def _call(self, name: str, arguments: str) -> Iterator[Json]:
        if not (self._is_single and self.calls):
            # Mistral's template takes only ids of nine letters and digits.
            call = {"index": self.calls, "id": secrets.token_hex(5)[:9], "type": "function"}
            self.calls += 1
            yield {"tool_calls": [{**call, "function": {"name": name, "arguments": arguments}}]}


def _xml_arguments(text: str, function: Function) -> Json:
    """Values are bare text there, so only the schema tells "1" from 1."""
    properties = (function.parameters or {}).get("properties")
    arguments = {}
    for name, value in _XML_ARGUMENT.findall(text):
        schema = properties.get(name) if isinstance(properties, dict) else None
        is_text = isinstance(schema, dict) and schema.get("type") == "string"
        try:
            arguments[name] = value if is_text else json.loads(value)
        except (ValueError, RecursionError):
            arguments[name] = value
    return arguments


def joined(deltas: Sequence[Json]) -> Json:
    """The message that these deltas add up to."""
    message: Json = {"role": "assistant", "content": "".join(d.get("content", "") for d in deltas)}
    if thought := "".join(delta.get("reasoning_content", "") for delta in deltas):
        message["reasoning_content"] = thought
    calls: list[Json] = []
    for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
        if "id" in part:
            calls.append({"id": part["id"], "type": "function", "function": {**part["function"]}})
        else:
            calls[-1]["function"]["arguments"] += part["function"]["arguments"]
    if calls:
        message |= {"content": message["content"].strip() or None, "tool_calls": calls}
    return message
