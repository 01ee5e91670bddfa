"""A simulated run's report: that of a measured one, with ranges."""

import math

from ttft.diagnose.figures import METRICS
from ttft.diagnose.fix_commands import FixCommands
from ttft.diagnose.ranges import WaitRanges
from ttft.diagnose.summary import Summary
from ttft.predict.advice import describe_slowness, span
from ttft.record.percentiles import PERCENTILES
from ttft.render.bench import bench_report
from ttft.render.blocks import Block, Grid, Report, Section, Text, Tone
from ttft.render.fix_commands import fix_commands_section

_SATURATION = {
    "fast": "This load is more than the server can serve, even at the fast end",
    "predicted": "This load is more than the server can serve at its predicted speed",
    "slow": "At the slow end, this load is more than the server can serve",
}


def simulation_report(summary: Summary, ranges: WaitRanges | None, fix: FixCommands) -> Report:
    report = bench_report(summary)
    if ranges:
        after_table = 1 + next(n for n, b in enumerate(report.blocks) if isinstance(b, Section))
        report.blocks.insert(after_table, _ranges_section(ranges))
    report.blocks += fix_commands_section(fix)
    return report


def _ranges_section(ranges: WaitRanges) -> Section:
    rows = [
        [METRICS[metric], *map(span, by_percentile.values())]
        for metric, by_percentile in ranges.ms.items()
        if metric != "ttfv" and not math.isnan(by_percentile["p50"][0])
    ]
    blocks: list[Block] = [Grid(["", *PERCENTILES], rows, "ranges")]
    if ranges.saturates_at:
        text = f"{_SATURATION[ranges.saturates_at]}: the queue grows for as long as the load lasts."
        blocks.append(Text(text, Tone.DOUBTFUL))
    if (met_at := ranges.slo_met_at) and "slow" not in met_at:
        if "predicted" in met_at:
            text = "The SLO is met at the predicted speed, but missed at the slow end."
        else:
            text = "The SLO is met only at the fast end."
        blocks.append(Text(text, Tone.DOUBTFUL))
    return Section(f"The range, as {describe_slowness(ranges.slowness)}", blocks)
