"""What the mends spared and what warming cost, or what they would do to a log's requests."""

from collections.abc import Sequence

from ttft.diagnose.prompts.mending import MendGain
from ttft.mend.names import Mend
from ttft.mend.totals import MendTotals
from ttft.render.blocks import Block, ChangedLines, Grid, Section, Text, Tone
from ttft.render.mend_words import NOTHING_MENDED, warming_sentence
from ttft.units import counted, duration


def mends_section(totals: MendTotals, were_on: bool) -> list[Block]:
    """Nothing for traffic that went through no mend."""
    blocks: list[Block] = []
    if totals.mends:
        rows = [
            [each.name, f"{each.requests:,}", f"{each.spared_tokens:,}"]
            for each in sorted(totals.mends, key=lambda each: -each.spared_tokens)
        ]
        blocks.append(Grid(("mend", "requests", "tokens spared"), rows, "mends"))
    elif were_on:
        blocks.append(Text(NOTHING_MENDED))
    if totals.warming.requests:
        blocks.append(Text(warming_sentence(totals.warming)))
    return [Section("Mends", blocks)] if blocks else []


def trial_section(gains: Sequence[MendGain], requests: int) -> Section:
    blocks: list[Block] = []
    for gain in gains:
        share = f"{gain.requests:,} of {counted(requests, 'request')}"
        if gain.spared_tokens:
            text = (
                f"{gain.name} would spare {counted(gain.spared_tokens, 'token')} in {share}, and "
                f"save {duration(gain.gain_ms)} a request."
            )
            if gain.name == Mend.STEADY_OPTIONS:
                text += " That is prefill alone, without the loads of the model that it spares."
            blocks.append(Text(text, Tone.STRONG))
        else:
            text = f"{gain.name} would act on {share}. The trial shows no gain from it alone."
            blocks.append(Text(text))
        if gain.changes:
            blocks.append(Text(f"It first rewrites the request on line {gain.line}:", Tone.MUTED))
            blocks.append(ChangedLines(gain.changes))
    if not gains:
        blocks.append(Text("No mend would rewrite any of these requests."))
    note = "side-requests and warm-ahead rewrite nothing, and only a real server shows their gain."
    return Section("With --mend", [*blocks, Text(note, Tone.MUTED)])
