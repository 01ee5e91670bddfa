"""The report on one estimate, or on several side by side."""

import itertools

from ttft.diagnose.ledger import Origin, Phase
from ttft.predict.estimate import Prediction
from ttft.render.blocks import (
    Bar,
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
from ttft.render.charts import PALETTE, Axis, Chart, Mark, Plot
from ttft.render.parts import waterfall_of
from ttft.units import counted, duration

# The fields in which estimates may differ, and how each reads.
_FORMS = {
    "model": "{}",
    "precision": "{}",
    "hardware": "{}",
    "tensor_parallel": "×{}",
    "engine": "{}",
    "input_tokens": "{:,} in",
}
_LABELS_A_WARNING = 4


def estimate_report(estimates: list[Prediction]) -> Report:
    varying = [name for name in _FORMS if len({getattr(each, name) for each in estimates}) > 1]
    best = min(estimates, key=lambda each: (each.fits is False, each.ttft_ms))
    low, high = map(duration, best.ttft_range_ms)
    claim = (
        f"first token takes about {duration(best.ttft_ms)} ({low} to {high}), "
        f"bound by {best.bound_by}."
    )
    table = _table(estimates, varying)
    blocks: list[Block]
    if len(estimates) > 1:
        note = Text("Fit is how many such sequences the memory holds.", Tone.MUTED)
        blocks = [
            Headline(f"At best ({_label(best, varying)}) the {claim}"),
            Section("", [table, note]),
            Charts(lambda: [_chart(estimates, varying)]),
        ]
    else:
        phases = [Phase(name, ms, Origin.INFERRED) for name, ms in best.breakdown_ms.items()]
        blocks = [
            Headline(f"The {claim}"),
            Section("Where the wait goes", [waterfall_of(phases)]),
            Section("", [*_details(best), Detail([table])]),
        ]
    return Report("ttft estimate", _subject(best, varying), blocks, _warnings(estimates, varying))


def _label(estimate: Prediction, names: list[str], separator: str = " ") -> str:
    values = ((name, getattr(estimate, name)) for name in names)
    return separator.join(_FORMS[name].format(value) for name, value in values if value)


def _subject(estimate: Prediction, varying: list[str]) -> str:
    shared = [name for name in _FORMS if name not in varying]
    if "tensor_parallel" in shared and estimate.tensor_parallel == 1:
        shared.remove("tensor_parallel")
    parts = (_label(estimate, shared, ", "), f"{estimate.output_tokens:,} out")
    return ", ".join(filter(None, parts))


def _table(estimates: list[Prediction], varying: list[str]) -> Grid:
    most_ms = max(each.ttft_ms for each in estimates)
    rows: list[list[Cell]] = [
        [
            _label(each, varying),
            duration(each.ttft_ms),
            Bar(each.ttft_ms / most_ms),
            duration(each.itl_ms),
            duration(each.total_ms),
            _room(each),
        ]
        for each in estimates
    ]
    return Grid(["", "TTFT", "", "a token", "in all", "fit"], rows)


def _room(estimate: Prediction) -> str:
    if estimate.memory is None or estimate.memory.sequences is None:
        return "-"
    if estimate.fits:
        return f"{estimate.memory.sequences:,}"
    return "in part" if estimate.memory.sequences else "no"


def _details(estimate: Prediction) -> list[Text]:
    lines = [
        f"Tokens then come every {duration(estimate.itl_ms)}, bound by {estimate.itl_bound_by}, "
        f"and all {estimate.output_tokens:,} take {duration(estimate.total_ms)}."
    ]
    if memory := estimate.memory:
        sequences = counted(memory.sequences or 0, "sequence")
        room = f"room for {sequences}" if estimate.fits else "it does not fit"
        lines.append(
            f"Of {memory.usable_gb:,.1f} GB usable, the weights take {memory.weights_gb:,.1f} and "
            f"a sequence {memory.sequence_gb:,.2f}: {room}."
        )
    return [Text(line) for line in lines]


def _warnings(estimates: list[Prediction], varying: list[str]) -> list[str]:
    """Each is given once, and names its estimates unless it holds for all."""
    labels_by_text: dict[str, list[str]] = {}
    for each in estimates:
        for text in each.warnings:
            labels_by_text.setdefault(text, []).append(_label(each, varying))
    warnings = []
    for text, labels in labels_by_text.items():
        named = ", ".join(labels[:_LABELS_A_WARNING])
        if len(labels) > _LABELS_A_WARNING:
            named += ", ..."
        warnings.append(text if len(labels) == len(estimates) else f"{named}: {text}")
    return warnings


def _chart(estimates: list[Prediction], varying: list[str]) -> Chart:
    by_length = "input_tokens" in varying
    others = [name for name in varying if name != "input_tokens"]
    by_name: dict[str, list[Prediction]] = {}
    for each in sorted(estimates, key=lambda each: each.input_tokens):
        by_name.setdefault(_label(each, others) or "TTFT", []).append(each)
    plots = [
        Plot(
            name=name,
            mark=Mark.JOINED_DOTS,
            colour=colour,
            xs=[each.input_tokens if by_length else name for each in own],
            ys=[each.ttft_ms for each in own],
            ranges=[each.ttft_range_ms for each in own],
            in_legend=by_length,
        )
        for (name, own), colour in zip(by_name.items(), itertools.cycle(PALETTE))
    ]
    caption = "Bars show the range in which nine of ten published figures fell."
    if by_length:
        return Chart("TTFT", caption, "prompt tokens", plots, x_axis=Axis.LOG, y_axis=Axis.LOG)
    return Chart("TTFT", caption, "", plots)
