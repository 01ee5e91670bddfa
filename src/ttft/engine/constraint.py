"""Constrained decoding: holding an answer to a JSON schema, or to a call of a tool."""

import json
import re
from collections.abc import Sequence

import llguidance
import numpy as np
from numpy.typing import NDArray

from ttft.engine.backends.seam import Model
from ttft.engine.chat.answer import THOUGHT_CLOSES, call_opening
from ttft.engine.chat.calls import CALL_OPEN
from ttft.engine.chat.requests import Function, Json
from ttft.engine.closed_schema import closed

# Given free whitespace, a model that is stuck fills its answer with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# What no grammar can hold a model to, such as uniqueItems, is passed over, as Ollama does.
_LENIENT = {"lenient": True, "coerce_one_of": True}
_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): (?:failed to compile JSON schema: )?")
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
            raise ConstraintError(_reason(self._matcher.get_error()))


class Constraints:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._tokenizer = model.grammar_tokenizer()

    def build(
        self, answer: Json | None, functions: Sequence[Function], in_thought: bool, is_strict: bool
    ) -> Constraint:
        """The answer is JSON of that schema, if there is one, or else a call of some function."""
        try:
            return self._compiled(_grammar(answer, functions, is_strict), in_thought)
        except ConstraintError as error:
            at_fault = next(filter(self._cannot_be_enforced, functions), None)
            if at_fault is None:
                raise
            raise ConstraintError(f"{error}, in the parameters of {at_fault.name}") from None

    def _compiled(self, grammar: str, in_thought: bool) -> Constraint:
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        return Constraint(matcher, self._model, in_thought)

    def _cannot_be_enforced(self, function: Function) -> bool:
        grammar = _grammar(None, [function], is_strict=False)
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0).is_error()


def _grammar(answer: Json | None, functions: Sequence[Function], is_strict: bool) -> str:
    starts = []
    rules = []
    for number, function in enumerate(functions):
        opening = call_opening(function.name)
        rules.append(_rule(f"call_{number}", function.parameters or _NO_ARGUMENTS, is_strict=False))
        if answer is None:  # Without its closing brace, so that all the rest is arguments.
            starts.append(f"{json.dumps(opening)} call_{number}")
        else:
            starts.append(f'{json.dumps(CALL_OPEN + opening)} call_{number} "}}"')
    if answer is not None:
        starts.append("answer")
        rules.append(_rule("answer", answer, is_strict))
    return "\n".join([f"start: {' | '.join(starts)}", *rules])


def _rule(name: str, schema: Json, is_strict: bool) -> str:
    options = _LAYOUT if is_strict else _LAYOUT | _LENIENT
    return f"{name}: %json {json.dumps({**closed(schema), 'x-guidance': options})}"


def _reason(complaint: str) -> str:
    """Without its place in our grammar. That of a pattern ends some lines further down."""
    first, *rest = complaint.splitlines()
    details = (line.removeprefix("error: ") for line in rest if line.startswith("error: "))
    return " ".join([_PLACE_IN_GRAMMAR.sub("", first), *details])[:_MAX_REASON_CHARS]
