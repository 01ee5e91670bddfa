"""A report in a terminal. Text from a server is never markup or an escape code."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import assert_never

import rich.table
import rich.text
from rich.console import Console

from ttft.render import blocks
from ttft.render.blocks import Tone
from ttft.render.prose import pieces_of
from ttft.units import duration

_WIDTH = 80
_LEAST_TEXT_CELLS = 20
_WATERFALL_CELLS = 32
_NAME_CELLS = 26
_NARROW_BAR_CELLS = 12
_WIDE_BAR_CELLS = 40  # For a bar that ends its row.
_CODE = "cyan"
_ROWS_A_HEADER = 40  # About a screenful.
_SIGN_STYLES = {"- ": "red", "+ ": "green"}
_STYLES = {
    Tone.PLAIN: "",
    Tone.MUTED: "dim",
    Tone.STRONG: "bold",
    Tone.GOOD: "bold green",
    Tone.DOUBTFUL: "yellow",
    Tone.BAD: "bold red",
}


def new_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.width = min(console.width, _WIDTH)
    return console


def print_report(report: blocks.Report, files: Mapping[str, Path | None] | None = None) -> None:
    """`files` are those that the command wrote, each under the name to show."""
    console = new_console()
    console.print()
    if report.subject:
        _wrap(console, "", report.subject, "dim")
    _print_blocks(console, report.blocks)
    if report.warnings:
        console.print()
    for warning in report.warnings:
        _wrap(console, "Warning: ", warning, label_style="yellow")
    written = {name: path for name, path in (files or {}).items() if path}
    if written:
        console.print()
    for name, path in written.items():
        _wrap(console, f"{name}: ", str(path))


def _print_blocks(console: Console, shown: Sequence[blocks.Block], indent: str = "") -> None:
    labels = [block.label for block in shown if isinstance(block, blocks.Text)]
    label_cells = max(map(len, labels), default=0) + 2
    for block in shown:
        match block:
            case blocks.Headline():
                if block.subject:
                    console.print()
                    _wrap(console, "", block.subject, "dim")
                _wrap(console, "", block.text, _STYLES[block.tone])
            case blocks.Text():
                label = block.label.ljust(label_cells) if block.label else ""
                _wrap(console, indent + label, block.text, _STYLES[block.tone])
            case blocks.Grid(ends_in_words=True):
                _print_worded_table(console, block)
            case blocks.Grid():
                console.print(_table(block))
            case blocks.Waterfall():
                console.print(_waterfall(block))
            case blocks.RankedFinding():
                _wrap(console, f"{block.rank:>3}. ", f"{block.cause}: {block.gain}", "bold yellow")
                for note in block.notes:
                    _wrap(console, "     ", note, "dim")
                _wrap(console, "     ", block.evidence)
                _wrap(console, "     Fix: ", block.fix, label_style="green")
                if block.offer:
                    _wrap(console, "     Or:  ", block.offer, label_style="green")
                if block.command:
                    console.print(_plain(" " * 10 + block.command, "green"), soft_wrap=True)
            case blocks.ChangedLines():
                for line in block.lines:
                    if style := _SIGN_STYLES.get(line[:2]):
                        _print_quoted(console, f"{indent}  {line[:2]}", line[2:], style)
                    else:
                        _print_quoted(console, f"{indent}  ", line, "dim")
            case blocks.Commands():
                for line in block.lines:
                    console.print(_plain(indent + line, "green"), soft_wrap=True)
            case blocks.Expandable():
                _wrap(console, f"{block.label:>9}  ", block.text)
            case blocks.Section():
                console.print()
                if block.title:
                    _wrap(console, "", block.title, "bold")
                _print_blocks(console, block.blocks, "  " if block.title else "")
            case blocks.SideBySide():
                _print_blocks(console, block.blocks)
            case blocks.Charts() | blocks.Detail() | blocks.Difference() | blocks.Conversations():
                pass
            case _:
                assert_never(block)


def _plain(text: str, style: str = "") -> rich.text.Text:
    return rich.text.Text("".join(char if char.isprintable() else " " for char in text), style)


def _prose(console: Console, sentence: str, style: str) -> rich.text.Text:
    """Without colours, only its backticks show where a command ends."""
    if console.color_system is None or console.no_color:
        return _plain(sentence, style)
    pieces = (_plain(each.text, _CODE if each.is_code else "") for each in pieces_of(sentence))
    return rich.text.Text.assemble(*pieces, style=style)


def _wrap(console: Console, label: str, text: str, style: str = "", label_style: str = "") -> None:
    """Print wrapped text, indented past its label."""
    _print_wrapped(console, label, _prose(console, text, style), label_style)


def _print_quoted(console: Console, label: str, text: str, style: str) -> None:
    """A prompt's own backticks mark no command."""
    _print_wrapped(console, label, _plain(text, style), style)


