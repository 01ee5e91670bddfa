"""The doctor's HTML page."""

import statistics

from ttft.diagnose.probes.diagnosis import Diagnosis
from ttft.diagnose.probes.evidence import Evidence
from ttft.record.run import Step
from ttft.render.doctor_terminal import describe_reference
from ttft.render.page import BLUE, GREEN, GREY, ORANGE, Chart, curve, points, render_page
from ttft.render.terminal import describe_endpoint

_Y_TITLE = "TTFT (ms)"


def doctor_page(diagnosis: Diagnosis) -> str:
    evidence = diagnosis.evidence
    return render_page(
        "doctor.html",
        title="ttft doctor",
        subject=describe_endpoint(evidence.info),
        headline=diagnosis.verdict,
        warnings=diagnosis.warnings,
        charts=[_by_length(evidence), _by_concurrency(evidence), _by_cache(evidence)],
        diagnosis=diagnosis,
        reference=describe_reference(evidence.reference),
    )


def _by_length(evidence: Evidence) -> Chart:
    chart = Chart(
        "Prompt length", "Prompts never seen before, one at a time.", "prompt tokens", _Y_TITLE, []
    )
    if not evidence.samples.of(Step.LADDER):
        return chart
    fit = evidence.fit
    tokens, waits_ms = zip(*evidence.samples.uncached(), strict=True)
    grid = [round(fit.longest_prompt_tokens * step / 24) for step in range(25)]
    lows_ms, highs_ms = zip(*map(evidence.fitted.prefill_interval_ms, grid), strict=True)
    outline_ms = [fit.a_ms + ms for ms in (*highs_ms, *lows_ms[::-1])]
    band = curve("95% CI", [*grid, *grid[::-1]], outline_ms, "#0000")
    chart.traces = [
        {
            **band,
            "fill": "toself",
            "fillcolor": "#2f6fde26",
            "hoverinfo": "skip",
            "showlegend": False,
        },
        curve("fit", grid, [fit.ttft_ms(n) for n in grid], BLUE),
        points("measured", tokens, waits_ms, BLUE),
    ]
    chart.target_ms = evidence.reference.target_ms
    return chart


def _by_concurrency(evidence: Evidence) -> Chart:
    samples, traces = evidence.samples, []
    series = (
        (Step.PREFILL_BURST, f"{evidence.concurrency.burst_tokens:,} tokens", BLUE),
        (Step.DECODE_BURST, "tiny", ORANGE),
    )
    for step, name, colour in series:
        pairs = [
            (len(burst), samples.wait_ms(record))
            for burst in samples.groups(step)
            for record in burst
        ]
        if not pairs:
            continue
        if step is Step.DECODE_BURST:
            pairs.append((1, samples.tiny_wait_ms))
        sizes = sorted({size for size, _ in pairs})
        means_ms = [statistics.fmean(ms for size, ms in pairs if size == each) for each in sizes]
        traces.append(curve(name, sizes, means_ms, colour))
        dots = points(name, [size for size, _ in pairs], [ms for _, ms in pairs], colour, 6)
        traces.append({**dots, "showlegend": False})
    caption = "Requests sent together; the line is their mean."
    return Chart(
        "Concurrency",
        caption,
        "requests at once",
        _Y_TITLE,
        traces,
        {"type": "log", "dtick": 0.30103, "tickformat": ".0f"},
    )


def _by_cache(evidence: Evidence) -> Chart:
    cache = evidence.cache
    bars = [
        ("never seen", [] if cache.never_seen_ms is None else [cache.never_seen_ms], GREY),
        ("repeat, missed", cache.misses_ms, ORANGE),
        ("repeat, cached", cache.hits_ms, GREEN),
    ]
    traces = [
        {
            "type": "bar",
            "x": [name],
            "y": [statistics.median(waits_ms)],
            "texttemplate": "%{y:,.0f} ms",
            "marker": {"color": colour},
            "showlegend": False,
            "name": name,
        }
        for name, waits_ms, colour in bars
        if waits_ms
    ]
    caption = (
        f"{cache.input_tokens:,} tokens, of which {cache.prefix_tokens:,} repeat." if traces else ""
    )
    return Chart("Cached against uncached", caption, "", _Y_TITLE, traces)
