"""A comparison in a terminal."""

import math
from pathlib import Path

from ttft.diagnose.compare import Change, Comparison, Verdict
from ttft.diagnose.figures import METRICS
from ttft.render.bench_text import value
from ttft.render.terminal import grid, hanging, new_console, print_warnings
from ttft.units import counted

_STYLES = {Verdict.BETTER: "bold green", Verdict.WORSE: "bold red", Verdict.SAME: "bold"}


def print_comparison(comparison: Comparison, violations: list[str], paths: list[Path]) -> None:
    console = new_console()
    console.print()
    for lead, path, side in zip(
        ("Before: ", "After:  "), paths, (comparison.before, comparison.after), strict=True
    ):
        text = (
            f"{path}, {counted(side.figures.requests, 'request')}, {side.figures.failed:,} failed"
        )
        hanging(console, lead, text, "dim", "dim")
    hanging(
        console,
        "",
        f"{comparison.verdict.capitalize()}: {comparison.reason}.",
        style=_STYLES[comparison.verdict],
    )
    rows = [["", "before", "after", "change", "interval", ""]]
    for metric, changes in comparison.changes.items():
        cells = [[f"  {name}", *_cells(change)] for name, change in changes.items()]
        is_repeat = metric == "ttfv" and cells == rows[2:]
        if not is_repeat and not math.isnan(changes["p50"].before_ms):
            rows += [[METRICS[metric]], *cells]
    console.print()
    console.print(grid(rows))
    if violations:
        console.print()
        hanging(console, "Gate failed: ", "; ".join(violations) + ".", "bold red")
    print_warnings(console, comparison.warnings)


def _cells(change: Change) -> list[str]:
    def percent(share: float) -> str:
        return (
            "?"
            if not math.isfinite(share) or share < -0.9999
            else f"{share:+.{int(abs(share) < 0.0995)}%}"
        )

    interval = f"{percent(change.low_share)} to {percent(change.high_share)}"
    verdict = change.verdict.value if change.is_supported else "too few requests"
    return [
        value(change.before_ms),
        value(change.after_ms),
        percent(change.share),
        interval.replace("? to ?", ""),
        verdict,
    ]
