"""Timing this model on this hardware, to choose how much a step may hold."""

import time

from ttft.engine.runner import MAX_STEP_TOKENS, Output, Runner
from ttft.engine.settings import Settings
from ttft.schedule.cost import CostLearner, CostModel
from ttft.schedule.plan import Chunk, Clear, Request
from ttft.schedule.scheduler import Limits

# llama.cpp's CPU attention works on tiles of 64 tokens, which its threads split unevenly. Deep in
# a prompt, steps of 64 prefill a third slower than large ones, and steps of 96 a tenth.
_EFFICIENT_STEP_TOKENS = 96
_DEFAULT_STEP_TOKENS = 128
_LEAST_STEP_TOKENS = 4
_MIN_DEFAULT_STEP_MS = 50.0
_WARM_UP_S = 2.0


def timed_compute(
    runner: Runner, learner: CostLearner, chunks: list[Chunk]
) -> dict[Request, Output]:
    started_s = time.monotonic()
    outputs = runner.compute(chunks)
    if spans := [(chunk.start, len(chunk.tokens)) for chunk in chunks]:
        learner.observe(spans, (time.monotonic() - started_s) * 1000)
    return outputs


def warm_up(runner: Runner, context_tokens: int, vocabulary_size: int) -> CostLearner:
    """Page the weights in, then time steps of several shapes."""
    learner, request, start = CostLearner(), Request([], 0, 0.0), 0
    runner.compute([Chunk(request, 0, 0, [0, 0], True)])
    runner.move([Clear(0, 0)])
    deadline_s = time.monotonic() + _WARM_UP_S
    for count in (1, 1, 1, 16, 64, 1, 64, 128, 1, 64):
        if start + count > context_tokens or (start > 16 and time.monotonic() > deadline_s):
            break
        tokens = [(start + i) * 7919 % vocabulary_size for i in range(count)]
        timed_compute(runner, learner, [Chunk(request, 0, start, tokens, True)])
        start += count
    runner.move([Clear(0, 0)])
    return learner


def choose_limits(settings: Settings, cost: CostModel) -> Limits:
    """A target that the user sets is kept even where smaller steps are wasteful."""
    if settings.itl_target_ms:
        return Limits(settings.slots, settings.itl_target_ms, _LEAST_STEP_TOKENS, MAX_STEP_TOKENS)
    step_ms = max(cost.step_ms + cost.span_ms(0, _DEFAULT_STEP_TOKENS), _MIN_DEFAULT_STEP_MS)
    return Limits(settings.slots, step_ms, _EFFICIENT_STEP_TOKENS, MAX_STEP_TOKENS)
