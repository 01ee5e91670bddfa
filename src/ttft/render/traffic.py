"""The report on diagnosed traffic."""

from datetime import UTC, datetime
from functools import partial

import numpy as np

from ttft.diagnose.figures import visible_series
from ttft.diagnose.finding import Finding
from ttft.diagnose.fix_commands import NO_FIX_COMMANDS, FixCommands
from ttft.diagnose.ledger import Phase
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.patterns import SlowRequest
from ttft.diagnose.verdicts.traffic import Group, TrafficDiagnosis
from ttft.record.percentiles import Series
from ttft.record.table import Table
from ttft.render.blocks import (
    Block,
    Charts,
    Detail,
    Expandable,
    Headline,
    Report,
    Section,
    SideBySide,
    Text,
    Tone,
)
from ttft.render.charts import BLUE, PALE_BLUE, Axis, Chart, Mark, dots
from ttft.render.fix_commands import fix_commands_section
from ttft.render.mends import mends_section
from ttft.render.parts import (
    CommandOf,
    failure_dots,
    findings_section,
    percentile_plots,
    waterfall_of,
)
from ttft.servers.remedy import ThroughProxy
from ttft.units import counted, duration

MAX_TIME_BANDS = 40
_LEAST_REQUESTS_A_BAND = 20  # So that each band has a p95.
_UNIX_TIMES = (1e9, 1e10)  # Any other is on some machine's own clock.
_FIRST_SLOWEST = 5  # The others are detail.
_ID_CHARACTERS = 40
_WAIT = "first visible token"


def traffic_report(
    diagnosis: TrafficDiagnosis, source: str, fix: FixCommands = NO_FIX_COMMANDS
) -> Report:
    """`source` names the files that were read."""
    blocks = traffic_blocks(diagnosis, Charts(lambda: traffic_charts(diagnosis)))
    blocks[1:1] = mends_section(diagnosis.mend_totals, diagnosis.was_mended)
    blocks += fix_commands_section(fix)
    subject = _subject(diagnosis.groups[_slowest_first(diagnosis)[0]])
    return Report(f"ttft diagnose {source}", subject, blocks, diagnosis.warnings)


def traffic_blocks(
    diagnosis: TrafficDiagnosis, charts: Charts, command_of: CommandOf = ThroughProxy.command
) -> list[Block]:
    """Each group in turn, from its headline on. `charts` are those of the first."""
    blocks: list[Block] = []
    for index in _slowest_first(diagnosis):
        group, traffic = diagnosis.groups[index], diagnosis.traffics[index]
        start_s = float(traffic.table.due_at[0])
        is_first = not blocks
        typical = _band("A typical request", group.waterfall)
        gains = partial(_gains, group.percentile)
        blocks += [
            Headline(
                group.verdict,
                Tone.GOOD if group.is_healthy else Tone.STRONG,
                subject="" if is_first else _subject(group),
            ),
            SideBySide([typical, _band("The slowest 5%", group.tail_waterfall)]),
            findings_section(group.findings, f" at {group.percentile}", gains, command_of),
        ]
        if patterns := _patterns(group, start_s):
            blocks.append(Section("Who and when", patterns))
        blocks.append(charts if is_first else Charts(partial(_charts, diagnosis, index)))
        slowest = _slowest(group, start_s)
        blocks.append(Detail([slowest]) if group.is_healthy else slowest)
    return blocks


def _slowest_first(diagnosis: TrafficDiagnosis) -> list[int]:
    """The groups' indexes, in the order in which a reader wants them."""

    def place(index: int) -> tuple[bool, float, float]:
        group = diagnosis.groups[index]
        return group.is_healthy, -group.wait_ms["p95"], -group.wait_ms["p50"]

    return sorted(range(len(diagnosis.groups)), key=place)


def _subject(group: Group) -> str:
    requests = counted(group.requests, "request")
    return f"{group.name}: {requests}" if group.name else requests


def _band(name: str, phases: list[Phase]) -> Section:
    total_ms = sum(phase.ms for phase in phases)
    return Section(f"{name}: {duration(total_ms)}", [waterfall_of(phases)])


def _gains(percentile: str, finding: Finding) -> list[str]:
    if finding.gains_ms is None or finding.intervals_ms is None:
        return []
    low, high = map(duration, finding.intervals_ms[percentile])
    others = (
        f"{duration(ms)} at {name}" for name, ms in finding.gains_ms.items() if name != percentile
    )
    return [f"Saving: {low} to {high} (95% CI); {', '.join(others)}."]


