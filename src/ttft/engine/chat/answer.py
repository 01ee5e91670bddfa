"""Telling a chat model's thinking, answer and tool calls apart, as its text streams."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from ttft.apis.serving import AnswerPiece, PieceKind
from ttft.engine.chat.calls import (
    BARE_CALLS,
    CALL_MARKS,
    CALL_OPEN,
    INNER_MARKS,
    WrittenCall,
    read_calls,
)
from ttft.engine.chat.requests import Function
from ttft.engine.text import partial_match_length

# What opens a thought, and what closes it.
THOUGHT_MARKS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",  # Gemma
    "[THINK]": "[/THINK]",  # Mistral
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command R
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
}
THOUGHT_CLOSES = tuple(THOUGHT_MARKS.values())
# Control tokens are left out of an answer's text, but for these.
MARKERS = frozenset(
    filter(None, (*THOUGHT_MARKS, *THOUGHT_CLOSES, "<|channel>", *CALL_MARKS, *CALL_MARKS.values()))
).union(INNER_MARKS)

_FORCED_OPENING = re.compile(r'\{"name": (".*?"), "arguments": ')


def call_opening(name: str) -> str:
    """How a call that the request demands is made to begin."""
    return f'{{"name": {json.dumps(name)}, "arguments": '


def knows_thoughts(template: str) -> bool:
    return any(mark in template for mark in THOUGHT_MARKS)


def ends_in_thought(prompt: str) -> bool:
    return prompt[-64:].rstrip().endswith(tuple(THOUGHT_MARKS))


class Parser(ABC):
    """It holds back only what may turn out to be a marker."""

    def __init__(self, functions: Sequence[Function], is_single: bool) -> None:
        self.calls = 0
        self._functions = {function.name: function for function in functions}
        self._is_single = is_single
        self._held = ""

    @abstractmethod
    def feed(self, text: str, is_last: bool = False) -> list[AnswerPiece]: ...

    def _take_until(self, markers: Sequence[str], is_last: bool) -> tuple[str, str | None]:
        """And the marker, which is left in place."""
        held = self._held
        found = [(start, marker) for marker in markers if (start := held.find(marker)) >= 0]
        undecided = 0 if is_last else partial_match_length(held, markers)
        end, marker = min(found, default=(len(held) - undecided, None))
        self._held = held[end:]
        return held[:end], marker

    def _call(self, name: str, arguments: str) -> Iterator[AnswerPiece]:
        if not (self._is_single and self.calls):
            self.calls += 1
            # Mistral's template takes only ids of nine letters and digits.
            yield AnswerPiece(PieceKind.CALL, arguments, secrets.token_hex(5)[:9], name)


class _Part(Enum):
    OPENING = auto()
    THOUGHT = auto()
    TEXT = auto()
    CALLS = auto()
    FORCED_NAME = auto()
    FORCED_ARGUMENTS = auto()


class AnswerParser(Parser):
    """For the models that put marks around their thoughts and calls."""

    def __init__(
        self,
        in_thought: bool = False,
        functions: Sequence[Function] = (),
        must_call: bool = False,
        is_json: bool = False,
        is_single: bool = False,
        may_think: bool = False,
    ) -> None:
        super().__init__(functions, is_single)
        self._may_think = may_think
        # JSON may quote any marker, so there a call counts only at the very start.
        self._markers = tuple(CALL_MARKS) if functions and not is_json else ()
        self._call_openings: tuple[str, ...] = ()
        if functions:
            self._call_openings = (CALL_OPEN,) if is_json else BARE_CALLS
        self._after_thought = _Part.FORCED_NAME if must_call else _Part.OPENING
        self._part = _Part.THOUGHT if in_thought else self._after_thought
        self._skips_space = in_thought
        self._calls_close: str | None = None
        self._tried_chars = 0  # Of those held.

    def feed(self, text: str, is_last: bool = False) -> list[AnswerPiece]:
        self._held += text
        pieces: list[AnswerPiece] = []
        while True:
            if self._skips_space:
                self._held = self._held.lstrip()
                self._skips_space = not self._held
            before = self._part
            pieces += self._advance(is_last)
            if self._part is before:
                return pieces

    def _advance(self, is_last: bool) -> Iterator[AnswerPiece]:
        match self._part:
            case _Part.OPENING:
                yield from self._opening(is_last)
            case _Part.THOUGHT:
                thought, close = self._take_until(THOUGHT_CLOSES, is_last)
                if thought:
                    yield AnswerPiece(PieceKind.THOUGHT, thought)
                if close:
                    self._drop(close, self._after_thought)
            case _Part.TEXT:
                text, mark = self._take_until(self._markers, is_last)
                if text:
                    yield AnswerPiece(PieceKind.TEXT, text)
                if mark:
                    self._part, self._calls_close = _Part.CALLS, CALL_MARKS[mark]
            case _Part.CALLS:
                yield from self._finished_calls(is_last)
            case _Part.FORCED_NAME if opening := _FORCED_OPENING.match(self._held):
                yield from self._call(json.loads(opening[1]), "")
                self._drop(opening[0], _Part.FORCED_ARGUMENTS)
            case _Part.FORCED_ARGUMENTS if self._held:
                yield AnswerPiece(PieceKind.CALL, self._held)
                self._held = ""

    def _opening(self, is_last: bool) -> Iterator[AnswerPiece]:
        text = self._held.lstrip()
        space = self._held.removesuffix(text)
        # Before a thought, it would be a blank message of its own. GLM writes a line break there.
        if space and not self._may_think:
            self._held = text
            yield AnswerPiece(PieceKind.TEXT, space)
        if mark := next(filter(text.startswith, THOUGHT_MARKS), None):
            self._held = text
            self._drop(mark, _Part.THOUGHT)
        elif text.startswith(self._call_openings):
            self._held, self._part = text, _Part.CALLS
        elif is_last or not any(m.startswith(text) for m in (*THOUGHT_MARKS, *self._call_openings)):
            self._part = _Part.TEXT

    def _drop(self, marker: str, then: _Part) -> None:
        self._held = self._held[len(marker) :]
        self._part = then
        self._skips_space = True

    def _finished_calls(self, is_last: bool) -> Iterator[AnswerPiece]:
        """An argument may quote the closing mark, so one that ends no call is passed over."""
        close, held = self._calls_close, self._held
        calls: list[WrittenCall] = []
        while close and not calls and (at := held.find(close, self._tried_chars)) >= 0:
            self._tried_chars = at + len(close)
            calls = read_calls(held[: self._tried_chars], self._functions)
        if not (calls or is_last):
            return
        end = self._tried_chars if calls else len(held)
        text, self._held, self._tried_chars = held[:end], held[end:], 0
        calls = calls or read_calls(text, self._functions)
        for name, arguments in calls:
            yield from self._call(name, json.dumps(arguments, ensure_ascii=False))
        if not calls:  # What is no call after all is the model's answer.
            yield AnswerPiece(PieceKind.TEXT, text)
        self._part = _Part.TEXT
        self._skips_space = bool(calls)
