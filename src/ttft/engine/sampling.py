"""Choosing a request's next token."""

import random
from collections import Counter

import numpy as np

from ttft.apis.serving import ApiError
from ttft.engine.backends.seam import Logits, Model
from ttft.engine.chat.requests import Common
from ttft.engine.constraint import Constraint

_REPETITION_WINDOW_TOKENS = 64  # As in llama-server.
_RANDOM_SEED = -1  # As in llama-server.
_GREEDY_BELOW = 1e-4  # A smaller temperature would overflow the logits.
_NEGLIGIBLE_WEIGHT = 1e-10  # Against the likeliest token. Leaving such out spares sorting them.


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

    def sample(self, logits: Logits) -> int:
        """Raises ConstraintError."""
        self._adjust(logits)
        if self._constraint:
            self._constraint.forbid(logits)
        token = pick(logits, self._asked, self._draw())
        self.accept(token)
        return token

    def accept(self, token: int) -> None:
        """Raises ConstraintError."""
        if self._constraint:
            self._constraint.accept(token)
        self._counts[token] += 1
        self._recent = [*self._recent[1 - _REPETITION_WINDOW_TOKENS :], token]

    def _draw(self) -> float:
        """With a seed it depends on its position alone, so another engine can go on from it."""
        if self._asked.seed is None or self._asked.seed == _RANDOM_SEED:
            return random.random()
        return random.Random(f"{self._asked.seed} {self._counts.total()}").random()

    def _adjust(self, logits: Logits) -> None:
        asked = self._asked
        if (factor := asked.repetition_penalty or asked.repeat_penalty or 1) != 1:
            seen = logits[self._recent]
            logits[self._recent] = np.where(seen > 0, seen / factor, seen * factor)
        if self._counts and (asked.frequency_penalty or asked.presence_penalty):
            by_count = np.array(list(self._counts.values())) * (asked.frequency_penalty or 0)
            logits[list(self._counts)] -= by_count + (asked.presence_penalty or 0)
        if self._bias:
            logits[list(self._bias)] += np.array(list(self._bias.values()), np.float32)


def pick(logits: Logits, asked: Common, draw: float) -> int:
    """`draw` is uniform from 0 to 1. The filters apply in the order of OpenAI's API and vLLM."""
    temperature = 1.0 if asked.temperature is None else asked.temperature
    if temperature < _GREEDY_BELOW:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()) / temperature)
    tokens = np.flatnonzero(weights > _NEGLIGIBLE_WEIGHT)
    if 0 < (top_k := asked.top_k or 0) < len(tokens):
        tokens = np.sort(tokens[np.argpartition(weights[tokens], -top_k)[-top_k:]])
    weights = weights[tokens]
    least_weight = asked.min_p or 0.0
    if asked.top_p is not None and asked.top_p < 1:
        ranked = np.sort(weights)[::-1]
        sums = ranked.cumsum(dtype=np.float64)
        least_weight = max(least_weight, ranked[np.searchsorted(sums, asked.top_p * sums[-1])])
    sums = (weights * (weights >= least_weight)).cumsum(dtype=np.float64)
    return int(tokens[np.searchsorted(sums, draw * sums[-1], side="right")])
