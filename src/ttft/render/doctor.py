"""The doctor's report."""

import statistics

from ttft.diagnose.probes.evidence import Probed
from ttft.diagnose.probes.results import Status
from ttft.diagnose.verdicts.doctor import DoctorDiagnosis
from ttft.record.run import Reference, Step
from ttft.render.blocks import Block, Charts, Detail, Headline, Report, Section, Text, Tone
from ttft.render.charts import BLUE, GREEN, GREY, ORANGE, Axis, Chart, Mark, Plot
from ttft.render.parts import describe_endpoint, findings_section, waterfall_of

_FIT_SEGMENTS = 24


def doctor_report(diagnosis: DoctorDiagnosis) -> Report:
    probes = diagnosis.evidence
    tone = Tone.GOOD if diagnosis.meets_target else Tone.STRONG
    if diagnosis.has_failures:
        tone = Tone.BAD
    blocks: list[Block] = [Headline(diagnosis.verdict, tone)]
    if diagnosis.meets_target is not None or diagnosis.is_extrapolated:
        title = f"Where it goes: {_describe_reference(probes.reference)}"
        if diagnosis.is_extrapolated:
            title += " (extrapolated)"
        subject = "Your own request" if diagnosis.is_own_request else "The reference workload"
        note = Detail([Text(f"{subject}, on a new connection.", Tone.MUTED)])
        blocks.append(Section(title, [note, waterfall_of(diagnosis.waterfall)]))
    results = [
        Text(each.summary, Tone.PLAIN if each.status is Status.DONE else Tone.DOUBTFUL, each.probe)
        for each in diagnosis.probes
    ]
    blocks += [
        findings_section(diagnosis.findings),
        Charts(lambda: [_by_length(probes), _by_concurrency(probes), _by_cache(probes)]),
        Section("Probes", results),
    ]
    endpoint = describe_endpoint(probes.info, probes.gateway.name if probes.gateway else None)
    return Report("ttft doctor", endpoint, blocks, diagnosis.warnings)


def _describe_reference(reference: Reference) -> str:
    together = "one at a time" if reference.concurrency == 1 else f"{reference.concurrency} at once"
    return (
        f"{reference.input_tokens:,} tokens in ({reference.shared_tokens:,} shared), "
        f"{reference.output_tokens:,} out, {together}"
    )


def _by_length(probes: Probed) -> Chart:
    plots = []
    if probes.samples.of(Step.LADDER):
        fit = probes.fit
        tokens, waits_ms = zip(*probes.samples.uncached(), strict=True)
        step_tokens = fit.longest_prompt_tokens / _FIT_SEGMENTS
        grid = [round(step * step_tokens) for step in range(_FIT_SEGMENTS + 1)]
        lows_ms, highs_ms = zip(*map(probes.fitted.prefill_interval_ms, grid), strict=True)
        outline_ms = [fit.a_ms + ms for ms in highs_ms + lows_ms[::-1]]
        plots = [
            Plot("95% CI", Mark.AREA, BLUE, grid + grid[::-1], outline_ms, in_legend=False),
            Plot("fit", Mark.LINE, BLUE, grid, [fit.ttft_ms(each) for each in grid]),
            Plot("measured", Mark.DOTS, BLUE, tokens, waits_ms),
        ]
    caption = "Prompts never seen before, one at a time."
    target_ms = probes.reference.target_ms
    return Chart("Prompt length", caption, "prompt tokens", plots, target_ms=target_ms)


def _by_concurrency(probes: Probed) -> Chart:
    samples = probes.samples
    plots = []
    for step, name, colour in (
        (Step.PREFILL_BURST, f"{probes.concurrency.burst_tokens:,} tokens", BLUE),
        (Step.DECODE_BURST, "tiny", ORANGE),
    ):
        pairs = [
            (len(burst), samples.wait_ms(record))
            for burst in samples.groups(step)
            for record in burst
        ]
        if not pairs:
            continue
        if step is Step.DECODE_BURST:
            pairs.append((1, samples.tiny_wait_ms))
        sizes, waits_ms = zip(*pairs, strict=True)
        distinct = sorted(set(sizes))
        means_ms = [statistics.fmean(ms for size, ms in pairs if size == each) for each in distinct]
        plots.append(Plot(name, Mark.LINE, colour, distinct, means_ms))
        plots.append(Plot(name, Mark.DOTS, colour, sizes, waits_ms, in_legend=False))
    caption = "Requests sent together; the line is their mean."
    return Chart("Concurrency", caption, "requests at once", plots, x_axis=Axis.DOUBLING)


def _by_cache(probes: Probed) -> Chart:
    cache = probes.cache
    bars = [
        ("never seen", [] if cache.never_seen_ms is None else [cache.never_seen_ms], GREY),
        ("repeat, missed", cache.misses_ms, ORANGE),
        ("repeat, cached", cache.hits_ms, GREEN),
    ]
    plots = [
        Plot(name, Mark.DURATION_BARS, colour, [name], [statistics.median(ms)], in_legend=False)
        for name, ms, colour in bars
        if ms
    ]
    caption = ""
    if plots:
        caption = f"{cache.input_tokens:,} tokens, of which {cache.prefix_tokens:,} repeat."
    return Chart("Cached against uncached", caption, "", plots)
