"""A load run's report."""

import math

import numpy as np

from ttft.diagnose.doubts import describe_untimed
from ttft.diagnose.figures import METRICS, Figures, Percentile
from ttft.diagnose.summary import Summary
from ttft.record.percentiles import PERCENTILES
from ttft.render.bench_charts import bench_charts
from ttft.render.blocks import (
    Block,
    Cell,
    Charts,
    Detail,
    Grid,
    Headline,
    Report,
    Section,
    Text,
    Tone,
)
from ttft.render.fleet import describe_replica
from ttft.render.parts import describe_endpoint, waterfall_of
from ttft.units import counted, duration

_MISSED = Text("missed", Tone.BAD)
_FOOTNOTE = Text(
    "? marks a percentile with too few requests behind it; "
    "* a step in which the client was the limit.",
    Tone.MUTED,
)


def bench_report(summary: Summary) -> Report:
    is_sweep = bool(summary.info and summary.info.swept)
    notes = " ".join(_notes(summary))
    blocks: list[Block] = [Text(_describe_workload(summary), Tone.MUTED)] if summary.info else []
    blocks += _opening(summary, is_sweep)
    blocks.append(_steps(summary) if is_sweep else _percentiles(summary.figures))
    if summary.gate and not summary.is_search and _missing_steps(summary):
        violations = [Text(each) for each in summary.gate.violations]
        blocks.append(Section("Where the SLO was missed", violations))
    if summary.waterfall and not is_sweep:
        title = "Where a typical first token's time goes"
        blocks.append(Section(title, [waterfall_of(summary.waterfall)]))
    if summary.regions:
        blocks.append(Section("By region", [_regions(summary), *_distances(summary)]))
    if replicas := _replicas(summary):
        blocks.append(Section("Server metrics", replicas))
    if notes:
        blocks.append(Section("", [Text(notes)]))
    blocks.append(Charts(lambda: bench_charts(summary)))
    subject = describe_endpoint(summary.info) if summary.info else ""
    return Report("ttft bench", subject, blocks, summary.warnings)


def _opening(summary: Summary, is_sweep: bool) -> list[Block]:
    """What matters most comes first: a missed SLO, then the waits, then the totals."""
    count, requests = summary.figures.without_first_token, summary.figures.requests
    untimed = [describe_untimed(count, requests)] if count else []
    totals = " ".join([*untimed, _totals(summary.figures, is_sweep), *summary.caveats])
    slo = _describe_slo(summary)
    is_missed = summary.gate is not None and not summary.gate.met
    if summary.is_search:
        return [Headline(slo, Tone.BAD if is_missed else Tone.STRONG), Text(totals)]
    verdict = summary.sweep_verdict
    blocks: list[Block]
    if verdict:
        headline = Headline(f"{slo} {verdict}", Tone.BAD) if is_missed else Headline(verdict)
        blocks = [headline, Text(totals)]
    elif is_missed:
        waits = Detail([Text(_describe_waits(summary.figures), Tone.STRONG)])
        blocks = [Headline(slo, Tone.BAD), waits, Text(totals)]
    else:  # In a terminal, the table of percentiles comes next and says the same.
        headline = Headline(" ".join([*untimed, _describe_waits(summary.figures)]))
        blocks = [Detail([headline]), Text(totals, Tone.STRONG)]
    if slo and not is_missed:
        blocks.append(Text(slo, Tone.GOOD))
    return blocks


def _describe_waits(figures: Figures) -> str:
    p50_ms, p95_ms = (figures.percentiles["ttft"][name].ms for name in ("p50", "p95"))
    if math.isinf(p50_ms):
        return "The typical request never gets a first token."
    if math.isinf(p95_ms):
        return f"TTFT is {duration(p50_ms)} at p50, and too many requests fail to give a p95."
    return f"TTFT is {duration(p50_ms)} at p50 and {duration(p95_ms)} at p95."


def _missing_steps(summary: Summary) -> list[str]:
    """The labels of those that missed the SLO, if there are several steps."""
    steps = summary.steps if len(summary.steps) > 1 else []
    return [each.step.label for each in steps if each.gate and not each.gate.met]


def _describe_slo(summary: Summary) -> str:
    gate, slo, best = summary.gate, summary.slo, summary.highest_passing
    if not (gate and slo):
        return ""
    if summary.is_search and not best:
        return f"SLO missed. No rate tried met {slo.text}."
    missed = f"SLO missed: {'; '.join(gate.violations)}."
    if summary.is_search and best:
        highest = f"The highest rate that met {slo.text} is {best.step.value:g} a second."
        return highest if gate.met else f"{missed} {highest}"
    if labels := _missing_steps(summary):
        return f"SLO missed: {slo.text} does not hold at {', '.join(labels)}."
    return f"SLO met: {slo.text}." if gate.met else missed


def _describe_workload(summary: Summary) -> str:
    workload = dict(summary.info.workload) if summary.info else {}
    if summary.is_search:
        workload.pop("rate", None)
    return ", ".join(f"{name.replace('_', ' ')} {text}" for name, text in workload.items())


def _totals(figures: Figures, is_sweep: bool) -> str:
    text = f"{counted(figures.requests, 'request')}, {figures.failed:,} failed"
    if not figures.duration_s:  # The file tells no times.
        return text + "."
    text += f", in {duration(figures.duration_s * 1000)}"
    if is_sweep:
        return text + "."
    text += f". Each second: {_rate(figures.requests_per_s)} requests"
    if figures.input_tokens_per_s is not None and figures.output_tokens_per_s is not None:
        text += (
            f", {_rate(figures.input_tokens_per_s)} tokens in and "
            f"{_rate(figures.output_tokens_per_s)} out"
        )
    return text + "."


