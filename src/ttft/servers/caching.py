"""What a server's prefix cache asks of a prompt."""

from typing import NamedTuple

# How many blocks before a breakpoint a provider looks for an earlier entry.
LOOK_BACK_BLOCKS = 20


class CacheRules(NamedTuple):
    """By default, any shared prefix is cached for good."""

    min_tokens: int = 0
    step_tokens: int = 1
    retention_s: float | None = None
    longer_retention: str | None = None  # How to ask for more.
    marker: str | None = None  # The field that marks a breakpoint, if only those are cached.
    marks_the_end: bool = False
