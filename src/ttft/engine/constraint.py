"""Constrained decoding: holding an answer to a JSON schema, or to a call of a tool."""

import json
from collections.abc import Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from ttft.engine.backends.seam import Model
from ttft.engine.chat.answer import THOUGHT_CLOSES, call_opening
from ttft.engine.chat.calls import CALL_OPEN
from ttft.engine.chat.requests import Function, Json

# Given free whitespace, a model that is stuck fills its answer with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_REASON_CHARS = 300
_LONGEST_CLOSE_BYTES = max(map(len, THOUGHT_CLOSES))
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class ConstraintError(ValueError):
    pass


class Constraint:
    """Follows one answer. A thought that is under way runs free until it closes."""

    def __init__(self, matcher: llguidance.LLMatcher, model: Model, in_thought: bool) -> None:
        self._matcher = matcher
        self._model = model
        self._thought: bytes | None = b"" if in_thought else None
        self._check()

    def forbid(self, logits: NDArray[np.float32]) -> None:
        if self._thought is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
            np.putmask(logits, allowed == 0, -np.inf)
            self._check()

    def accept(self, token: int) -> None:
        if self._thought is not None:
            tail = self._thought[-_LONGEST_CLOSE_BYTES:] + self._model.piece(token, True)
            self._thought = None if any(c.encode() in tail for c in THOUGHT_CLOSES) else tail
        elif token not in self._model.end_tokens:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ConstraintError(self._matcher.get_error().partition("\n")[0][:_MAX_REASON_CHARS])


class Constraints:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._tokenizer = model.grammar_tokenizer()

    def build(
        self, answer: Json | None, functions: Sequence[Function], in_thought: bool
    ) -> Constraint:
        """The answer is JSON of that schema, if there is one, or else a call of some function."""
        starts = []
        rules = []
        for number, function in enumerate(functions):
            opening = call_opening(function.name)
            rules.append(_rule(f"call_{number}", function.parameters or _NO_ARGUMENTS))
            if answer is None:  # Without its closing brace, so that all the rest is arguments.
                starts.append(f"{json.dumps(opening)} call_{number}")
            else:
                starts.append(f'{json.dumps(CALL_OPEN + opening)} call_{number} "}}"')
        if answer is not None:
            starts.append("answer")
            rules.append(_rule("answer", answer))
        grammar = "\n".join([f"start: {' | '.join(starts)}", *rules])
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        return Constraint(matcher, self._model, in_thought)


def _rule(name: str, schema: Json) -> str:
    return f"{name}: %json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"
