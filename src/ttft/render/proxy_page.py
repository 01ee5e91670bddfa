"""The proxy's live page: the diagnosis of its recent requests, and each upstream's load."""

import msgspec
import numpy as np

from ttft.diagnose.traffic.diagnosis import TrafficDiagnosis, diagnose
from ttft.diagnose.traffic.ledger import Assumptions
from ttft.errors import TtftError
from ttft.inputs.sources import Loaded
from ttft.record.record import Record
from ttft.record.table import Table
from ttft.record.tabulate import tabulate
from ttft.render import traffic_text
from ttft.render.page import GREEN, GREY, Chart, curve, render_page
from ttft.render.proxy_state import ProxyState
from ttft.render.traffic_page import charts_of
from ttft.units import counted, duration

_TIME_BANDS = 40
_UNKNOWN = "–"


def proxy_page(state: ProxyState) -> str:
    records = [msgspec.json.decode(line, type=Record) for line in state.recent_records]
    table, assumptions = Table.of(tabulate(records)), Assumptions()
    diagnosis, charts = TrafficDiagnosis(0, 0, {}, assumptions.target_ms, []), []
    headline = (
        "No model call has passed through yet. Give your client this address as its base URL."
    )
    if records:
        try:
            diagnosis = diagnose(Loaded(table, None, []), assumptions, None, None)
            headline = diagnosis.verdict(diagnosis.groups[0])
            charts = [*charts_of(diagnosis), _cache_hits(table)]
        except TtftError:
            failures = (record.failure.message for record in reversed(records) if record.failure)
            headline = f"No request has had a first token yet. {next(failures, '')}"
    shown = f", of which the last {len(records):,} are shown" * (len(records) < state.requests)
    return render_page(
        "proxy.html",
        title="ttft proxy",
        subject=counted(state.requests, "request") + shown,
        headline=headline,
        warnings=diagnosis.warnings,
        charts=charts,
        diagnosis=diagnosis,
        starts_s=[float(each.table.due_at[0]) for each in diagnosis.ledgers],
        text=traffic_text,
        state=state,
        figures=[
            _figures(table.where(table.labels("host").among([u.name]))) for u in state.upstreams
        ],
    )


def _hit_share(table: Table) -> float | None:
    tokens = table.known("input_tokens")[~np.isnan(table["cached_tokens"])].sum()
    return float(table.known("cached_tokens").sum() / tokens) if tokens else None


def _figures(table: Table) -> tuple[str, ...]:
    """Requests, failed, p50, p95, and the share of tokens cached."""
    waits_ms = table["ttft_ms"][table.ok & ~np.isnan(table["ttft_ms"])]
    share = _hit_share(table)
    return (
        *(f"{len(table):,}", f"{int((~table.ok).sum()):,}"),
        *(
            duration(float(np.quantile(waits_ms, q))) if len(waits_ms) else _UNKNOWN
            for q in (0.5, 0.95)
        ),
        _UNKNOWN if share is None else f"{share:.0%}",
    )


def _cache_hits(table: Table) -> Chart:
    parts = np.array_split(table.rows, min(max(len(table) // 10, 1), _TIME_BANDS))
    bands = [Table(table.columns, rows) for rows in parts]
    seconds = [float(np.median(band.due_at) - table.due_at[0]) for band in bands]
    repeated = [float(band.known("shared_share").mean()) for band in bands]
    traces = [
        curve("sent before", seconds, repeated, GREY, "dot"),
        curve("cached", seconds, list(map(_hit_share, bands)), GREEN),
    ]
    for trace in traces:
        trace["mode"] = "lines+markers"
    caption = "The start of each prompt that was sent before, and what the upstream had cached."
    axis = {"tickformat": ".0%", "range": [0, 1.05]}
    return Chart("Cache hits", caption, "seconds from the first", "of tokens", traces, {}, axis)
