"""A load run's summary in a terminal."""

from pathlib import Path

from ttft.diagnose.summary import Summary
from ttft.render import bench_text
from ttft.render.terminal import (
    describe_endpoint,
    grid,
    hanging,
    heading,
    new_console,
    print_warnings,
    waterfall,
)


def print_summary(summary: Summary, files: dict[str, Path | None]) -> None:
    console = new_console()
    console.print()
    if summary.info:
        hanging(console, "", describe_endpoint(summary.info), style="dim")
        hanging(console, "", bench_text.describe_workload(summary), style="dim")
    hanging(console, "", bench_text.totals(summary), style="bold")
    console.print()
    steps = bench_text.step_rows(summary)
    console.print(grid(steps or bench_text.percentile_rows(summary.figures)))
    if any(cell.endswith(("?", "*")) for row in steps for cell in row):
        hanging(console, "", bench_text.FOOTNOTE, style="dim")
    if summary.waterfall and not steps:
        heading(console, "Where a typical first token's time goes")
        console.print(waterfall(summary.waterfall))
    if regions := bench_text.region_rows(summary):
        heading(console, "By region")
        console.print(grid(regions))
        for line in bench_text.distance_lines(summary):
            hanging(console, "", line)
    if lines := bench_text.replica_lines(summary):
        heading(console, "Server metrics")
        for line in lines:
            hanging(console, "  ", line)
    if notes := bench_text.notes(summary):
        console.print()
        hanging(console, "", " ".join(notes), style="bold" if summary.has_passed else "bold red")
    print_warnings(console, summary.warnings)
    console.print()
    for name, path in files.items():
        if path:
            hanging(console, f"{name}: ", str(path))
