"""Traffic of made-up words, for when only the lengths of the real requests are known."""

from collections.abc import Iterable
from typing import NamedTuple

from ttft.record.run import Reference
from ttft.workload.script import ScriptLine
from ttft.workload.text import FreshText

_REFERENCE_WAVES = 12
_LEAST_NEW_WORDS = 4


class RequestShape(NamedTuple):
    tokens: int
    shared_tokens: int  # With its conversation's last request, or else with all requests.
    output_tokens: int | None = None
    conversation: float | None = None
    sent_s: float | None = None
    ended_s: float | None = None


def shapes_of(reference: Reference) -> list[RequestShape]:
    shape = RequestShape(reference.input_tokens, reference.shared_tokens, reference.output_tokens)
    return [shape] * (_REFERENCE_WAVES * reference.concurrency)


def made_up_lines(shapes: Iterable[RequestShape]) -> list[ScriptLine]:
    """A word is a token."""
    text = FreshText()
    last_words: dict[float, list[str]] = {}
    lines = []
    for shape in shapes:
        shared = min(shape.shared_tokens, max(shape.tokens - _LEAST_NEW_WORDS, 0))
        earlier = None if shape.conversation is None else last_words.get(shape.conversation)
        words = (earlier or text.block(0, shared).split())[:shared]
        words += text.words(shape.tokens - len(words)).split()
        if shape.conversation is not None:
            last_words[shape.conversation] = words
        body = {"messages": [{"role": "user", "content": " ".join(words)}]}
        lines.append(ScriptLine(body, None, shape.sent_s, shape.ended_s, shape.output_tokens))
    return lines
