"""Choosing a request's next token."""

import weakref
import zlib
from collections import Counter

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from ttft.engine.constraint import Constraint
from ttft.engine.model import Model
from ttft.engine.requests import ApiError, Common
from ttft.engine.runner import Output

_REPETITION_WINDOW_TOKENS = 64  # As in llama-server.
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
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        weakref.finalize(self, llama.llama_sampler_free, self._chain)
        stages = _stages(asked)
        self._is_seeded = len(stages) > 1 and asked.seed not in (None, -1)
        for stage in stages:
            llama.llama_sampler_chain_add(self._chain, stage)

    def sample(self, output: Output) -> int:
        """Raises ConstraintError."""
        self._adjust(output.logits)
        if self._constraint:
            self._constraint.forbid(output.logits)
        if self._is_seeded:
            self._reseed()
        token: int = llama.llama_sampler_sample(self._chain, output.context, output.row)
        self.accept(token)
        return token

    def accept(self, token: int) -> None:
        """Raises ConstraintError."""
        if self._constraint:
            self._constraint.accept(token)
        self._counts[token] += 1
        self._recent = [*self._recent[1 - _REPETITION_WINDOW_TOKENS :], token]

    def _reseed(self) -> None:
        """Each draw depends on its position alone, so that another engine can go on from it."""
        seed = zlib.crc32(b"%d %d" % (self._asked.seed or 0, self._counts.total()))
        last = llama.llama_sampler_chain_n(self._chain) - 1
        llama.llama_sampler_free(llama.llama_sampler_chain_remove(self._chain, last))
        draw = llama.llama_sampler_init_dist(seed % llama.LLAMA_DEFAULT_SEED)
        llama.llama_sampler_chain_add(self._chain, draw)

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


def _stages(asked: Common) -> "list[llama.llama_sampler_p]":
    """Temperature comes first, as in OpenAI's API and vLLM."""
    temperature = 1.0 if asked.temperature is None else asked.temperature
    if temperature < _GREEDY_BELOW:
        return [llama.llama_sampler_init_greedy()]
    return [
        llama.llama_sampler_init_temp(temperature),
        llama.llama_sampler_init_top_k(asked.top_k or 0),
        llama.llama_sampler_init_top_p(1.0 if asked.top_p is None else asked.top_p, 1),
        llama.llama_sampler_init_min_p(asked.min_p or 0.0, 1),
        llama.llama_sampler_init_dist(llama.LLAMA_DEFAULT_SEED),  # Asks for a random one.
    ]
