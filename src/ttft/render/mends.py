"""What the mends would do to a log's requests."""

from collections.abc import Sequence

from ttft.diagnose.prompts.mending import MendGain
from ttft.render.blocks import Block, Commands, Section, Text, Tone
from ttft.units import counted, duration


def trial_section(gains: Sequence[MendGain], requests: int) -> Section:
    blocks: list[Block] = []
    for gain in gains:
        text = (
            f"{gain.name} would spare {counted(gain.spared_tokens, 'token')} in {gain.requests:,} "
            f"of {counted(requests, 'request')}, which saves {duration(gain.gain_ms)} a request."
        )
        blocks.append(Text(text, Tone.STRONG))
        if gain.changes:
            blocks += [Text(f"It would first rewrite line {gain.line}:"), Commands(gain.changes)]
    if not gains:
        blocks.append(Text("No mend would rewrite any of these requests."))
    note = "side-requests and warm-ahead rewrite nothing, and only a real server shows their gain."
    return Section("With --mend", [*blocks, Text(note, Tone.MUTED)])
