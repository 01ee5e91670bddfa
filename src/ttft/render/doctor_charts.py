"""The doctor's charts. Each dot and bar is a wait as it was recorded; only named lines are not."""

import statistics
from collections.abc import Sequence

from ttft.diagnose.probes.evidence import Probed
from ttft.diagnose.probes.samples import prompt_tokens, recorded_wait_ms
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.diagnose.verdicts.doctor import DoctorDiagnosis, describe_phase
from ttft.record.record import Record
from ttft.record.run import Step
from ttft.render.blocks import Charts
from ttft.render.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, Axis, Chart, Mark, Plot
from ttft.units import duration

_FIT_SEGMENTS = 24
_WAIT = "wait for the first token"
_IN_THE_MODEL = ("round trip", "server floor", "prefill")  # The phases that the fit always holds.


def doctor_charts(diagnosis: DoctorDiagnosis) -> list[Charts]:
    """The first shows the most, and has a row to itself."""
    probes = diagnosis.evidence
    return [
        Charts(lambda: [_by_length(diagnosis)]),
        Charts(lambda: [_by_concurrency(probes), _by_cache(probes)]),
    ]


def _measured(name: str, colour: str, records: Sequence[Record]) -> Plot:
    tokens = [prompt_tokens(record) for record in records]
    return Plot(name, Mark.DOTS, colour, tokens, [recorded_wait_ms(record) for record in records])


def _by_length(diagnosis: DoctorDiagnosis) -> Chart:
    probes, samples = diagnosis.evidence, diagnosis.evidence.samples
    plots = [_measured("new prompt", BLUE, samples.of(Step.FLOOR, Step.LADDER, Step.CACHE_PRIME))]
    plots.append(_measured("repeated prefix", GREEN, samples.of(Step.CACHE_REPEAT)))
    plots.append(_measured("long answer", ORANGE, samples.of(Step.ANSWER)))
    if probes.cold_start and probes.cold_start.is_significant:
        plots.append(_measured("first request", GREY, samples.of(Step.FIRST)))
    if probes.own:
        plots.append(_measured("your request", PURPLE, probes.own.records))
    caption = "Each dot is one request, sent alone, as measured."
    if samples.of(Step.LADDER):
        plots = [*_model(probes), *plots]
        caption += " The line is a model of what a new prompt costs"
        caption += ", before any thinking or holding back." if samples.hides_decoding else "."
    if diagnosis.has_reference:
        plots.append(_headline(diagnosis))
        caption += f" {_describe_headline(diagnosis)}"
    target_ms = probes.reference.target_ms
    return Chart("Prompt length", caption, "prompt tokens", plots, _WAIT, target_ms=target_ms)


def _model(probes: Probed) -> list[Plot]:
    fit = probes.fit
    step_tokens = fit.longest_prompt_tokens / _FIT_SEGMENTS
    grid = [round(step * step_tokens) for step in range(_FIT_SEGMENTS + 1)]
    lows_ms, highs_ms = zip(*map(probes.fitted.prefill_interval_ms, grid), strict=True)
    outline_ms = [fit.a_ms + ms for ms in highs_ms + lows_ms[::-1]]
    return [
        Plot("model, 95% CI", Mark.AREA, BLUE, grid + grid[::-1], outline_ms, in_legend=False),
        Plot("model", Mark.DASHES, BLUE, grid, [fit.ttft_ms(each) for each in grid]),
    ]


def _headline(diagnosis: DoctorDiagnosis) -> Plot:
    probes = diagnosis.evidence
    tokens = probes.reference.input_tokens
    if diagnosis.is_own_request and probes.own:
        tokens = max(map(prompt_tokens, probes.own.records)) or tokens
    return Plot("headline", Mark.STAR, RED, [tokens], [diagnosis.ttfv_ms])


def _describe_headline(diagnosis: DoctorDiagnosis) -> str:
    """With what lifts it above the prompts that were sent alone."""
    how = "extrapolated" if diagnosis.is_extrapolated else "worked out from the probes"
    if diagnosis.is_own_request:
        how = "for your request"
    text = f"The star is the headline's {duration(diagnosis.ttfv_ms)}, {how}"
    others = [phase for phase in diagnosis.waterfall if phase.name not in _IN_THE_MODEL]
    largest = max(others, key=lambda phase: phase.ms, default=None)
    if largest and largest.ms >= MIN_GAIN_MS:
        return f"{text}: {duration(largest.ms)} of it is {describe_phase(largest.name)}."
    shared_tokens = diagnosis.evidence.reference.shared_tokens
    if diagnosis.evidence.cache.exists and shared_tokens and not diagnosis.is_own_request:
        return f"{text}. The cache can serve {shared_tokens:,} of its tokens."
    return f"{text}."


def _by_concurrency(probes: Probed) -> Chart:
    samples = probes.samples
    plots = []
    for step, name, colour in (
        (Step.PREFILL_BURST, f"{probes.concurrency.burst_tokens:,} tokens", BLUE),
        (Step.DECODE_BURST, "tiny prompts, longer answers", ORANGE),
    ):
        bursts = samples.groups(step)
        if not bursts:
            continue
        pairs = [(len(burst), recorded_wait_ms(record)) for burst in bursts for record in burst]
        sizes, waits_ms = zip(*pairs, strict=True)
        distinct = sorted(set(sizes))
        means_ms = [statistics.fmean(ms for size, ms in pairs if size == each) for each in distinct]
        plots.append(Plot(f"{name}, mean", Mark.LINE, colour, distinct, means_ms, in_legend=False))
        plots.append(Plot(name, Mark.DOTS, colour, sizes, waits_ms))
    caption = "Each dot is one of the requests sent together, as measured. The line is their mean."
    return Chart("Concurrency", caption, "requests at once", plots, _WAIT, Axis.DOUBLING)


def _by_cache(probes: Probed) -> Chart:
    cache = probes.cache
    plots = []
    for name, records, colour in (
        ("never seen", cache.primes, GREY),
        ("repeat, missed", cache.misses, ORANGE),
        ("repeat, cached", cache.hits, GREEN),
    ):
        if records:
            median_ms = statistics.median(map(recorded_wait_ms, records))
            plots.append(Plot(name, Mark.DURATION_BARS, colour, [name], [median_ms], False))
    caption = ""
    if plots:
        caption = (
            f"The median measured for a prompt of {cache.input_tokens:,} tokens, of which "
            f"{cache.prefix_tokens:,} repeat."
        )
    return Chart("Cached against uncached", caption, "", plots, _WAIT)