def _moment(at_s: float, start_s: float) -> str:
    if _UNIX_TIMES[0] < at_s < _UNIX_TIMES[1]:
        return f"{datetime.fromtimestamp(at_s, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return f"{at_s - start_s:,.0f} s into the records"


def _patterns(group: Group, start_s: float) -> list[Text]:
    lines = [
        f"Requests with {each.dimension} {each.value} are {each.share_of_requests:.0%} of all, but "
        f"{each.share_of_tail:.0%} of the slowest. Their p95 is {duration(each.p95_ms)} against "
        f"{duration(each.others_p95_ms)} for the others, and most of the gap is {each.phase}."
        for each in group.slices
    ]
    if change := group.change:
        until = f" until {_moment(change.until, start_s)}" if change.until else ""
        lines.append(
            f"From {_moment(change.at, start_s)}{until}, {change.percentile} is "
            f"{duration(change.after_ms)} against {duration(change.before_ms)} before, "
            f"and most of the gap is {change.phase}."
        )
    return [Text(line) for line in lines]


def _slowest(group: Group, start_s: float) -> Section:
    rows = [_request(each, start_s, is_open=each is group.slowest[0]) for each in group.slowest]
    return Section("Slowest requests", [*rows[:_FIRST_SLOWEST], Detail(rows[_FIRST_SLOWEST:])])


def _request(request: SlowRequest, start_s: float, is_open: bool) -> Expandable:
    largest = [
        f"{phase.name} {duration(phase.ms)}"
        for phase in sorted(request.phases, key=lambda phase: -phase.ms)[:2]
        if phase.ms > request.wait_ms / 10
    ]
    name = request.turn or request.id[:_ID_CHARACTERS]
    notes = [] if name == request.id else [request.id]
    if request.due_at:
        notes.append(_moment(request.due_at, start_s))
    notes += [f"{name} {value}" for name, value in request.dimensions.items()]
    return Expandable(
        key=request.id,
        label=duration(request.wait_ms),
        text=f"{name}: {request.why or ', '.join(largest)}",
        note=" · ".join(notes),
        blocks=[waterfall_of(request.phases)],
        is_open=is_open,
    )


def traffic_charts(diagnosis: TrafficDiagnosis) -> list[Chart]:
    """Of the group that the report opens on."""
    return _charts(diagnosis, _slowest_first(diagnosis)[0])


def _charts(diagnosis: TrafficDiagnosis, index: int) -> list[Chart]:
    charts = [_over_time(diagnosis.tables[index]), _by_length(diagnosis.traffics[index])]
    for chart in charts:
        chart.target_ms = diagnosis.target_ms
        if len(diagnosis.groups) > 1:
            chart.title += f": {diagnosis.groups[index].name}"
    return charts


def _over_time(table: Table) -> Chart:
    table = table.where(~table.ok | ~np.isnan(table["ttft_ms"]))
    seconds = table.due_at - table.due_at[0]
    waits_ms = visible_series(table).values
    plots = [dots("requests", PALE_BLUE, seconds[table.ok], waits_ms[table.ok])]
    if not table.ok.all():
        plots.append(failure_dots(table, seconds))
    count = min(len(seconds) // _LEAST_REQUESTS_A_BAND, MAX_TIME_BANDS)
    if count > 2 and not np.isnan(seconds).any():
        middles_s = [float(np.median(band)) for band in np.array_split(seconds, count)]
        bands = [Series(band) for band in np.array_split(waits_ms, count)]
        plots += percentile_plots(Mark.LINE, middles_s, bands)
    caption = "Each request, at the time that it came."
    if not table.ok.all():
        caption += " A percentile's line has a gap where too many requests failed."
    return Chart("Over time", caption, "seconds from the first", plots, _WAIT)


def _by_length(traffic: Traffic) -> Chart:
    tokens = traffic.table.prompt_tokens - traffic.table.known("cached_tokens")
    plots = [dots("requests", BLUE, tokens, traffic.wait_ms)]
    caption = "The lowest dots show what it costs just to read a prompt of that length."
    return Chart("Prompt length", caption, "uncached prompt tokens", plots, _WAIT, Axis.FROM_ZERO)
