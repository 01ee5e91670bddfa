"""gpt-oss's format: a row of messages, each with a header that says what it is."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from ttft.apis.serving import AnswerPiece, PieceKind
from ttft.engine.chat.answer import Parser
from ttft.engine.chat.requests import Function

_MESSAGE, _END = "<|message|>", "<|end|>"
HARMONY_MARKERS = frozenset(("<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE, _END))
# An answer that is held to a grammar can't write a header, so the prompt gives it one.
FINAL_HEADER = f"<|channel|>final{_MESSAGE}"
_RECIPIENT = re.compile(r"to=functions\.([\w.:-]+)")


def is_harmony(template: str) -> bool:
    return "<|channel|>" in template and _MESSAGE in template


class HarmonyParser(Parser):
    def __init__(self, functions: Sequence[Function] = (), is_single: bool = False) -> None:
        super().__init__(functions, is_single)
        self._header: str | None = None

    def feed(self, text: str, is_last: bool = False) -> list[AnswerPiece]:
        self._held += text
        return list(self._pieces(is_last))

    def _pieces(self, is_last: bool) -> Iterator[AnswerPiece]:
        while True:
            if self._header is None:
                if _MESSAGE not in self._held:
                    if is_last and self._held and "<|" not in self._held:
                        yield AnswerPiece(PieceKind.TEXT, self._held)  # It wrote no header at all.
                    return
                self._header, _, self._held = self._held.partition(_MESSAGE)
            recipient = _RECIPIENT.search(self._header)
            name = recipient[1] if recipient and recipient[1] in self._functions else None
            if name and not (is_last or _END in self._held):
                return
            text, end = self._take_until((_END,), is_last)
            if name and _is_object(text):  # One that was cut short is no call.
                yield from self._call(name, text.strip())
            elif text:
                is_thought = "analysis" in self._header
                yield AnswerPiece(PieceKind.THOUGHT if is_thought else PieceKind.TEXT, text)
            if not end:
                return
            self._header, self._held = None, self._held.removeprefix(_END)


def _is_object(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except (ValueError, RecursionError):
        return False
