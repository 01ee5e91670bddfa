"""Lone requests that waited far longer than others of their length."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_SPIKE_TIMES = 3
_SPIKE_NOISES = 6
_LEAST_SPIKE_MS = 500
_LEAST_SINGLE_SPIKE_MS = 1000  # A healthy host may pause once, for less.
_SAME_LENGTH_SHARE = 0.05
# Shares of a prompt's length. One this long shows what it should take, and a shorter one hints.
_PEER_SHARE = 0.8
_HINT_SHARE = 0.2
# A length that was seen before may still fall just across the border to a new shape.
_FIRST_TIMES_SHARE = 0.75


class Sample(NamedTuple):
    tokens: int
    wait_ms: float


@dataclass(frozen=True, slots=True)
class Spikes:
    """Of prompts that the server had never seen and had to itself, in the order of sending."""

    samples: Sequence[Sample]
    floor_ms: float
    noise_ms: float

    @property
    def extras_ms(self) -> dict[Sample, float]:
        """How much longer each spike took than a prompt as long did at another time."""
        return self._beyond_peers(_PEER_SHARE)

    @property
    def usual_extra_ms(self) -> float:
        return statistics.median(self.extras_ms.values())

    @property
    def is_telling(self) -> bool:
        extras_ms = list(self.extras_ms.values())
        return len(extras_ms) > 1 or sum(extras_ms) > _LEAST_SINGLE_SPIKE_MS

    @property
    def is_first_time_only(self) -> bool:
        """One spike alone may have met a new length by chance."""
        spikes = self.extras_ms
        first_times = sum(
            not any(_is_as_long(earlier, spike) for earlier in self._before(spike))
            for spike in spikes
        )
        return first_times > 1 and first_times >= _FIRST_TIMES_SHARE * len(spikes)

    def worth_repeating(self) -> list[Sample]:
        """Those that look like spikes, at a length that was sent only once."""
        return [
            suspect
            for suspect in self._beyond_peers(_HINT_SHARE)
            if sum(_is_as_long(other, suspect) for other in self.samples) == 1
        ]

    def _before(self, sample: Sample) -> Sequence[Sample]:
        return self.samples[: self.samples.index(sample)]

    def _beyond_peers(self, least_share: float) -> dict[Sample, float]:
        """No fit is asked, as spikes would have bent it."""
        extras_ms = {}
        for sample in self.samples:
            quickest_ms = min(
                peer.wait_ms * max(sample.tokens / peer.tokens, 1)
                for peer in self.samples
                if peer.tokens >= least_share * sample.tokens
            )
            due_ms = max(quickest_ms, self.floor_ms)
            extra_ms = sample.wait_ms - due_ms
            is_large = extra_ms > max(_LEAST_SPIKE_MS, _SPIKE_NOISES * self.noise_ms)
            if is_large and sample.wait_ms > _SPIKE_TIMES * due_ms:
                extras_ms[sample] = extra_ms
        return extras_ms


def _is_as_long(other: Sample, sample: Sample) -> bool:
    return abs(other.tokens - sample.tokens) <= _SAME_LENGTH_SHARE * sample.tokens
