"""Estimates in a terminal or as a page."""

from pathlib import Path

from ttft.diagnose.breakdown import Phase, Source
from ttft.predict.estimate import Estimate
from ttft.render.terminal import grid, hanging, heading, new_console, print_ending, waterfall
from ttft.units import counted, duration

_FORMS = {
    "model": "{}",
    "precision": "{}",
    "hardware": "{}",
    "tensor_parallel": "×{}",
    "engine": "{}",
    "input_tokens": "{:,} in",
}
_BAR_CELLS = 12


def _varying(estimates: list[Estimate]) -> list[str]:
    return [name for name in _FORMS if len({getattr(each, name) for each in estimates}) > 1]


def _label(estimate: Estimate, names: list[str]) -> str:
    values = ((name, getattr(estimate, name)) for name in names)
    return " ".join(_FORMS[name].format(value) for name, value in values if value)


def _subject(estimates: list[Estimate]) -> str:
    first, varying = estimates[0], _varying(estimates)
    shared = [
        n for n in _FORMS if n not in varying and (n, getattr(first, n)) != ("tensor_parallel", 1)
    ]
    return ", ".join(
        [*filter(None, (_label(first, [n]) for n in shared)), f"{first.output_tokens:,} out"]
    )


def _range(estimate: Estimate) -> str:
    return " to ".join(map(duration, estimate.ttft_range_ms))


def _headline(estimates: list[Estimate]) -> str:
    best = min(estimates, key=lambda each: (each.fits is False, each.ttft_ms))
    which = f"At best ({_label(best, _varying(estimates))}) the" if estimates[1:] else "The"
    takes = f"takes about {duration(best.ttft_ms)} ({_range(best)})"
    return f"{which} first token {takes}, bound by {best.bound_by}."


def _phases(estimate: Estimate) -> list[Phase]:
    return [Phase(name, ms, Source.INFERRED) for name, ms in estimate.breakdown_ms.items()]


def _room(estimate: Estimate) -> str:
    if estimate.memory is None or estimate.memory.sequences is None:
        return "-"
    if estimate.fits:
        return f"{estimate.memory.sequences:,}"
    return "in part" if estimate.memory.sequences else "no"


def _rows(estimates: list[Estimate]) -> list[list[str]]:
    rows = [["", "TTFT", "a token", "in all", "fit"]]
    for each in estimates:
        times = map(duration, (each.ttft_ms, each.itl_ms, each.total_ms))
        rows.append([_label(each, _varying(estimates)), *times, _room(each)])
    return rows


def _warnings(estimates: list[Estimate]) -> list[str]:
    by_text: dict[str, list[str]] = {}
    for each in estimates:
        for text in each.warnings:
            by_text.setdefault(text, []).append(_label(each, _varying(estimates)))
    return [
        text
        if len(labels) == len(estimates)
        else f"{', '.join(labels[:4])}{', ...' * bool(labels[4:])}: {text}"
        for text, labels in by_text.items()
    ]


def _details(estimate: Estimate) -> list[str]:
    lines = [
        f"Tokens then come every {duration(estimate.itl_ms)}, bound by {estimate.itl_bound_by}, "
        f"and all {estimate.output_tokens:,} take {duration(estimate.total_ms)}."
    ]
    if memory := estimate.memory:
        room = (
            f"room for {counted(memory.sequences or 0, 'sequence')}"
            if estimate.fits
            else "it does not fit"
        )
        lines.append(
            f"Of {memory.usable_gb:,.1f} GB usable, the weights take {memory.weights_gb:,.1f} and "
            f"a sequence {memory.sequence_gb:,.2f}: {room}."
        )
    return lines


def print_estimates(estimates: list[Estimate], page: Path | None) -> None:
    console = new_console()
    console.print()
    hanging(console, "", _subject(estimates), style="dim")
    heading(console, _headline(estimates))
    console.print()
    if estimates[1:]:
        most_ms = max(each.ttft_ms for each in estimates)
        bars = ("█" * round(_BAR_CELLS * each.ttft_ms / most_ms) or "▏" for each in estimates)
        rows = zip(_rows(estimates), ["", *bars], strict=True)
        console.print(grid([[*row[:2], bar.ljust(_BAR_CELLS), *row[2:]] for row, bar in rows]))
        hanging(console, "", "Fit is how many such sequences the memory holds.", style="dim")
    else:
        console.print(waterfall(_phases(estimates[0])))
        console.print()
        for line in _details(estimates[0]):
            hanging(console, "", line)
    print_ending(console, _warnings(estimates), page)


def estimates_page(estimates: list[Estimate]) -> str:
    from html import escape

    from ttft.render.page import PALETTE, Chart, curve, render_page

    varying = _varying(estimates)
    by_length = "input_tokens" in varying
    series: dict[str, list[Estimate]] = {}
    for each in estimates:
        name = _label(each, [name for name in varying if name != "input_tokens"])
        series.setdefault(escape(name) or "TTFT", []).append(each)  # Plotly reads HTML in names.
    traces = []
    for number, (name, own) in enumerate(series.items()):
        own.sort(key=lambda each: each.input_tokens)
        xs = [each.input_tokens if by_length else name for each in own]
        trace = curve(name, xs, [each.ttft_ms for each in own], PALETTE[number % len(PALETTE)])
        below, above = ([abs(e.ttft_range_ms[end] - e.ttft_ms) for e in own] for end in (0, 1))
        errors = {"array": above, "arrayminus": below, "thickness": 1}
        traces.append(trace | {"mode": "lines+markers", "error_y": errors, "showlegend": by_length})
    axis = {"type": "log"} if by_length else {}
    caption = "Bars show the range in which nine of ten published figures fell."
    chart = Chart("TTFT", caption, "prompt tokens" * by_length, "ms", traces, axis, axis)
    return render_page(
        "estimate.html",
        title="ttft estimate",
        subject=_subject(estimates),
        headline=_headline(estimates),
        warnings=_warnings(estimates),
        charts=[chart] if estimates[1:] else [],
        phases=[] if estimates[1:] else _phases(estimates[0]),
        rows=_rows(estimates),
    )