def _print_wrapped(console: Console, label: str, text: rich.text.Text, label_style: str) -> None:
    cells = max(console.width - len(label), _LEAST_TEXT_CELLS)
    for line in text.wrap(console, cells, overflow="fold"):
        line.rstrip()
        console.print(rich.text.Text.assemble(_plain(label, label_style), line), soft_wrap=True)
        label = " " * len(label)


def _table(block: blocks.Grid) -> rich.table.Table:
    table = rich.table.Table.grid(padding=(0, 2))
    for column in range(max(map(len, [block.header, *block.rows]))):
        table.add_column(justify="right" if column else "left", overflow="fold")
    if block.header:
        table.add_row(*map(_plain, block.header), style="dim")
    for row in block.rows:
        bar_cells = _WIDE_BAR_CELLS if isinstance(row[-1], blocks.Bar) else _NARROW_BAR_CELLS
        table.add_row(*(_cell(cell, bar_cells) for cell in row))
    return table


def _print_worded_table(console: Console, block: blocks.Grid) -> None:
    """Line by line, as Rich takes seconds to lay out a table of thousands of rows."""
    rows = [[_cell(cell, 0).plain for cell in row] for row in (block.header, *block.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]

    def figures(row: list[str]) -> str:
        cells = (cell.rjust(width) for cell, width in zip(row[1:-1], widths[1:], strict=True))
        return "  ".join([row[0].ljust(widths[0]), *cells])

    for number, row in enumerate(rows[1:]):
        if number % _ROWS_A_HEADER == 0:
            console.print(_plain(figures(rows[0]), "dim"), soft_wrap=True)
        if row[-1]:
            _wrap(console, f"{figures(row)}  ", row[-1])
        else:
            console.out(figures(row))


def _cell(cell: blocks.Cell, bar_cells: int) -> rich.text.Text:
    if isinstance(cell, str):
        return _plain(cell)
    if isinstance(cell, blocks.Text):
        return _plain(cell.text, _STYLES[cell.tone])
    bar = _bar(round(bar_cells * cell.share)) if cell.share else ""
    return rich.text.Text(bar, "cyan", justify="left")


def _bar(cells: int) -> str:
    return "█" * cells or "▏"


def _waterfall(block: blocks.Waterfall) -> rich.table.Table:
    table = rich.table.Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(justify="right", no_wrap=True)
    table.add_column(no_wrap=True, style="cyan")
    table.add_column(no_wrap=True, style="dim")
    for phase in block.phases:
        first = min(round(_WATERFALL_CELLS * phase.start_share), _WATERFALL_CELLS - 1)
        last = round(_WATERFALL_CELLS * (phase.start_share + phase.share))
        is_sliver = phase.share <= 0.01  # It would fill a cell only by rounding.
        bar = " " * first + _bar(0 if is_sliver else last - first)
        name = phase.name if len(phase.name) <= _NAME_CELLS else "…" + phase.name[1 - _NAME_CELLS :]
        table.add_row(
            _plain(f"  {name}"), duration(phase.ms), bar.ljust(_WATERFALL_CELLS), phase.source
        )
    return table
