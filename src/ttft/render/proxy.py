"""The proxy's live report: what waits now, recent conversations, their diagnosis, the upstreams."""

import shlex
from typing import NamedTuple

import numpy as np

from ttft.diagnose.figures import figures_of
from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.turns.explain import explain_turns
from ttft.diagnose.turns.recent import RecentTurns
from ttft.diagnose.turns.turn import ExplainedTurn
from ttft.diagnose.verdicts.traffic import diagnose_traffic
from ttft.errors import TtftError
from ttft.record.table import Table
from ttft.render.blocks import (
    Block,
    Cell,
    Charts,
    Commands,
    Grid,
    Headline,
    Report,
    Section,
    Text,
    Tone,
)
from ttft.render.charts import GREEN, GREY, Axis, Chart, Mark, Plot
from ttft.render.conversations import conversations_section
from ttft.render.mends import mends_section
from ttft.render.proxy_health import health_of, outage_of
from ttft.render.proxy_state import ProxyState, UpstreamState, WaitingRequest
from ttft.render.traffic import MAX_TIME_BANDS, traffic_blocks, traffic_charts
from ttft.servers.clients.variables import URL_VARIABLES
from ttft.units import counted, duration

_LEAST_REQUESTS_A_BAND = 10
_COLUMNS = ("", "", "in flight", "before a token", "requests", "failed", "p50", "p95", "cached")


class Examined(NamedTuple):
    """What follows from the records alone, and so holds until another comes."""

    requests: Table
    turns: list[ExplainedTurn]
    headline: Headline | None
    conversations: list[Block]
    diagnosis: list[Block]
    warnings: list[str]


def examined(recent: RecentTurns) -> Examined:
    loaded = recent.loaded()
    requests = loaded.table
    if not len(requests):
        return Examined(requests, [], None, [], [], [])
    turns = explain_turns(loaded)
    conversations: list[Block] = [conversations_section(turns, len(turns))]
    try:
        diagnosis = diagnose_traffic(loaded, Assumptions(is_live=True), turns=turns)
    except TtftError:
        messages = filter(None, reversed(requests.labels("failure_message").tolist()))
        text = f"No request has had a first token yet. {next(messages, '')}"
        return Examined(requests, turns, Headline(text), conversations, [], [])
    charts = [*traffic_charts(diagnosis), *_cache_hits(requests)]
    headline, *blocks = traffic_blocks(diagnosis, Charts(lambda: charts))
    assert isinstance(headline, Headline)
    return Examined(requests, turns, headline, conversations, blocks, diagnosis.warnings)


def proxy_report(state: ProxyState, seen: Examined) -> Report:
    subject = counted(state.requests, "request")
    if len(seen.requests) < state.requests:
        subject += f", of which the last {len(seen.requests):,} are shown"
    headline = seen.headline or Headline(
        "The first model call is under way."
        if state.under_way
        else "No model call has passed through yet."
    )
    blocks: list[Block] = [headline]
    if outage := outage_of(state, seen.requests):
        blocks = [Headline(outage, Tone.BAD)]
        if seen.diagnosis:
            blocks.append(Text(f"Over all recent requests: {headline.text}"))
    if state.requests or state.under_way:
        blocks.append(_waiting(state))
    else:
        blocks.append(_how_to_connect(state.url))
    if state.mend_totals and state.requests:
        blocks += mends_section(state.mend_totals, were_on=True)
    blocks += [*seen.conversations, _upstreams(state, seen.requests), *seen.diagnosis]
    # Doubts about the diagnosis go with it, and not between the headline and the turns.
    if seen.warnings:
        blocks.append(Section("Doubts", [Text(text) for text in seen.warnings]))
    return Report("ttft proxy", subject, blocks, list(filter(None, [state.unread_notice])))


def _how_to_connect(url: str) -> Section:
    variables = [f"export {each.name}={shlex.quote(url + each.version)}" for each in URL_VARIABLES]
    return Section(
        "Point a client at the proxy",
        [
            Text(f"Its address is `{url}`. A client that asks for a base URL takes `{url}/v1`."),
            Text("Most programs read the address from one of these variables:"),
            Commands(variables),
            Text(
                "Or let ttft set up the client: `ttft run --upstream URL -- COMMAND`.", Tone.MUTED
            ),
        ],
    )


def _waiting(state: ProxyState) -> Section:
    """It is there even when empty, so that the page does not jump with every request."""
    lines = [_waiting_line(each) for each in state.longest_waiting]
    if others := state.without_token - len(lines):
        lines.append(Text(f"And {others:,} more.", Tone.MUTED))
    return Section("Waiting for a first token", lines or [Text("No request is waiting.")])


def _waiting_line(request: WaitingRequest) -> Text:
    model = f" for {request.model}" if request.model else ""
    where = f"at {request.upstream}" if request.upstream else "in the proxy's queue"
    text = f"A prompt of about {counted(request.tokens, 'token')}{model} is {where}."
    if not request.is_stream:
        text += " It asked for no stream, so its answer comes whole."
    return Text(text, Tone.DOUBTFUL, label=f"{duration(request.waited_ms)} so far")


def _upstreams(state: ProxyState, requests: Table) -> Section:
    hosts = requests.labels("host")
    rows = [_row(each, requests.where(hosts.among([each.name]))) for each in state.upstreams]
    note = f"{state.queued} waiting in the proxy's queue."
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
        health_of(upstream, requests),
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


def _cache_hits(requests: Table) -> list[Chart]:
    """Nothing until there are two points: the table of upstreams gives a single figure."""
    count = min(len(requests) // _LEAST_REQUESTS_A_BAND, MAX_TIME_BANDS)
    if count < 2:
        return []
    bands = [Table(requests.columns, rows) for rows in np.array_split(requests.rows, count)]
    seconds = [float(np.median(band.due_at) - requests.due_at[0]) for band in bands]
    repeated = [float(band.known("shared_share").mean()) for band in bands]
    chart = Chart(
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
    return [chart]
