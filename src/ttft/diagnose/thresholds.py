"""What counts as much, the same for probes, traffic, server metrics and the lint."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ttft.record.table import Mask

DEFAULT_TARGET_MS = 300.0  # About where people notice a wait.
# A smaller gain is not worth a user's attention, nor safe from the scheduler's noise.
READING_PACE_MS = 100.0  # Tokens that come faster than this outrun a reader.
MIN_GAIN_MS = 50.0
# What is left of a round trip within one region.
NEARBY_ROUND_TRIP_MS = 2.0
# Below this, the hardware rather than the prompt is what stands out.
SLOW_TOKENS_PER_S = 1500
# A warm Ollama reports up to this much "loading" on every request.
WARM_LOAD_MS = 500.0
# A shorter prompt has too little to gain from a prefix cache.
CACHEABLE_TOKENS = 512
# A chat template's own opening is cached in any traffic, and so is no hit.
TEMPLATE_TOKENS = 64
LEAST_HIT_SHARE = 0.1
# Of one request's wait, for a reason to be worth its words.
TELLING_SHARE = 0.2

Counts = NDArray[Any] | float


def is_significant(gain_ms: float, error_ms: float) -> bool:
    return gain_ms >= MIN_GAIN_MS and gain_ms > error_ms


def is_cache_hit(cached_tokens: Counts, input_tokens: Counts) -> Mask:
    """Whether a cache served more of a prompt than it does of any prompt at all."""
    least_tokens = np.fmax(TEMPLATE_TOKENS, LEAST_HIT_SHARE * input_tokens)
    return np.asarray(cached_tokens > least_tokens)
