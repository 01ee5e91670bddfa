"""The mends' figures as sentences. The relay's process can load this, as it needs no NumPy."""

from collections.abc import Sequence

from ttft.mend.totals import MendTotals, WarmingCost
from ttft.record.record import Mending
from ttft.units import counted, duration

NOTHING_MENDED = "No request was mended."


def closing_lines(totals: MendTotals) -> list[str]:
    lines = [
        f"The mend {each.name} spared {counted(each.spared_tokens, 'token')} in "
        f"{counted(each.requests, 'request')}."
        for each in sorted(totals.mends, key=lambda each: -each.spared_tokens)
    ] or [NOTHING_MENDED]
    if totals.warming.requests:
        lines.append(warming_sentence(totals.warming))
    return lines


def warming_sentence(cost: WarmingCost) -> str:
    text = f"Warming took {counted(cost.requests, 'request')}"
    if cost.cancelled:
        text += f" ({cost.cancelled:,} cancelled)"
    text += f" and {duration(cost.server_ms)} of the server's time"
    if cost.uncounted == cost.requests:
        text += ". The server told no count of their tokens."
    else:
        bound = "up to " if cost.cache_unknown else ""
        text += f", and computed {bound}{counted(cost.computed_tokens, 'token')}."
        if cost.uncounted:
            text += f" That leaves out {counted(cost.uncounted, 'request')} with no count."
    if cost.billed_requests:
        text += (
            f" A paid API bills for {counted(cost.billed_requests, 'request')}: "
            f"{counted(cost.billed_tokens, 'input token')}, and {cost.billed_cached_tokens:,} "
            "at its price for cached ones."
        )
    return text


def turn_words(
    mendings: Sequence[Mending], warming_tokens: int | None, is_estimate: bool
) -> list[str]:
    """Clauses for one request's line."""
    words = []
    if mendings:
        words.append(f"mended: {', '.join(map(_with_its_tokens, mendings))}")
    if warming_tokens:
        bound = "up to " if is_estimate else ""  # The server does not tell what it had cached.
        words.append(f"warming computed {bound}{warming_tokens:,}")
    return words


def _with_its_tokens(mending: Mending) -> str:
    if mending.spared_tokens:
        return f"{mending.name} (spared {mending.spared_tokens:,})"
    return mending.name
