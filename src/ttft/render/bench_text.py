"""A load run's figures as words and cells, for both the terminal and the page."""

import math

import numpy as np

from ttft.diagnose.figures import METRICS, Figures, Percentile
from ttft.diagnose.summary import Summary
from ttft.record.percentiles import PERCENTILES
from ttft.render.fleet import describe_replica
from ttft.units import counted, duration

Rows = list[list[str]]


def value(ms: float) -> str:
    return "-" if math.isnan(ms) else duration(ms) if math.isfinite(ms) else "never"


def marked(percentile: Percentile) -> str:
    return value(percentile.ms) + "?" * (
        not percentile.is_supported and math.isfinite(percentile.ms)
    )


def _interval(percentile: Percentile) -> str:
    if not math.isfinite(percentile.ms) or (
        not percentile.low_ms and math.isinf(percentile.high_ms)
    ):
        return ""
    per_unit, digits = (1000, 2) if percentile.ms >= 999.5 else (1, int(percentile.ms < 99.95))
    low, high = (f"{ms / per_unit:.{digits}f}" for ms in (percentile.low_ms, percentile.high_ms))
    return f"over {low}" if math.isinf(percentile.high_ms) else f"{low}–{high}"


def percentile_rows(figures: Figures) -> Rows:
    """Each metric's row is followed by its 95% intervals."""
    rows = [["", *PERCENTILES]]
    for metric, percentiles in figures.percentiles.items():
        is_repeat = metric == "ttfv" and percentiles == figures.percentiles["ttft"]
        if not is_repeat and not math.isnan(percentiles["p50"].ms):
            rows.append([METRICS[metric], *map(marked, percentiles.values())])
            rows.append(["  95% CI", *map(_interval, percentiles.values())])
    return rows


def step_rows(summary: Summary) -> Rows:
    """Empty for a run of one step, or of rounds that are all alike."""
    if not (summary.info and summary.info.swept):
        return []
    rows = [
        [
            "",
            "done/s",
            "failed",
            "TTFT p50",
            "TTFT p95",
            "gap p95",
            *["good/s", "SLO"] * bool(summary.slo),
        ]
    ]
    for each in sorted(summary.steps, key=lambda each: each.step.value or 0.0):
        figures = each.figures
        ttft, gaps = figures.percentiles["ttft"], figures.percentiles["itl"]
        row = [
            each.step.label + "*" * each.is_client_limited,
            _rate(figures.requests_per_s),
            f"{figures.failed:,}",
        ]
        row += map(marked, (ttft["p50"], ttft["p95"], gaps["p95"]))
        if each.gate:
            row += [_rate(each.gate.goodput_per_s), "met" if each.gate.met else "missed"]
        rows.append(row)
    return rows


def region_rows(summary: Summary) -> Rows:
    rows = [["", "requests", "failed", "round trip", "TTFT p50", "TTFT p95", "distance adds"]]
    for each in summary.regions:
        ttft = each.figures.percentiles["ttft"]
        trip, adds = (
            "-" if ms is None else duration(ms) for ms in (each.round_trip_ms, each.adds_ms)
        )
        counts = (f"{count:,}" for count in (each.figures.requests, each.figures.failed))
        rows.append([each.name, *counts, trip, marked(ttft["p50"]), marked(ttft["p95"]), adds])
    return rows if summary.regions else []


def distance_lines(summary: Summary) -> list[str]:
    """What a nearer endpoint would save."""
    if not summary.regions:
        return []
    nearest, *others = summary.regions
    lines = [
        f"Region {each.name} would save about {duration(each.adds_ms)} with an endpoint as near "
        f"as this one is to {nearest.name}."
        if each.adds_ms
        else f"Region {each.name} is not shown to wait longer than {nearest.name}."
        for each in others
    ]
    if (nearest.round_trip_ms or 0) >= 1:
        lines.append(
            f"Region {nearest.name} would save its round trip, "
            f"{duration(nearest.round_trip_ms or 0)}, with an endpoint next door."
        )
    return lines


def replica_lines(summary: Summary) -> list[str]:
    lines = []
    for each in summary.steps:
        for replica in each.step.replicas:
            step = f", {each.step.label}" if len(summary.steps) > 1 else ""
            lines.append(f"{replica.url}{step}: {describe_replica(replica)}")
    return lines


def _rate(per_s: float | None) -> str:
    return "-" if per_s is None else f"{per_s:,.0f}" if per_s >= 99.95 else f"{per_s:.3g}"


def describe_workload(summary: Summary) -> str:
    workload = summary.info.workload if summary.info else {}
    shown = {
        name: text for name, text in workload.items() if not (summary.is_search and name == "rate")
    }
    return ", ".join(f"{name.replace('_', ' ')} {text}" for name, text in shown.items())


def totals(summary: Summary) -> str:
    figures = summary.figures
    if not figures.duration_s:  # The file tells no times.
        return f"{counted(figures.requests, 'request')}, {figures.failed:,} failed."
    text = (
        f"{counted(figures.requests, 'request')}, {figures.failed:,} failed, "
        f"in {duration(figures.duration_s * 1000)}"
    )
    if summary.info and summary.info.swept:
        return text + "."
    text += f". Each second: {_rate(figures.requests_per_s)} requests"
    if figures.input_tokens_per_s is not None and figures.output_tokens_per_s is not None:
        text += (
            f", {_rate(figures.input_tokens_per_s)} tokens in and "
            f"{_rate(figures.output_tokens_per_s)} out"
        )
    return text + "."


def notes(summary: Summary) -> list[str]:
    """Sentences on hand-overs, cold requests and the SLO."""
    found = []
    transfers_ms = summary.table["transfer_ms"]
    if len(transfers_ms := transfers_ms[~np.isnan(transfers_ms)]):
        found.append(
            f"{counted(len(transfers_ms), 'request')} moved to a decode worker after the first "
            f"token, in {duration(float(np.median(transfers_ms)))} at p50."
        )
    if cold_ms := summary.cold_ttfts_ms:
        found.append(
            f"Cold, and kept apart: {counted(len(cold_ms), 'request')}, "
            f"the slowest {duration(max(cold_ms))}."
        )
    if summary.gate and summary.slo:
        gate, best = summary.gate, summary.highest_passing
        if summary.is_search and best:
            found.append(
                f"The highest rate that met {summary.slo.text} is {best.step.value:g} a second."
            )
        elif summary.is_search:
            found.append(f"No rate tried met {summary.slo.text}.")
        else:
            found.append(
                f"SLO met: {summary.slo.text}."
                if gate.met
                else f"SLO missed: {'; '.join(gate.violations)}."
            )
        if len(summary.steps) <= 1 and gate.good_share is not None:
            found.append(
                f"Goodput is {_rate(gate.goodput_per_s)} a second: "
                f"{gate.good_share:.0%} of requests met every limit."
            )
    return found


FOOTNOTE = (
    "? marks a percentile with too few requests behind it; "
    "* a step in which the client was the limit."
)