def _rate(per_s: float | None) -> str:
    if per_s is None:
        return "-"
    return f"{per_s:,.0f}" if round(per_s, 1) >= 100 else f"{per_s:.3g}"


def _is_doubtful(percentile: Percentile) -> bool:
    return math.isfinite(percentile.ms) and not percentile.is_supported


def _marked(percentile: Percentile) -> str:
    return duration(percentile.ms) + ("?" if _is_doubtful(percentile) else "")


def _interval(percentile: Percentile) -> str:
    """In the unit of the figure above it."""
    is_open = math.isinf(percentile.high_ms)
    if not math.isfinite(percentile.ms) or (is_open and not percentile.low_ms):
        return ""
    ends_ms = (percentile.low_ms, percentile.high_ms)
    if round(percentile.ms) >= 1000:
        low, high = (f"{ms / 1000:.2f}" for ms in ends_ms)
    else:
        digits = 1 if round(percentile.ms, 1) < 100 else 0
        low, high = (f"{ms:.{digits}f}" for ms in ends_ms)
    return f"over {low}" if is_open else f"{low}–{high}"


def _percentiles(figures: Figures) -> Section:
    rows: list[list[Cell]] = []
    for metric, percentiles in figures.percentiles.items():
        is_repeat = metric == "ttfv" and percentiles == figures.percentiles["ttft"]
        if not is_repeat and not math.isnan(percentiles["p50"].ms):
            intervals = ["  95% CI", *map(_interval, percentiles.values())]
            rows.append([METRICS[metric], *map(_marked, percentiles.values())])
            rows.append([Text(interval, Tone.MUTED) for interval in intervals])
    return Section("", [Grid(["", *PERCENTILES], rows), Detail([_FOOTNOTE])])


def _steps(summary: Summary) -> Section:
    header = ["", "done/s", "failed", "TTFT p50", "TTFT p95", "gap p95"]
    if summary.slo:
        header += ["good/s", "SLO"]
    rows = []
    has_marks = False
    for each in sorted(summary.steps, key=lambda each: each.step.value or 0.0):
        ttft, gaps = each.figures.percentiles["ttft"], each.figures.percentiles["itl"]
        shown = (ttft["p50"], ttft["p95"], gaps["p95"])
        has_marks |= each.is_client_limited or any(map(_is_doubtful, shown))
        label = each.step.label + ("*" if each.is_client_limited else "")
        row: list[Cell] = [label, _rate(each.figures.requests_per_s), f"{each.figures.failed:,}"]
        row += map(_marked, shown)
        if each.gate:
            row += [_rate(each.gate.goodput_per_s), "met" if each.gate.met else _MISSED]
        rows.append(row)
    return Section("", [Grid(header, rows), _FOOTNOTE if has_marks else Detail([_FOOTNOTE])])


def _regions(summary: Summary) -> Grid:
    header = ["", "requests", "failed", "round trip", "TTFT p50", "TTFT p95", "distance adds"]
    rows = [
        [
            each.name,
            f"{each.figures.requests:,}",
            f"{each.figures.failed:,}",
            "-" if each.round_trip_ms is None else duration(each.round_trip_ms),
            _marked(each.figures.percentiles["ttft"]["p50"]),
            _marked(each.figures.percentiles["ttft"]["p95"]),
            "-" if each.adds_ms is None else duration(each.adds_ms),
        ]
        for each in summary.regions
    ]
    return Grid(header, rows)


def _distances(summary: Summary) -> list[Text]:
    """What a nearer endpoint would save."""
    nearest, *others = summary.regions
    lines = [
        f"Region {each.name} would save about {duration(each.adds_ms)} with an endpoint as near "
        f"as this one is to {nearest.name}."
        if each.adds_ms
        else f"Region {each.name} is not shown to wait longer than {nearest.name}."
        for each in others
    ]
    if nearest.round_trip_ms and nearest.round_trip_ms >= 1:
        lines.append(
            f"Region {nearest.name} would save its round trip, "
            f"{duration(nearest.round_trip_ms)}, with an endpoint next door."
        )
    return [Text(line) for line in lines]


def _replicas(summary: Summary) -> list[Text]:
    lines = []
    for each in summary.steps:
        step = f", {each.step.label}" if len(summary.steps) > 1 else ""
        for replica in each.step.replicas:
            lines.append(Text(f"{replica.url}{step}: {describe_replica(replica)}"))
    return lines


def _notes(summary: Summary) -> list[str]:
    """Sentences on hand-overs, cold requests and goodput."""
    found = []
    transfers_ms = summary.table["transfer_ms"]
    if len(transfers_ms := transfers_ms[~np.isnan(transfers_ms)]):
        found.append(
            f"{counted(len(transfers_ms), 'request')} moved to a decode worker after the first "
            f"token, in {duration(float(np.median(transfers_ms)))} at p50."
        )
    if cold_ms := summary.cold_ttfts_ms:
        found.append(
            f"Cold, and kept apart: {counted(len(cold_ms), 'request')}, "
            f"the slowest {duration(max(cold_ms))}."
        )
    gate = summary.gate
    if gate and len(summary.steps) <= 1 and gate.good_share is not None:
        met = f"{gate.good_share:.0%} of requests met every limit."
        if gate.goodput_per_s is None:  # The file has no times of arrival.
            found.append(met)
        else:
            found.append(f"Goodput is {_rate(gate.goodput_per_s)} a second: {met}")
    return found
