"""The report on a search of set-ups."""

import itertools
import math

from ttft.diagnose.fix_commands import FixCommands
from ttft.predict import advice
from ttft.predict.knobs import commands_for, flags_for
from ttft.predict.tuning import Trial, Tuning
from ttft.render.blocks import Block, Charts, Commands, Grid, Headline, Report, Section, Text
from ttft.render.charts import GREY, PALETTE, RED, Axis, Chart, Mark, Plot
from ttft.render.fix_commands import fix_commands_section
from ttft.units import counted, duration


def tuning_report(tuning: Tuning, fix: FixCommands) -> Report:
    machine, start = tuning.machine, tuning.start
    best = advice.chosen(tuning)
    subject = (
        f"{machine.model} on {machine.hardware}, {len(tuning.trials)} simulations, "
        f"for {tuning.ttft.text} and {tuning.itl.text}"
    )
    blocks: list[Block] = [Headline(advice.verdict(tuning)), Text(advice.on_range(tuning))]
    if commands := commands_for(machine, best.setup):
        blocks.append(Section("Run" if best.meets else "The nearest miss", [Commands(commands)]))
    notes = [Text(advice.on_pools(tuning))]
    if start is not best:
        figures = advice.figures_of(tuning, start)
        before = f"The starting set-up, {advice.size_of(start)}, gives {figures}."
        notes.insert(0, Text(before))
    blocks += [Section("", notes), Charts(lambda: [_chart(tuning)])]
    if rows := [_row(tuning, trial) for trial in tuning.frontier(best.setup.workers)]:
        title = f"The frontier with {counted(best.setup.workers, 'worker')}"
        header = ["", "TTFT", "range", "gap", "range", ""]
        blocks.append(Section(title, [Grid(header, rows, ends_in_words=True)]))
    blocks += fix_commands_section(fix)
    return Report("ttft tune", subject, blocks, advice.doubts(tuning))


def _row(tuning: Tuning, trial: Trial) -> list[str]:
    pools = f"{advice.size_of(trial)}: " if trial.setup.prefill_workers else ""
    flags = pools + flags_for(tuning.machine.engine, trial.setup)
    ends = tuning.ranges[trial.setup]
    ttft = [duration(trial.ttft_ms), advice.span(ends.ttft_ms)]
    gap = [duration(trial.itl_ms), advice.span(ends.itl_ms)]
    return ["meets" if trial.meets else "", *ttft, *gap, flags]


def _chart(tuning: Tuning) -> Chart:
    def plot(name: str, mark: Mark, colour: str, trials: list[Trial]) -> Plot:
        xs = [round(trial.itl_ms, 2) for trial in trials]
        ys = [round(trial.ttft_ms, 1) for trial in trials]
        flags = [flags_for(tuning.machine.engine, trial.setup) for trial in trials]
        return Plot(name, mark, colour, xs, ys, labels=flags)

    tried = [trial for trial in tuning.trials.values() if math.isfinite(trial.ttft_ms)]
    plots = [plot("tried", Mark.DOTS, GREY, tried)]
    fleets = sorted({trial.setup.workers for trial in tried})
    for workers, colour in zip(fleets, itertools.cycle(PALETTE)):
        frontier = tuning.frontier(workers)
        plots.append(plot(counted(workers, "worker"), Mark.JOINED_DOTS, colour, frontier))
    ttft_ms, itl_ms = tuning.ttft.limit_ms, tuning.itl.limit_ms
    left_ms = min([itl_ms / 2, *(trial.itl_ms for trial in tried if trial.itl_ms)])
    low_ms = min([ttft_ms / 2, *(trial.ttft_ms for trial in tried)])
    plots.append(
        Plot("targets", Mark.DASHES, RED, [left_ms, itl_ms, itl_ms], [ttft_ms, ttft_ms, low_ms])
    )
    if (best := advice.chosen(tuning)).meets:
        plots.append(plot("chosen", Mark.STAR, RED, [best]))
    return Chart(
        title="Frontier",
        caption="Each point is a set-up. Those below and left of the dashes meet both targets.",
        x_title=f"{tuning.itl.metric} p{100 * tuning.itl.share:g}",
        y_title=f"{tuning.ttft.metric} p{100 * tuning.ttft.share:g}",
        is_x_duration=True,
        x_axis=Axis.LOG,
        y_axis=Axis.LOG,
        plots=plots,
    )
