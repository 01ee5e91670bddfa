"""Tokens that were generated before the first one showed: thinking, and answers held back."""

from collections.abc import Iterator

import numpy as np

from ttft.apis.reading import BUFFERED_EVENTS
from ttft.record.profile import Profile
from ttft.record.stats import follows
from ttft.record.table import Column, Table

_LEAST_MORE_TOKENS = 4  # Between answers, for their times to show the cost of a token.
_OVERSHOOT_SHARE = 0.25


def held_tokens(table: Table) -> Column:
    """Those that came together with the first."""
    whole = np.where(table.flag("buffered"), table.known("output_tokens") - _hidden(table), 0)
    together = table["tokens_with_first"]
    return np.asarray(np.maximum(np.where(np.isnan(together), whole, together) - 1, 0))


def _hidden(table: Table) -> Column:
    showed_thinking = table.flag("reasoning_events") | (table["ttfv_ms"] > table["ttft_ms"])
    return np.where(showed_thinking, 0, table.known("reasoning_tokens"))


def unseen_decoding(
    table: Table, profile: Profile | None, server_ms: Column
) -> Iterator[tuple[str, Column]]:
    hidden, held = _hidden(table), held_tokens(table)
    if not (hidden.any() or held.any()):
        return
    reported_ms = table["decode_ms"] / np.maximum(table["output_tokens"] - 1, 1)
    # An answer too short to be seen as held back may have been, and then its gaps are all zero.
    may_be_held = (held > 0) | (held.any() & (table["output_tokens"] < BUFFERED_EVENTS))
    gaps_ms = np.where(may_be_held, table["later_gap_ms"], table["itl_ms"])
    gaps_ms = np.where(np.isnan(gaps_ms), reported_ms, gaps_ms)
    if not np.isnan(gaps_ms).all():
        usual_ms = float(np.nanmedian(gaps_ms))
    else:
        usual_ms = (profile and profile.itl_ms) or _slope_ms(hidden + held, server_ms)
    gaps_ms[np.isnan(gaps_ms)] = usual_ms
    thinking_ms = hidden * gaps_ms
    # Some servers think faster than they stream, which shows as more thinking than there was time.
    if (thinking_ms > server_ms).mean() > _OVERSHOOT_SHARE and (
        slope_ms := _slope_ms(hidden + held, server_ms)
    ):
        thinking_ms = np.minimum(thinking_ms, hidden * slope_ms)
    yield "thinking", thinking_ms
    yield "held back", held * gaps_ms


def _slope_ms(tokens: Column, took_ms: Column) -> float:
    """What longer answers add, between the shortest and the longest third. 0 if they are alike."""
    low, high = np.quantile(tokens, [1 / 3, 2 / 3])
    if high < low + _LEAST_MORE_TOKENS or not follows(took_ms, tokens):
        return 0.0
    short, long = tokens <= low, tokens >= high
    more_ms = np.median(took_ms[long]) - np.median(took_ms[short])
    return max(float(more_ms / (np.median(tokens[long]) - np.median(tokens[short]))), 0.0)
