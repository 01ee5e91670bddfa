"""Counting a prompt's tokens, remembering the parts that come again."""

import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any

from ttft.apis.tokens import size_bytes

Json = dict[str, Any]
Template = Callable[[list[Json], list[Json]], str]

MESSAGE_TOKENS = 4  # What a chat format adds around a message.
_CAUTIOUS_BYTES_PER_TOKEN = 3.5  # Below the usual estimate, as a budget must not be overrun.
_REMEMBERED_TEXTS = 4096
# A tokenizer never merges across one of these, so the text between them can be counted apart.
_CONTROL = re.compile(r"(?=<\|[a-z_]+\|>|<start_of_turn>)")


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n\n".join(
            part.get("text") or dumps(without_breakpoint(part)) for part in content
        )
    return str(content)


def without_breakpoint(part: Json) -> Json:
    return {name: value for name, value in part.items() if name != "cache_control"}


class TokenCounter:
    def __init__(self, tokenizer: Any, chat_template: str | Template | None) -> None:
        self.is_estimate = tokenizer is None or chat_template is None
        self.count: Callable[[str], int] = functools.lru_cache(_REMEMBERED_TEXTS)(
            _counter(tokenizer)
        )
        self._template = (
            _compile(chat_template) if isinstance(chat_template, str) else chat_template
        )
        self._splits_exactly = hasattr(tokenizer, "encode")

    def message(self, message: Json) -> int:
        calls = message.get("tool_calls")
        return (
            MESSAGE_TOKENS
            + self.count(text_of(message))
            + (self.count(dumps(calls)) if calls else 0)
        )

    def request(self, messages: list[Json], tools: list[Json]) -> int:
        tool_tokens = self.count(dumps(tools)) if tools else 0
        if self._template is None:
            return sum(map(self.message, messages)) + tool_tokens + MESSAGE_TOKENS
        text = self._template([{**each, "content": text_of(each)} for each in messages], tools)
        # A server puts them in somehow, even where the template does not.
        name = (tools[0].get("function") or tools[0]).get("name", "") if tools else ""
        unseen = 0 if f'"{name}"' in text else tool_tokens
        pieces = _CONTROL.split(text)
        if self._splits_exactly and all(self._is_one_token(piece) for piece in pieces[1:]):
            return sum(map(self.count, pieces)) + unseen
        return self.count(text) + unseen

    def _is_one_token(self, piece: str) -> bool:
        return self.count(piece[: piece.index(">") + 1]) == 1

    def cut(self, text: str, limit_tokens: int) -> str:
        """The longest start of the text that fits, ending at a line or a word."""
        while text and (tokens := self.count(text)) > limit_tokens:
            end = min(len(text) * max(limit_tokens, 0) // tokens, len(text) - 1)
            breaks = (text.rfind(separator, end * 3 // 4, end + 1) for separator in "\n ")
            text = text[: next((at for at in breaks if at >= 0), end)].rstrip()
        return text


def _counter(tokenizer: Any) -> Callable[[str], int]:
    if tokenizer is None:
        return lambda text: math.ceil(size_bytes(text) / _CAUTIOUS_BYTES_PER_TOKEN)
    if hasattr(tokenizer, "encode_ordinary"):  # tiktoken
        return lambda text: len(tokenizer.encode(text, allowed_special="all"))
    if hasattr(tokenizer, "compile"):  # tokenizers from 1.0 on
        tokenizer = tokenizer.compile()
    if hasattr(tokenizer, "encode") and not isinstance(tokenizer, str):
        return lambda text: _length(tokenizer.encode(text, add_special_tokens=False))
    if callable(tokenizer):
        return lambda text: _length(tokenizer(text))
    raise TypeError("tokenizer must be of `tokenizers` or tiktoken, or a function of a text.")


def _length(result: Any) -> int:
    return result if isinstance(result, int) else len(getattr(result, "ids", result))


def _compile(source: str) -> Template:
    from ttft.apis.templates import compile_template

    template = compile_template(source, bos_token="", eos_token="")
    return lambda messages, tools: template.render(
        messages=[dict(each) for each in messages],
        tools=list(tools) if tools else None,
        add_generation_prompt=True,
    )
