"""A load run's HTML page."""

import numpy as np

from ttft.diagnose.figures import finite, series_of, warm
from ttft.diagnose.summary import Summary
from ttft.record.run import SEARCHED
from ttft.record.table import Table
from ttft.render import bench_text
from ttft.render.page import BLUE, GREY, ORANGE, RED, Chart, curve, dots, render_page
from ttft.render.terminal import describe_endpoint

_LOAD_BANDS = 12
_TTFT = "TTFT (ms)"
# About where people notice, for a run that states no target of its own.
_DEFAULT_TARGET_MS = 300.0


def bench_page(summary: Summary) -> str:
    table, steps = summary.table, bench_text.step_rows(summary)
    objectives = summary.slo.objectives if summary.slo else ()
    target_ms = next(
        (each.limit_ms for each in objectives if each.metric in ("ttft", "ttfv")), None
    )
    charts = [_distribution(table), _over_time(table), _by_length(table), _by_load(summary)]
    for chart in charts:
        chart.target_ms = target_ms
    charts[-1].target_ms = target_ms or _DEFAULT_TARGET_MS
    ttft = summary.figures.percentiles["ttft"]
    headline = (
        f"TTFT is {bench_text.value(ttft['p50'].ms)} at p50 and "
        f"{bench_text.value(ttft['p95'].ms)} at p95."
    )
    return render_page(
        "bench.html",
        title="ttft bench",
        subject=describe_endpoint(summary.info) if summary.info else "",
        headline=" ".join(bench_text.notes(summary))
        if summary.is_search
        else bench_text.totals(summary)
        if steps
        else headline,
        warnings=summary.warnings,
        charts=charts,
        sentences=[bench_text.totals(summary), *bench_text.notes(summary)],
        workload=bench_text.describe_workload(summary),
        rows=steps or bench_text.percentile_rows(summary.figures),
        footnote=bench_text.FOOTNOTE,
        phases=[] if steps else summary.waterfall,
        regions=bench_text.region_rows(summary),
        distances=bench_text.distance_lines(summary),
        replicas=bench_text.replica_lines(summary),
    )


def _distribution(table: Table) -> Chart:
    series = series_of(warm(table), "ttft")
    shares = np.linspace(0, 1, 201)
    traces = [
        curve("TTFT", (100 * shares).tolist(), [finite(series.quantile(s)) for s in shares], BLUE)
    ]
    caption = "The wait that this share of requests stayed within."
    return Chart(
        "Distribution",
        caption,
        "percentile",
        _TTFT,
        traces * bool(len(series)),
        {"range": [0, 101]},
    )


def _over_time(table: Table) -> Chart:
    seconds, ttft_ms, cold = (
        table.due_at - table.due_at[:1].sum(),
        table["ttft_ms"],
        table.flag("cold"),
    )
    traces = dots("answered", seconds[table.ok & ~cold], ttft_ms[table.ok & ~cold], BLUE)
    traces += dots("cold", seconds[cold], ttft_ms[cold], GREY)
    traces += dots("failed", seconds[~table.ok], np.zeros((~table.ok).sum()), RED)
    return Chart(
        "Over time",
        "Each request, at the moment it was due.",
        "seconds into the run",
        _TTFT,
        traces,
    )


def _by_length(table: Table) -> Chart:
    done = warm(table.where(table.ok))
    tokens = np.where(
        np.isnan(done["input_tokens"]), done["planned_input_tokens"], done["input_tokens"]
    )
    cached = done["cached_tokens"] > tokens / 2
    traces = dots("uncached", tokens[~cached], done["ttft_ms"][~cached], BLUE)
    traces += dots("mostly cached", tokens[cached], done["ttft_ms"][cached], ORANGE)
    return Chart(
        "Prompt length", "Each request.", "prompt tokens", _TTFT, traces, {"rangemode": "tozero"}
    )


def _by_load(summary: Summary) -> Chart:
    swept = summary.info.swept if summary.info else None
    if swept in ("rate", "concurrency", SEARCHED):
        bands = [
            (each.step.value or 0.0, summary.table.in_step(each.step.label))
            for each in summary.steps
        ]
        x_title, caption = (
            "users" if swept == "concurrency" else "requests a second offered",
            "Each step of the run.",
        )
    else:
        bands = _by_requests_in_flight(summary.table)
        x_title, caption = "requests in flight", "By how many were under way when each was sent."
    bands.sort(key=lambda band: band[0])
    series = [series_of(warm(table), "ttft") for _, table in bands]
    traces = [
        {
            **curve(
                name, [x for x, _ in bands], [finite(s.quantile(share)) for s in series], colour
            ),
            "mode": "lines+markers",
        }
        for name, share, colour in (("p50", 0.5, BLUE), ("p95", 0.95, ORANGE))
    ]
    return Chart("Load", caption, x_title, _TTFT, traces * bool(bands), {"rangemode": "tozero"})


def _by_requests_in_flight(table: Table) -> list[tuple[float, Table]]:
    ends_at = np.sort(table.due_at + np.nan_to_num(table["e2e_ms"]) / 1000)
    in_flight = np.arange(1, len(table) + 1) - np.searchsorted(ends_at, table.due_at)
    band = in_flight // max(-(-in_flight.max(initial=1) // _LOAD_BANDS), 1)
    return [
        (float(in_flight[band == each].mean().round(1)), table.where(band == each))
        for each in np.unique(band)
    ]
