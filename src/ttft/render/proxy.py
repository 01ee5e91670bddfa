"""The proxy's live report: the diagnosis of its recent requests, and each upstream's load."""

import msgspec
import numpy as np

from ttft.diagnose.figures import figures_of
from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.verdicts.traffic import diagnose_traffic
from ttft.errors import TtftError
from ttft.inputs.sources import Loaded
from ttft.record.record import Record
from ttft.record.table import Table
from ttft.record.tabulate import tabulate
from ttft.render.blocks import Block, Cell, Charts, Grid, Headline, Report, Section, Text, Tone
from ttft.render.charts import GREEN, GREY, Axis, Chart, Mark, Plot
from ttft.render.proxy_state import ProxyState, UpstreamState
from ttft.render.traffic import MAX_TIME_BANDS, traffic_blocks, traffic_charts
from ttft.units import counted, duration

_LEAST_REQUESTS_A_BAND = 10
_COLUMNS = ("", "", "in flight", "before a token", "requests", "failed", "p50", "p95", "cached")


def proxy_report(state: ProxyState) -> Report:
    records = [msgspec.json.decode(line, type=Record) for line in state.recent_records]
    requests = Table.of(tabulate(records))
    subject = counted(state.requests, "request")
    if len(records) < state.requests:
        subject += f", of which the last {len(records):,} are shown"
    (headline, *diagnosed), warnings = _diagnosed(records, requests)
    if state.unread_notice:
        warnings = [state.unread_notice, *warnings]
    blocks = [headline, _upstreams(state, requests), *diagnosed]
    return Report("ttft proxy", subject, blocks, warnings)


def _diagnosed(records: list[Record], requests: Table) -> tuple[list[Block], list[str]]:
    """Blocks that start with a headline, and warnings."""
    if not records:
        text = (
            "No model call has passed through yet. Give your client this address as its base URL."
        )
        return [Headline(text)], []
    try:
        diagnosis = diagnose_traffic(Loaded(requests, None, []), Assumptions())
    except TtftError:
        messages = filter(None, reversed(requests.labels("failure_message").tolist()))
        return [Headline(f"No request has had a first token yet. {next(messages, '')}")], []
    charts = Charts(lambda: [*traffic_charts(diagnosis), _cache_hits(requests)])
    return traffic_blocks(diagnosis, charts), diagnosis.warnings


def _upstreams(state: ProxyState, requests: Table) -> Section:
    hosts = requests.labels("host")
    rows = [_row(each, requests.where(hosts.among([each.name]))) for each in state.upstreams]
    note = f"{state.waiting} waiting in the proxy's queue."
    if state.second_tries:
        note += (
            f" {state.second_tries:,} sent more than once, "
            f"for {state.duplicated_tokens:,} prompt tokens paid twice."
        )
    return Section("Upstreams", [Grid(_COLUMNS, rows, "upstreams"), Text(note, Tone.MUTED)])


def _row(upstream: UpstreamState, requests: Table) -> list[Cell]:
    figures = figures_of(requests)
    hit_share = _hit_share(requests)
    role = "fallback" if upstream.is_fallback else None
    return [
        " · ".join(filter(None, (upstream.name, upstream.kind, role))),
        Text("up", Tone.GOOD) if upstream.is_up else Text("down", Tone.BAD),
        f"{upstream.in_flight:,}",
        f"{upstream.prefilling:,}",
        f"{figures.requests:,}",
        f"{figures.failed:,}",
        duration(figures.percentiles["ttft"]["p50"].ms),
        duration(figures.percentiles["ttft"]["p95"].ms),
        "-" if hit_share is None else f"{hit_share:.0%}",
    ]


def _hit_share(requests: Table) -> float | None:
    tokens = requests.known("input_tokens")[~np.isnan(requests["cached_tokens"])].sum()
    return float(requests.known("cached_tokens").sum() / tokens) if tokens else None


def _cache_hits(requests: Table) -> Chart:
    count = min(max(len(requests) // _LEAST_REQUESTS_A_BAND, 1), MAX_TIME_BANDS)
    bands = [Table(requests.columns, rows) for rows in np.array_split(requests.rows, count)]
    seconds = [float(np.median(band.due_at) - requests.due_at[0]) for band in bands]
    repeated = [float(band.known("shared_share").mean()) for band in bands]
    return Chart(
        title="Cache hits",
        caption="The start of each prompt that was sent before, and what the upstream had cached.",
        x_title="seconds from the first",
        y_title="of tokens",
        y_axis=Axis.SHARE,
        plots=[
            Plot("sent before", Mark.JOINED_DOTS, GREY, seconds, repeated),
            Plot("cached", Mark.JOINED_DOTS, GREEN, seconds, [_hit_share(each) for each in bands]),
        ],
    )
