"""A load run's charts."""

import math

import numpy as np

from ttft.diagnose.figures import finite, series_of, warm
from ttft.diagnose.summary import Summary
from ttft.diagnose.thresholds import DEFAULT_TARGET_MS, is_cache_hit
from ttft.record.table import Table
from ttft.render.charts import BLUE, GREY, ORANGE, RED, Axis, Chart, Mark, Plot, dots
from ttft.render.parts import failure_dots, percentile_plots

_MAX_LOAD_BANDS = 12
_ABOVE_THE_HIGHEST = 1.15
_SWEPT_TITLES = {"concurrency": "users", "input-tokens": "prompt tokens"}


def bench_charts(summary: Summary) -> list[Chart]:
    objectives = summary.slo.objectives if summary.slo else ()
    limits_ms = (each.limit_ms for each in objectives if each.metric in ("ttft", "ttfv"))
    target_ms = next(limits_ms, None)
    charts = [_distribution(summary.table), _over_time(summary.table), _by_length(summary.table)]
    for chart in charts:
        chart.target_ms = target_ms
    by_load = _by_load(summary, target_ms or DEFAULT_TARGET_MS)
    is_sweep = summary.info and summary.info.swept
    return [by_load, *charts] if is_sweep else [*charts, by_load]


def _distribution(table: Table) -> Chart:
    series = series_of(warm(table), "ttft")
    percents = np.linspace(0, 100, 201).tolist() if len(series) else []
    waits_ms = [finite(series.quantile(percent / 100)) for percent in percents]
    plots = [Plot("TTFT", Mark.LINE, BLUE, percents, waits_ms)]
    caption = "The wait that this share of requests stayed within."
    return Chart("Distribution", caption, "percentile", plots, x_axis=Axis.PERCENTILE)


def _over_time(table: Table) -> Chart:
    seconds = table.due_at - table.due_at[:1].sum()  # The table may be empty.
    is_cold = table.flag("cold")
    is_answered = table.ok & ~is_cold
    plots = [
        dots("answered", BLUE, seconds[is_answered], table["ttft_ms"][is_answered]),
        dots("cold", GREY, seconds[is_cold], table["ttft_ms"][is_cold]),
        failure_dots(table, seconds),
    ]
    caption = "Each request, at the moment it was due."
    return Chart("Over time", caption, "seconds into the run", plots)


def _by_length(table: Table) -> Chart:
    done = warm(table.where(table.ok))
    tokens = done.prompt_tokens
    is_cached = is_cache_hit(done["cached_tokens"], tokens)
    plots = [
        dots("uncached", BLUE, tokens[~is_cached], done["ttft_ms"][~is_cached]),
        dots("cache hit", ORANGE, tokens[is_cached], done["ttft_ms"][is_cached]),
    ]
    return Chart("Prompt length", "Each request.", "prompt tokens", plots, x_axis=Axis.FROM_ZERO)


def _by_load(summary: Summary, target_ms: float) -> Chart:
    if swept := summary.info.swept if summary.info else None:
        steps = [each.step for each in summary.steps]
        bands = [(step.value or 0.0, summary.table.in_step(step.label)) for step in steps]
        x_title = _SWEPT_TITLES.get(swept, "requests a second offered")
        caption = "Each step of the run."
    else:
        bands = _by_requests_in_flight(summary.table)
        x_title = "requests in flight"
        caption = "By how many were under way when each was sent."
    bands.sort(key=lambda band: band[0])
    series = [series_of(warm(table), "ttft") for _, table in bands]
    plots = percentile_plots(Mark.JOINED_DOTS, [load for load, _ in bands], series)
    if failing := [(load, table) for load, table in bands if not table.ok.all()]:
        highest_ms = max([target_ms, *(ms for plot in plots for ms in plot.ys if ms is not None)])
        plots.append(_failure_marks(failing, _ABOVE_THE_HIGHEST * highest_ms))
        caption += " A cross at the top marks where requests failed, which have no wait to plot."
    return Chart("Load", caption, x_title, plots, x_axis=Axis.FROM_ZERO, target_ms=target_ms)


def _failure_marks(failing: list[tuple[float, Table]], height_ms: float) -> Plot:
    loads = [load for load, _ in failing]
    labels = [f"{(~table.ok).sum():,} of {len(table):,} failed" for _, table in failing]
    return Plot("failures", Mark.CROSSES, RED, loads, [height_ms] * len(loads), labels=labels)


def _by_requests_in_flight(table: Table) -> list[tuple[float, Table]]:
    ends_at = np.sort(table.ended_at)
    in_flight = np.arange(1, len(table) + 1) - np.searchsorted(ends_at, table.due_at)
    band = in_flight // math.ceil(in_flight.max(initial=1) / _MAX_LOAD_BANDS)
    return [
        (float(in_flight[band == each].mean().round(1)), table.where(band == each))
        for each in np.unique(band)
    ]
