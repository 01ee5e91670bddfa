"""Choosing a request's next token."""

from dataclasses import dataclass

import llama_cpp as llama
import numpy as np

from ttft.engine.model import Model
from ttft.engine.runner import Output


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    ignore_eos: bool = False


class Sampler:
    def __init__(self, model: Model, settings: Sampling) -> None:
        self._banned = model.end_tokens if settings.ignore_eos else []
        self._chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        if settings.temperature == 0:
            stages = [llama.llama_sampler_init_greedy()]
        else:
            # The largest value asks llama.cpp for a random seed.
            random = llama.LLAMA_DEFAULT_SEED
            stages = [
                llama.llama_sampler_init_temp(settings.temperature),
                llama.llama_sampler_init_top_p(settings.top_p, 1),
                llama.llama_sampler_init_dist(
                    random if settings.seed is None else settings.seed % random
                ),
            ]
        for stage in stages:
            llama.llama_sampler_chain_add(self._chain, stage)

    def sample(self, output: Output) -> int:
        output.logits[self._banned] = -np.inf
        token: int = llama.llama_sampler_sample(self._chain, output.context, output.row)
        return token

    def close(self) -> None:
        llama.llama_sampler_free(self._chain)
