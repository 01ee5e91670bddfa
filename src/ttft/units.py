"""Figures as people read them."""


def duration(ms: float) -> str:
    if abs(ms) >= 9_950:
        return f"{ms / 1000:,.1f} s"
    if abs(ms) >= 999.5:
        return f"{ms / 1000:.2f} s"
    return f"{ms:.0f} ms" if abs(ms) >= 9.95 else f"{ms:.1f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
