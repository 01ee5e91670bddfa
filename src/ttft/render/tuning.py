"""A search of set-ups, in a terminal or as a page."""

import math
from pathlib import Path

from ttft.predict import advice
from ttft.predict.knobs import commands_for, flags_for
from ttft.predict.tuning import Trial, Tuning
from ttft.render.terminal import grid, hanging, heading, new_console, plain, print_ending
from ttft.units import counted, duration


def _subject(tuning: Tuning) -> str:
    machine, targets = tuning.machine, f"{tuning.ttft.text} and {tuning.itl.text}"
    return f"{machine.model} on {machine.hardware}, {len(tuning.trials)} simulations, for {targets}"


def _notes(tuning: Tuning) -> list[str]:
    start = tuning.start
    before = f"The starting set-up, {advice.size_of(start)}, gives {advice.figures_of(start)}."
    return [before] * (start is not advice.chosen(tuning)) + [advice.on_pools(tuning)]


def _frontier(tuning: Tuning) -> tuple[str, list[list[str]]]:
    best, rows = advice.chosen(tuning), [["", "TTFT", "between tokens", ""]]
    for trial in tuning.frontier(best.setup.workers):
        pools = f"{advice.size_of(trial)}: " * (trial.setup.prefill_workers > 0)
        flags = pools + flags_for(tuning.machine.engine, trial.setup)
        rows.append([flags, duration(trial.ttft_ms), duration(trial.itl_ms), "meets" * trial.meets])
    return f"The frontier with {counted(best.setup.workers, 'worker')}", rows


def print_tuning(tuning: Tuning, page: Path | None) -> None:
    console, best = new_console(), advice.chosen(tuning)
    console.print()
    hanging(console, "", _subject(tuning), style="dim")
    heading(console, advice.verdict(tuning))
    if commands := commands_for(tuning.machine, best.setup):
        heading(console, "Run" if best.meets else "The nearest miss")
        for command in commands:  # Unwrapped, so that it can be pasted.
            console.print(plain(f"  {command}", "green"), soft_wrap=True)
    console.print()
    for note in _notes(tuning):
        hanging(console, "", note)
    title, rows = _frontier(tuning)
    if rows[1:]:
        heading(console, title)
        console.print(grid(rows))
    print_ending(console, advice.doubts(tuning), page)


def tuning_page(tuning: Tuning) -> str:
    from ttft.render.page import GREY, PALETTE, RED, Chart, curve, points, render_page

    def places(trials: list[Trial]) -> tuple[list[float], list[float]]:
        return [round(t.itl_ms, 2) for t in trials], [round(t.ttft_ms, 1) for t in trials]

    best = advice.chosen(tuning)
    tried = [trial for trial in tuning.trials.values() if math.isfinite(trial.ttft_ms)]
    traces = [points("tried", *places(tried), GREY, 5)]
    for number, workers in enumerate(sorted({trial.setup.workers for trial in tried})):
        frontier, colour = tuning.frontier(workers), PALETTE[number % len(PALETTE)]
        line = curve(counted(workers, "worker"), *places(frontier), colour)
        flags = [flags_for(tuning.machine.engine, trial.setup) for trial in frontier]
        traces.append(line | {"mode": "lines+markers", "text": flags})
    ttft_ms, itl_ms = tuning.ttft.limit_ms, tuning.itl.limit_ms
    left_ms = min([itl_ms / 2, *(trial.itl_ms for trial in tried if trial.itl_ms)])
    low_ms = min([ttft_ms / 2, *(trial.ttft_ms for trial in tried)])
    traces.append(
        curve("targets", [left_ms, itl_ms, itl_ms], [ttft_ms, ttft_ms, low_ms], RED, "dash")
    )
    if best.meets:
        star = points("chosen", *places([best]), RED, 16)
        traces.append(star | {"marker": star["marker"] | {"symbol": "star"}})
    caption = "Each point is a set-up. Those below and left of the dashes meet both targets."
    axes = (f"{each.metric} p{100 * each.share:g} (ms)" for each in (tuning.itl, tuning.ttft))
    chart = Chart(
        "Frontier", caption, next(axes), next(axes), traces, {"type": "log"}, {"type": "log"}
    )
    title, rows = _frontier(tuning)
    return render_page(
        "tuning.html",
        title="ttft tune",
        subject=_subject(tuning),
        headline=advice.verdict(tuning),
        warnings=advice.doubts(tuning),
        charts=[chart],
        commands=commands_for(tuning.machine, best.setup),
        notes=_notes(tuning),
        frontier=title,
        rows=rows,
    )
