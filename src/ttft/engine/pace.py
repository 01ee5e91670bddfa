"""Timing this model on this hardware."""

import time

from ttft.engine.backends.seam import Logits, Runner
from ttft.schedule.cost import CostLearner
from ttft.schedule.plan import Chunk, Clear, Request

_WARM_UP_S = 2.0
_WARM_UP_STEP_TOKENS = (1, 1, 1, 16, 64, 1, 64, 128, 1, 64)
_LEAST_WARM_UP_TOKENS = 16  # Even on a slow machine, one step must be a prefill.
_TOKEN_STRIDE = 7919  # A prime, to spread the tokens over the vocabulary.


def timed_compute(
    runner: Runner, learner: CostLearner, chunks: list[Chunk]
) -> dict[Request, Logits]:
    started_s = time.monotonic()
    outputs = runner.compute(chunks)
    if spans := [(chunk.start, len(chunk.tokens)) for chunk in chunks]:
        learner.observe(spans, (time.monotonic() - started_s) * 1000)
    return outputs


def made_up_chunk(start: int, count: int, vocabulary_size: int) -> Chunk:
    """For the first slot."""
    tokens = [(start + i) * _TOKEN_STRIDE % vocabulary_size for i in range(count)]
    return Chunk(Request([], 0, 0.0), 0, start, tokens, True)


def warm_up(runner: Runner, context_tokens: int, vocabulary_size: int) -> CostLearner:
    """Page the weights in, then time steps of several shapes."""
    learner = CostLearner()
    runner.compute([made_up_chunk(0, 2, vocabulary_size)])
    runner.move([Clear(0, 0)])
    deadline_s = time.monotonic() + _WARM_UP_S
    start = 0
    for count in _WARM_UP_STEP_TOKENS:
        is_late = start > _LEAST_WARM_UP_TOKENS and time.monotonic() > deadline_s
        if is_late or start + count > context_tokens:
            break
        timed_compute(runner, learner, [made_up_chunk(start, count, vocabulary_size)])
        start += count
    runner.move([Clear(0, 0)])
    return learner
