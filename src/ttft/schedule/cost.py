"""How long a step of the model takes, learnt from the steps that it has run."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ttft.record.stats import non_negative_least_squares

Span = tuple[int, int]  # Tokens already in a sequence, and tokens added to it.

_REMEMBERED_STEPS = 64
_REFIT_EVERY_DECODES = 32


@dataclass(frozen=True, slots=True)
class CostModel:
    step_ms: float
    token_ms: float
    # For each new token and each earlier one that it attends to. Decoding reads the whole cache
    # for one token, where a chunk reads it once for many.
    prefill_pair_ms: float = 0.0
    decode_pair_ms: float = 0.0

    def span_ms(self, start: int, count: int) -> float:
        pair_ms = self.decode_pair_ms if count == 1 else self.prefill_pair_ms
        return count * (self.token_ms + pair_ms * (start + count / 2))

    def tokens_within(self, budget_ms: float, start: int, at_most: int) -> int:
        """The longest chunk from `start` that costs no more than the budget."""
        low, high = 0, at_most
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (
                (middle, high) if self.span_ms(start, middle) <= budget_ms else (low, middle - 1)
            )
        return low


def _features(spans: Iterable[Span]) -> list[float]:
    features = [1.0, 0.0, 0.0, 0.0]
    for start, count in spans:
        features[1] += count
        features[3 if count == 1 else 2] += count * (start + count / 2)
    return features


class CostLearner:
    """Keeps recent steps of each kind, so that a long answer can't push out all the prefills."""

    def __init__(self) -> None:
        self.model = CostModel(0.0, 1.0)
        self._prefills: deque[list[float]] = deque(maxlen=_REMEMBERED_STEPS)
        self._decodes: deque[list[float]] = deque(maxlen=_REMEMBERED_STEPS)
        self._decodes_seen = 0

    def observe(self, spans: list[Span], took_ms: float) -> None:
        features = _features(spans)
        # Divided through, so that it is relative errors that the fit makes small.
        row = [feature / max(took_ms, 1e-3) for feature in features]
        if features[2]:
            self._prefills.append(row)
        else:
            self._decodes.append(row)
            self._decodes_seen += 1
            if self._decodes_seen % _REFIT_EVERY_DECODES:
                return
        design = np.array([*self._prefills, *self._decodes])
        scales = np.maximum(design.max(axis=0), 1e-12)
        fitted = (
            non_negative_least_squares(design / scales, np.ones(len(design)), range(4)) / scales
        )
        if fitted[1] > 0:  # A model in which tokens are free would plan unbounded steps.
            self.model = CostModel(*map(float, fitted))
