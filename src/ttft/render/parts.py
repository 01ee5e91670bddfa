"""What several reports show alike: an endpoint, a wait's phases, findings."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ttft.diagnose.figures import finite
from ttft.diagnose.finding import Finding
from ttft.diagnose.ledger import UNEXPLAINED, Phase
from ttft.record.percentiles import PERCENTILES, Series
from ttft.record.run import UNRECOGNISED, RunInfo
from ttft.record.stats import Floats
from ttft.record.table import Table
from ttft.render.blocks import PhaseBar, RankedFinding, Section, Waterfall
from ttft.render.charts import BLUE, ORANGE, RED, Mark, Plot, dots
from ttft.servers.remedy import ThroughProxy, in_words
from ttft.units import duration

AnyFinding = TypeVar("AnyFinding", bound=Finding)
CommandOf = Callable[[ThroughProxy], str | None]  # The command that turns a mend on.


def describe_endpoint(info: RunInfo, gateway: str | None = None) -> str:
    where = "on " + " ".join(filter(None, (info.server.kind, info.server.version)))
    if gateway and info.server.kind == UNRECOGNISED:
        where = f"behind {gateway}"
    api = f" ({info.api})" if info.api else ""
    return f"{info.model} {where} at {info.url}{api}"


def waterfall_of(phases: Sequence[Phase]) -> Waterfall:
    total_ms = sum(phase.ms for phase in phases) or 1.0
    bars = []
    start_share = 0.0
    for phase in phases:
        source = "" if phase.name == UNEXPLAINED else phase.source
        share = phase.ms / total_ms
        bars.append(PhaseBar(phase.name, phase.ms, source, start_share, share))
        start_share += share
    return Waterfall(bars)


def findings_section(
    findings: Sequence[AnyFinding],
    gain_suffix: str = "",
    notes_of: Callable[[AnyFinding], Sequence[str]] = lambda finding: (),
    command_of: CommandOf = ThroughProxy.command,
) -> Section:
    ranked = []
    for rank, each in enumerate(findings, 1):
        gain = "gain unknown"
        if each.gain_ms is not None:
            gain = f"saves {duration(each.gain_ms)}{gain_suffix}"
        shown = RankedFinding(rank, each.cause, gain, notes_of(each), each.evidence, each.fix)
        if offer := next((r for r in each.remedies if isinstance(r, ThroughProxy)), None):
            shown.fix = in_words(other for other in each.remedies if other is not offer)
            shown.offer, shown.command = _offer_and_command(offer, command_of(offer))
        ranked.append(shown)
    return Section("Findings" if findings else "No findings.", ranked)


def _offer_and_command(offer: ThroughProxy, command: str | None) -> tuple[str, str]:
    """The command has a line of its own, as a sentence that wraps can't be pasted."""
    if command is None:
        return in_words([offer]), ""
    sentences = (offer.promise(), offer.note, "Send the requests through:")
    return " ".join(filter(None, sentences)), command


def failure_dots(table: Table, seconds: Floats) -> Plot:
    """Each at the time for which its client waited, or at 0 where that is unknown."""
    return dots("failed", RED, seconds[~table.ok], table.lasted_ms[~table.ok])


def percentile_plots(mark: Mark, xs: Sequence[float], bands: Sequence[Series]) -> list[Plot]:
    return [
        Plot(name, mark, colour, xs, [finite(band.quantile(PERCENTILES[name])) for band in bands])
        for name, colour in (("p50", BLUE), ("p95", ORANGE))
    ]
