"""How much one step may hold."""

from dataclasses import dataclass

from ttft.schedule.cost import CostModel

MAX_STEP_TOKENS = 2048
# llama.cpp's CPU attention works on tiles of 64 tokens, which its threads split unevenly. Deep in
# a prompt, steps of 64 prefill a third slower than large ones, and steps of 96 a tenth.
_EFFICIENT_STEP_TOKENS = 96
_DEFAULT_STEP_TOKENS = 128
_LEAST_STEP_TOKENS = 4
_MIN_DEFAULT_STEP_MS = 50.0


@dataclass(frozen=True, slots=True)
class StepLimits:
    running: int  # Requests that hold a slot at once.
    step_ms: float
    min_step_tokens: int  # Even if they take longer, so that prompts always get on.
    max_step_tokens: int
    # If set, prompts fill the step with up to this many tokens each, as other engines' do.
    # Otherwise a prompt that ends in a step never waits for a slice of a longer one.
    max_chunk_tokens: int | None = None


def engine_limits(slots: int, itl_target_ms: float | None, cost: CostModel) -> StepLimits:
    """A target that the user sets is kept even where smaller steps are wasteful."""
    if itl_target_ms:
        return StepLimits(slots, itl_target_ms, _LEAST_STEP_TOKENS, MAX_STEP_TOKENS)
    step_ms = max(cost.step_ms + cost.span_ms(0, _DEFAULT_STEP_TOKENS), _MIN_DEFAULT_STEP_MS)
    return StepLimits(slots, step_ms, _EFFICIENT_STEP_TOKENS, MAX_STEP_TOKENS)
