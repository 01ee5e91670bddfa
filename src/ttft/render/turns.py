"""Turns as a table, and as one line each."""

from collections.abc import Sequence

from ttft.diagnose.fix_commands import NO_FIX_COMMANDS, FixCommands
from ttft.diagnose.turns.settings import client_settings
from ttft.diagnose.turns.turn import ExplainedTurn, RequestKind
from ttft.diagnose.verdicts.turns import TurnsDiagnosis
from ttft.render.blocks import Block, Grid, Report, Section, Text, Tone
from ttft.render.mend_words import turn_words
from ttft.render.traffic import traffic_report
from ttft.servers.remedy import in_words
from ttft.units import counted, duration

_COLUMNS = ("turn", "wait", "prompt", "new", "recomputed")
_LINE = "{:<9} {:>7} {:>8} {:>8} {:>10}  {}"
TURN_HEADER = _LINE.format(*_COLUMNS, "").rstrip()
_ID_CHARACTERS = 16


def turn_label(turn: ExplainedTurn) -> str:
    """Such as 2.7, for turn 7 of conversation 2."""
    if turn.kind is RequestKind.SIDE:
        return "side"
    if turn.turn is None:
        return turn.id[:_ID_CHARACTERS]
    mark = "*" if turn.kind is RequestKind.BRANCH else ""
    return f"{turn.conversation}.{turn.turn}{mark}"


def turn_line(turn: ExplainedTurn) -> str:
    """It goes under `TURN_HEADER`."""
    line = _LINE.format(*turn_cells(turn)).rstrip()
    return "".join(char if char.isprintable() else " " for char in line)


def turn_cells(turn: ExplainedTurn) -> list[str]:
    def split(tokens: int | None) -> str:
        if tokens is None:
            return "-"
        return f"~{tokens:,}" if turn.is_estimate else f"{tokens:,}"

    of_mends = turn_words(turn.mends, turn.warming_tokens, turn.is_estimate)
    return [
        turn_label(turn),
        "-" if turn.wait_ms is None else duration(turn.wait_ms),
        "-" if turn.input_tokens is None else f"{turn.input_tokens:,}",
        split(turn.new_tokens),
        split(turn.recomputed_tokens),
        "; ".join(filter(None, [turn.why, *of_mends])),
    ]


def turns_section(turns: Sequence[ExplainedTurn]) -> Section:
    table = Grid((*_COLUMNS, ""), [turn_cells(turn) for turn in turns], "turns", ends_in_words=True)
    blocks: list[Block] = [table]
    if legend := legend_of(turns):
        blocks.append(Text(legend, Tone.MUTED))
    blocks += map(Text, client_advice(turns))
    return Section("Turn by turn", blocks)


def client_advice(turns: Sequence[ExplainedTurn]) -> list[str]:
    return [
        f"The client is {client}. {in_words(remedies)}".rstrip()
        for client, remedies in client_settings(turns).items()
    ]


def legend_of(turns: Sequence[ExplainedTurn]) -> str:
    kinds = {turn.kind for turn in turns}
    notes = []
    if kinds & {RequestKind.TURN, RequestKind.BRANCH}:
        notes.append("1.2 is conversation 1, turn 2.")
    if RequestKind.BRANCH in kinds:
        notes.append("* marks a branch: an edit or a regeneration.")
    if RequestKind.SIDE in kinds:
        notes.append("A side request is the client's own: a title, a summary or a delegated task.")
    if any(turn.is_estimate and turn.new_tokens is not None for turn in turns):
        notes.append("~ marks an estimate, where the server did not say what it had cached.")
    if RequestKind.UNKNOWN in kinds:
        notes.append(
            "Requests that are shown by id have no fingerprints of their whole prompts, so their "
            "conversations are unknown."
        )
    return " ".join(notes)


def turns_report(
    diagnosis: TurnsDiagnosis, source: str, fix: FixCommands = NO_FIX_COMMANDS
) -> Report:
    """The table comes after the headline, and before the findings."""
    section = turns_section(diagnosis.turns)
    if diagnosis.traffic is None:
        subject = counted(len(diagnosis.turns), "request")
        return Report(f"ttft diagnose {source}", subject, [section], diagnosis.warnings)
    report = traffic_report(diagnosis.traffic, source, fix)
    headline, *rest = report.blocks
    report.blocks = [headline, section, *rest]
    return report
