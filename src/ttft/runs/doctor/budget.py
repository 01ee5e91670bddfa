"""The time and the tokens that an examination may spend, in all and on the present probe."""

import time
from collections.abc import Callable
from dataclasses import dataclass

OUT_OF_TIME = "it did not fit the budget"
OUT_OF_TOKENS = "it did not fit the token cap"


class ProbeStoppedError(Exception):
    """This probe can't go on. The message says why."""


class ExaminationStoppedError(ProbeStoppedError):
    """Nor can any other."""


@dataclass(frozen=True, slots=True)
class Caps:
    in_flight: int
    total_tokens: int | None

    def __str__(self) -> str:
        tokens = f", {self.total_tokens:,} tokens in all" if self.total_tokens else ""
        return f"{self.in_flight} requests in flight{tokens}"


def shortened(tokens: int, until: Callable[[int], bool], floor: int, percent: int = 25) -> int:
    """Take off this much at a time, until the test passes or the floor is crossed."""
    while tokens > floor and not until(tokens):
        tokens = tokens * (100 - percent) // 100
    return tokens


class Budget:
    def __init__(self, caps: Caps) -> None:
        self.deadline = self.probe_deadline = float("inf")
        self.tokens_left = self.probe_tokens_left = float(caps.total_tokens or "inf")

    @property
    def time_left_s(self) -> float:
        return self.probe_deadline - time.monotonic()

    @property
    def total_left_s(self) -> float:
        return self.deadline - time.monotonic()

    def affords(self, seconds: float, tokens: int = 0) -> bool:
        """Whether this fits the current probe's share."""
        return seconds <= self.time_left_s and tokens <= self.probe_tokens_left

    def require(self, seconds: float, tokens: int = 0) -> None:
        """For what a probe can't do without, which may eat into later probes' shares."""
        if tokens > self.tokens_left:
            raise ProbeStoppedError(OUT_OF_TOKENS)
        if seconds > self.total_left_s:
            raise ProbeStoppedError(OUT_OF_TIME)

    def spend(self, tokens: int) -> None:
        if tokens > self.tokens_left:
            raise ProbeStoppedError(OUT_OF_TOKENS)
        self.tokens_left -= tokens
        self.probe_tokens_left -= tokens
