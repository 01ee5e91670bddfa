"""The figures of a set of requests. A failure counts as infinitely slow, so it improves none."""

import math
from dataclasses import dataclass

import numpy as np

from ttft.record.percentiles import PERCENTILES, Series
from ttft.record.record import FailureKind
from ttft.record.table import Column, Mask, Table

# The name in an SLO and in JSON, and the name in a report.
METRICS = {
    "ttft": "first token",
    "ttfv": "first visible",
    "itl": "each gap",
    "tpot": "mean gap (TPOT)",
    "e2e": "whole answer",
}
COLUMNS = {"ttft": "ttft_ms", "ttfv": "ttfv_ms", "itl": "itl_ms", "tpot": "itl_ms", "e2e": "e2e_ms"}


def finite(value: float, digits: int = 3) -> float | None:
    return round(float(value), digits) if math.isfinite(value) else None


def showed_nothing(table: Table) -> Mask:
    """Answers seen to have tokens but no visible one. Another tool may simply not tell."""
    was_watched = table.flag("reasoning_events") | ~np.isnan(table["headers_ms"])
    return was_watched & np.isnan(table["ttfv_ms"]) & ~np.isnan(table["ttft_ms"])


def without_first_token(table: Table) -> int:
    """How many requests have neither a first token nor an error."""
    return int((table.ok & np.isnan(table["ttft_ms"])).sum())


def _open_gaps_ms(table: Table) -> Column:
    """The silence in which each client left. NaN unless it outlasted the usual gap, as a gap that
    was cut shorter than that would flatter the pace."""
    silences_ms, paces_ms = table["silence_ms"], table["itl_ms"]
    if np.isnan(silences_ms).all():
        return silences_ms
    common_ms = np.nan_to_num(Series(paces_ms).quantile(0.5))
    silences_ms[silences_ms <= np.where(np.isnan(paces_ms), common_ms, paces_ms)] = np.nan
    return silences_ms


def _mean_gaps_ms(table: Table) -> Column:
    """With an open gap as one more."""
    paces_ms, open_ms = table["itl_ms"], _open_gaps_ms(table)
    if np.isnan(open_ms).all():
        return paces_ms
    span_ms = table["waited_ms"] - table["ttft_ms"]
    closed = np.divide(span_ms - open_ms, paces_ms, out=np.zeros_like(span_ms), where=paces_ms > 0)
    return np.where(np.isnan(open_ms), paces_ms, span_ms / (closed + 1))


def series_of(table: Table, metric: str) -> Series:
    ok = table.ok
    if metric == "itl":
        done = table.where(ok)
        gaps_ms, open_ms = done.token_gaps_ms(), _open_gaps_ms(done)
        if (is_open := ~np.isnan(open_ms)).any():
            # Only some requests' gaps may be kept, and the others' last would weigh too much.
            is_kept = np.isin(done.rows, done.columns.gap_rows)
            gaps_ms = np.append(gaps_ms, open_ms[is_open & is_kept])
        # A failed request stands for as many endless gaps as the others had each, spread evenly.
        lost = (
            round(len(gaps_ms) * (~ok).sum() / ok.sum()) if 0 < (~ok).sum() < 20 * ok.sum() else 0
        )
        if (~ok).any() and not lost:
            return Series(np.full(1, np.inf))
        return Series(np.insert(gaps_ms, np.linspace(0, len(gaps_ms), lost).astype(int), np.inf))
    return Series(times_ms(table, metric))


def times_ms(table: Table, metric: str) -> Column:
    """One for each request. NaN where it has no such time, and did not fail."""
    values = _mean_gaps_ms(table) if metric == "tpot" else table[COLUMNS[metric]]
    if metric == "ttfv":  # It thought until the cap, so the wait was longer than anyone knows.
        values[showed_nothing(table)] = np.inf
    if metric == "e2e":  # An answer that was left midway took at least until then.
        values = np.where(np.isnan(values), table["waited_ms"], values)
    values[~table.ok] = np.inf
    return values


def visible_series(table: Table) -> Series:
    """To the first visible token, or to the first of any kind where a file tells no other."""
    waits_ms = np.fmax(table["ttfv_ms"], table["ttft_ms"])
    # An answer that was all thinking kept its reader waiting at least to its end.
    was_all_thinking = showed_nothing(table) & table.flag("reasoning_events")
    waits_ms = np.where(was_all_thinking, np.fmax(waits_ms, table["e2e_ms"]), waits_ms)
    return Series(np.where(table.ok, waits_ms, np.inf))


@dataclass(frozen=True, slots=True)
class Percentile:
    ms: float  # Infinite if it falls among failures; NaN if nothing was measured.
    low_ms: float
    high_ms: float
    is_supported: bool


@dataclass(frozen=True, slots=True)
class Figures:
    requests: int
    failures: dict[FailureKind, int]
    without_first_token: int
    duration_s: float
    requests_per_s: float | None
    input_tokens_per_s: float | None
    output_tokens_per_s: float | None
    percentiles: dict[str, dict[str, Percentile]]

    @property
    def failed(self) -> int:
        return sum(self.failures.values())

    def to_json(self) -> dict[str, object]:
        return {
            "requests": self.requests,
            "failed": self.failed,
            "failures": self.failures,
            "without_first_token": self.without_first_token,
            **{f"{metric}_ms": _to_json(values) for metric, values in self.percentiles.items()},
            "duration_s": round(self.duration_s, 3),
            "requests_per_s": self.requests_per_s,
            "input_tokens_per_s": self.input_tokens_per_s,
            "output_tokens_per_s": self.output_tokens_per_s,
        }


def _to_json(values: dict[str, Percentile]) -> dict[str, object]:
    return {
        **{name: finite(value.ms) for name, value in values.items()},
        "ci95": {name: [finite(v.low_ms), finite(v.high_ms)] for name, v in values.items()},
        "unsupported": [name for name, value in values.items() if not value.is_supported],
    }


def warm(table: Table) -> Table:
    return table.where(~table.flag("cold"))


def duration_s(table: Table) -> float:
    """The steps' own spans, without the pauses between them."""
    table = table.where(~np.isnan(table.due_at))
    total_s, steps = 0.0, table.labels("step").codes
    ends_at = table.ended_at
    for step in np.unique(steps):
        total_s += float(ends_at[steps == step].max() - table.due_at[steps == step].min())
    return total_s


def figures_of(table: Table) -> Figures:
    """Percentiles leave cold requests out, unless there is no other; counts and rates do not."""
    seconds, done = duration_s(table), table.where(table.ok)
    timed = warm(table) if warm(done).rows.size else table

    def per_second(name: str) -> float | None:
        counts = done[name]
        is_known = seconds and not np.isnan(counts).all()
        return finite(float(np.nansum(counts, dtype=np.float64)) / seconds) if is_known else None

    return Figures(
        requests=len(table),
        failures=table.failures(),
        without_first_token=without_first_token(table),
        duration_s=seconds,
        requests_per_s=finite(len(done) / seconds) if seconds else None,
        input_tokens_per_s=per_second("input_tokens"),
        output_tokens_per_s=per_second("output_tokens"),
        percentiles={metric: _percentiles(series_of(timed, metric)) for metric in METRICS},
    )


def _percentiles(series: Series) -> dict[str, Percentile]:
    return {
        name: Percentile(series.quantile(share), *series.interval(share), series.supports(share))
        for name, share in PERCENTILES.items()
    }
