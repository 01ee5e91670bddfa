"""Diagnosed traffic as an HTML page."""

import numpy as np

from ttft.diagnose.traffic.diagnosis import TrafficDiagnosis
from ttft.diagnose.traffic.ledger import Ledger
from ttft.render import traffic_text
from ttft.render.page import BLUE, ORANGE, Chart, curve, dots, render_page

_WAIT = "first visible token (ms)"
_TIME_BANDS = 40


def charts_of(diagnosis: TrafficDiagnosis) -> list[Chart]:
    ledger = diagnosis.ledgers[0]
    charts = [_over_time(ledger), _by_length(ledger)]
    for chart in charts:
        chart.target_ms = diagnosis.target_ms
        chart.caption += " Of the largest group." * (len(diagnosis.groups) > 1)
    return charts


def traffic_page(diagnosis: TrafficDiagnosis, subject: str) -> str:
    return render_page(
        "traffic.html",
        title="ttft diagnose",
        subject=f"{subject} · {traffic_text.title(diagnosis.groups[0])}",
        headline=diagnosis.verdict(diagnosis.groups[0]),
        warnings=diagnosis.warnings,
        charts=charts_of(diagnosis),
        diagnosis=diagnosis,
        starts_s=[float(each.table.due_at[0]) for each in diagnosis.ledgers],
        text=traffic_text,
    )


def _over_time(ledger: Ledger) -> Chart:
    seconds, wait_ms = ledger.table.due_at - ledger.table.due_at[0], ledger.wait_ms
    traces = dots("requests", seconds, wait_ms, "#86a9ec")
    if (count := min(len(wait_ms) // 20, _TIME_BANDS)) > 2 and not np.isnan(seconds).any():
        middles_s = [float(np.median(band)) for band in np.array_split(seconds, count)]
        for name, share, colour in (("p50", 0.5, BLUE), ("p95", 0.95, ORANGE)):
            values_ms = [float(np.quantile(band, share)) for band in np.array_split(wait_ms, count)]
            traces.append(curve(name, middles_s, values_ms, colour))
    return Chart(
        "Over time", "Each request, when it came.", "seconds from the first", _WAIT, traces
    )


def _by_length(ledger: Ledger) -> Chart:
    counted, planned = ledger.table["input_tokens"], ledger.table["planned_input_tokens"]
    tokens = np.where(np.isnan(counted), planned, counted) - ledger.table.known("cached_tokens")
    traces = dots("requests", tokens, ledger.wait_ms, BLUE)
    caption = "The lower edge is the cost of prefill."
    return Chart(
        "Prompt length", caption, "uncached prompt tokens", _WAIT, traces, {"rangemode": "tozero"}
    )
