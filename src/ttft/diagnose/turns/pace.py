"""What a server's own work takes, by the requests that it has answered so far."""

import math
from dataclasses import dataclass

from ttft.diagnose.thresholds import CACHEABLE_TOKENS


@dataclass(slots=True)
class Pace:
    """Bounds from the quickest requests, which need no fit and so hold from the second request."""

    floor_ms: float = math.inf
    token_ms: float = math.inf  # At most, as each request's floor is in it.
    # Of prompts that were mostly new, and long enough for the floor to matter little.
    new_token_ms: float = math.inf

    def learn(self, took_ms: float, computed_tokens: float, is_mostly_new: bool) -> None:
        if not (took_ms > 0 and computed_tokens > 0):
            return
        self.floor_ms = min(self.floor_ms, took_ms)
        self.token_ms = min(self.token_ms, took_ms / computed_tokens)
        if is_mostly_new and computed_tokens >= CACHEABLE_TOKENS:
            self.new_token_ms = min(self.new_token_ms, took_ms / computed_tokens)

    def most_ms(self, computed_tokens: float) -> float:
        """Infinite until a request has been seen."""
        return self.floor_ms + self.token_ms * max(computed_tokens, 1)
