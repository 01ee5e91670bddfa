"""A finding is a prediction: evidence, one change, and the milliseconds that it should save."""

from collections.abc import Iterable
from enum import StrEnum
from typing import TypeVar

from msgspec import Struct


class Cause(StrEnum):
    COLD_START = "cold-start"
    CONNECTION = "connection"
    NETWORK = "network"
    BUFFERING = "buffering"
    REASONING = "reasoning"
    RETRIES = "retries"
    ORCHESTRATION = "orchestration"
    RETRIEVAL = "retrieval"
    QUEUEING = "queueing"
    BATCH_WAIT = "batch-wait"
    HEAD_OF_LINE = "head-of-line"
    CONTENTION = "contention"
    LONG_PROMPT = "long-prompt"
    SLOW_PREFILL = "slow-prefill"
    CPU_OFFLOAD = "cpu-offload"
    CONTEXT_TRUNCATED = "context-truncated"
    NO_PREFIX_CACHE = "no-prefix-cache"
    CACHE_ROUTING = "cache-routing"
    UNSTABLE_PREFIX = "unstable-prefix"


class Finding(Struct):
    cause: Cause
    gain_ms: float | None
    evidence: str
    fix: str


AnyFinding = TypeVar("AnyFinding", bound=Finding)


def ranked(findings: Iterable[AnyFinding]) -> list[AnyFinding]:
    """Largest gain first; those whose gain can't be known come last."""
    return sorted(findings, key=lambda finding: -(finding.gain_ms or 0.0))
