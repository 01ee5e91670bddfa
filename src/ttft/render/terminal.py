"""Pieces that all terminal views share. Text from a server is never markup or an escape code."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ttft.diagnose.breakdown import UNEXPLAINED, Phase
from ttft.diagnose.finding import AnyFinding, Finding
from ttft.record.run import RunInfo
from ttft.units import duration

WIDTH = 80
_BAR_CELLS = 32
_NAME_CELLS = 26


def new_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.width = min(console.width, WIDTH)
    return console


def plain(text: str, style: str = "") -> Text:
    return Text("".join(char if char.isprintable() else " " for char in text), style)


def hanging(console: Console, lead: str, text: str, lead_style: str = "", style: str = "") -> None:
    """Print wrapped text, indented past its lead."""
    lines = plain(text, style).wrap(console, max(console.width - len(lead), 20), overflow="fold")
    for number, line in enumerate(lines):
        line.rstrip()
        console.print(Text(" " * len(lead) if number else lead, lead_style) + line, soft_wrap=True)


def heading(console: Console, text: str) -> None:
    console.print()
    hanging(console, "", text, style="bold")


def print_warnings(console: Console, warnings: Sequence[str]) -> None:
    if warnings:
        console.print()
    for warning in warnings:
        hanging(console, "Warning: ", warning, "yellow")


def print_ending(console: Console, warnings: Sequence[str], page: Path | None) -> None:
    print_warnings(console, warnings)
    if page:
        console.print()
        hanging(console, "Page: ", str(page))


def describe_gain(finding: Finding, at: str = "") -> str:
    return "gain unknown" if finding.gain_ms is None else f"saves {duration(finding.gain_ms)}{at}"


def print_findings(
    console: Console,
    findings: Sequence[AnyFinding],
    at: str = "",
    details: Callable[[AnyFinding], Sequence[str]] = lambda finding: (),
) -> None:
    heading(console, "Findings" if findings else "No findings.")
    for rank, finding in enumerate(findings, 1):
        title = f"{finding.cause}: {describe_gain(finding, at)}"
        hanging(console, f"{rank:>3}. ", title, style="bold yellow")
        for text in filter(None, details(finding)):
            hanging(console, "     ", text, style="dim")
        hanging(console, "     ", finding.evidence)
        hanging(console, "     Fix: ", finding.fix, "green")


def describe_endpoint(info: RunInfo) -> str:
    server = " ".join(filter(None, (info.server.kind, info.server.version)))
    return f"{info.model} on {server} at {info.url}" + f" ({info.api})" * bool(info.api)


def grid(rows: Sequence[Sequence[str]]) -> Table:
    """The first row is the heading; one that names an interval is dimmed."""
    table = Table.grid(padding=(0, 2))
    for column in range(len(rows[0])):
        table.add_column(justify="right" if column else "left", overflow="fold")
    for number, row in enumerate(rows):
        table.add_row(*map(plain, row), style="dim" if not number or "CI" in row[0] else "")
    return table


def waterfall(phases: Sequence[Phase]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    table.add_column(no_wrap=True, style="cyan")
    table.add_column(no_wrap=True, style="dim")
    total_ms, start_ms = sum(phase.ms for phase in phases) or 1.0, 0.0
    for phase in phases:
        first = min(round(_BAR_CELLS * start_ms / total_ms), _BAR_CELLS - 1)
        start_ms += phase.ms
        cells = round(_BAR_CELLS * start_ms / total_ms) - first if phase.ms > total_ms / 100 else 0
        bar = " " * first + ("█" * cells or "▏")
        source = "" if phase.name == UNEXPLAINED else phase.source
        name = phase.name if len(phase.name) <= _NAME_CELLS else "…" + phase.name[1 - _NAME_CELLS :]
        table.add_row(plain(f"  {name}"), duration(phase.ms), bar.ljust(_BAR_CELLS), source)
    return table
