"""Choosing a request's next token."""

import zlib
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ttft.engine.backends.seam import Model, Output, Randomness
from ttft.engine.chat.requests import ApiError, Common
from ttft.engine.constraint import Constraint

_REPETITION_WINDOW_TOKENS = 64  # As in llama-server.
_RANDOM_SEED = -1  # As in llama-server.
_GREEDY_BELOW = 1e-4  # A smaller temperature would overflow the logits.


class Sampler:
    def __init__(
        self, model: Model, asked: Common, prompt: list[int], constraint: Constraint | None
    ) -> None:
        self._asked = asked
        self._constraint = constraint
        self._recent = prompt[-_REPETITION_WINDOW_TOKENS:]
        self._counts: Counter[int] = Counter()
        self._bias = dict(asked.logit_bias or {})
        if not all(0 <= token < model.vocabulary_size for token in self._bias):
            raise ApiError("logit_bias names a token that this model lacks.", "logit_bias")
        if asked.ignore_eos and not constraint:  # A finished document has nothing else to say.
            self._bias |= dict.fromkeys(model.end_tokens, -np.inf)
        self._picker = model.new_picker(_randomness(asked))

    def sample(self, output: Output) -> int:
        """Raises ConstraintError."""
        self._adjust(output.logits)
        if self._constraint:
            self._constraint.forbid(output.logits)
        token = self._picker.pick(output, self._seed())
        self.accept(token)
        return token

    def accept(self, token: int) -> None:
        """Raises ConstraintError."""
        if self._constraint:
            self._constraint.accept(token)
        self._counts[token] += 1
        self._recent = [*self._recent[1 - _REPETITION_WINDOW_TOKENS :], token]

    def _seed(self) -> int | None:
        """Each draw depends on its position alone, so that another engine can go on from it."""
        if self._asked.seed is None or self._asked.seed == _RANDOM_SEED:
            return None
        return zlib.crc32(b"%d %d" % (self._asked.seed, self._counts.total()))

    def _adjust(self, logits: NDArray[np.float32]) -> None:
        asked = self._asked
        if (factor := asked.repetition_penalty or asked.repeat_penalty or 1) != 1:
            seen = logits[self._recent]
            logits[self._recent] = np.where(seen > 0, seen / factor, seen * factor)
        if self._counts and (asked.frequency_penalty or asked.presence_penalty):
            by_count = np.array(list(self._counts.values())) * (asked.frequency_penalty or 0)
            logits[list(self._counts)] -= by_count + (asked.presence_penalty or 0)
        if self._bias:
            logits[list(self._bias)] += np.array(list(self._bias.values()), np.float32)


def _randomness(asked: Common) -> Randomness | None:
    temperature = 1.0 if asked.temperature is None else asked.temperature
    if temperature < _GREEDY_BELOW:
        return None
    return Randomness(
        temperature=temperature,
        top_k=asked.top_k or 0,
        top_p=1.0 if asked.top_p is None else asked.top_p,
        min_p=asked.min_p or 0.0,
    )
