"""How long a request will wait for its first token at a replica, learnt from earlier requests."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ttft.record.stats import non_negative_least_squares

_REMEMBERED = 96
_LONG_TOKENS = 256
_REFIT_EVERY = 32
_FASTEST_TOKEN_MS = 0.002
_PRIOR_WEIGHT = 0.2


class Situation(NamedTuple):
    uncached_tokens: float
    ahead_tokens: float  # Of other prompts, still to be prefilled.
    others: int  # Requests in flight.


class WaitLearner:
    """Keeps long and short prefills apart, so that a run of cache hits can't hide the rate."""

    def __init__(self) -> None:
        self.floor_ms = 10.0
        self.token_ms = 0.5
        self.ahead_token_ms = 0.5
        self.other_ms = 0.0
        self.samples = 0
        self._short_rows: deque[list[float]] = deque(maxlen=_REMEMBERED)
        self._long_rows: deque[list[float]] = deque(maxlen=_REMEMBERED)

    def wait_ms(self, situation: Situation) -> float:
        uncached, ahead, others = situation
        own_ms = self.floor_ms + self.token_ms * uncached
        return own_ms + self.ahead_token_ms * ahead + self.other_ms * others

    def observe(self, situation: Situation, waited_ms: float) -> None:
        # Divided through, so that one stall does not outweigh a hundred ordinary requests.
        row = [feature / max(waited_ms, 0.1) for feature in (1.0, *situation)]
        rows = self._long_rows if situation.uncached_tokens >= _LONG_TOKENS else self._short_rows
        rows.append(row)
        self.samples += 1
        if self.samples < _REFIT_EVERY or self.samples % _REFIT_EVERY == 0:
            self._refit()

    def _refit(self) -> None:
        rows = np.array([*self._short_rows, *self._long_rows])
        # Where the traffic can't tell, the wait is all prefill, and prompts take turns.
        floor, tokens = _PRIOR_WEIGHT * rows[:, :2].mean(axis=0)
        priors = [[floor, 0, 0, 0], [0, tokens, -tokens, 0], [0, 0, 0, floor]]
        design = np.vstack([rows, priors])
        targets = np.r_[np.ones(len(rows)), np.zeros(3)]
        scales = np.maximum(abs(design).max(axis=0), 1e-12)
        fitted = non_negative_least_squares(design / scales, targets, range(4)) / scales
        self.floor_ms, self.token_ms, self.ahead_token_ms, self.other_ms = map(float, fitted)
        self.token_ms = max(self.token_ms, _FASTEST_TOKEN_MS)
