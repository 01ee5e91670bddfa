"""The mends, by the names that flags and records give them."""

from enum import StrEnum


class Mend(StrEnum):
    ORDER = "order"
    CHANGING_TEXT = "changing-text"
    STEADY_OPTIONS = "steady-options"
    BREAKPOINTS = "breakpoints"
    SIDE_REQUESTS = "side-requests"
    WARM_AHEAD = "warm-ahead"
