"""Figures as people read them."""

import math


def duration(ms: float) -> str:
    """A wait among failures is infinite, and one that nothing measured is NaN."""
    if not math.isfinite(ms):
        return "-" if math.isnan(ms) else "never"
    if abs(ms) >= 9_950:
        return f"{ms / 1000:,.1f} s"
    if abs(ms) >= 999.5:
        return f"{ms / 1000:.2f} s"
    return f"{ms:.0f} ms" if abs(ms) >= 9.95 else f"{ms:.1f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}"
