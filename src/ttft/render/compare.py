"""The report that compares two runs."""

import math
from pathlib import Path

from ttft.diagnose.compare import WHOLE_FALL, Change, Comparison, Settling, Verdict
from ttft.diagnose.figures import METRICS, Figures
from ttft.render.blocks import Block, Grid, Headline, Report, Section, Text, Tone
from ttft.units import counted, duration

_TONES = {Verdict.BETTER: Tone.GOOD, Verdict.WORSE: Tone.BAD, Verdict.SAME: Tone.STRONG}


def compare_report(comparison: Comparison, violations: list[str], paths: list[Path]) -> Report:
    rows: list[list[str]] = []
    for metric, changes in comparison.changes.items():
        own = [_row(name, change) for name, change in changes.items()]
        is_repeat = metric == "ttfv" and own == rows[1:]
        if not is_repeat and not math.isnan(changes["p50"].before_ms):
            rows += [[METRICS[metric]], *own]
    verdict = f"{comparison.verdict.capitalize()}: {comparison.reason}."
    if comparison.settling:
        verdict += f" {_what_would_settle(comparison.settling)}"
    faults = [f"Gate failed: {'; '.join(violations)}."] if violations else []
    if sides := comparison.unanswered_sides:
        faults.append(f"No request was answered {' or '.join(sides)}.")
    blocks: list[Block] = [
        _side("Before:", paths[0], comparison.before.figures),
        _side("After:", paths[1], comparison.after.figures),
        Headline(" ".join([*faults, verdict]), Tone.BAD if faults else _TONES[comparison.verdict]),
        Section("", [Grid(["", "before", "after", "change", "interval", ""], rows)]),
    ]
    return Report("ttft compare", "", blocks, comparison.warnings)


def _what_would_settle(settling: Settling) -> str:
    change = f"a change of {abs(settling.change_share):.0%} at {settling.percentile}"
    if not settling.more_requests:
        return f"These runs were long enough to show {change}."
    return (
        f"To settle whether there is {change}, run about "
        f"{counted(settling.more_requests, 'more request')}: {settling.requests:,} on each side."
    )


def _side(label: str, path: Path, figures: Figures) -> Text:
    text = f"{path}, {counted(figures.requests, 'request')}, {figures.failed:,} failed"
    return Text(text, Tone.MUTED, label)


def _row(name: str, change: Change) -> list[str]:
    low, high = _percent(change.low_share), _percent(change.high_share)
    return [
        f"  {name}",
        duration(change.before_ms),
        duration(change.after_ms),
        _percent(change.share) or "?",
        f"{low or '?'} to {high or '?'}" if low or high else "",
        change.verdict.value if change.is_supported else "too few requests",
    ]


def _percent(share: float) -> str | None:
    if not math.isfinite(share) or share < WHOLE_FALL:
        return None
    return f"{share:+.1%}" if round(abs(share), 3) < 0.1 else f"{share:+.0%}"
