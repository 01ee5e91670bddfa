"""The conversations in files of requests, drawn for a page that has no proxy to ask."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.turns.explain import explain_turns
from ttft.diagnose.turns.turn import ExplainedTurn
from ttft.inputs.sources import Loaded, own_records
from ttft.render.blocks import Block, Detail, Text, Tone
from ttft.render.conversations import KnownPrompt, chosen_blocks, conversations_section
from ttft.servers.describing import readable_segments

MAX_EXPLAINED_REQUESTS = 10_000
MAX_DRAWN_REQUESTS = 2000
MAX_DIFFERENCES = 300  # Each is stored in the page.
_NOT_KEPT = "For the changed lines, record with `--keep-prompts`."
_NOT_STORED = (
    f"This page holds the differences of {MAX_DIFFERENCES} turns: those with a cause first, and "
    "then the slowest."
)


def saved_conversations(
    paths: Sequence[Path], loaded: Loaded, assumptions: Assumptions
) -> list[Block]:
    """Nothing, if no record has fingerprints. The files are read again, for the prompts."""
    table = loaded.table
    if np.isnan(table["conversation"]).all():
        return []
    latest = table.where(np.arange(len(table))[-MAX_EXPLAINED_REQUESTS:])
    window = replace(loaded, table=latest, warnings=[], is_window=len(latest) < len(table))
    explained = explain_turns(window, assumptions)
    turns = explained[-MAX_DRAWN_REQUESTS:]
    by_id = {turn.id: turn for turn in explained}
    comparable = [turn for turn in turns if turn.compared_with]
    comparable.sort(key=lambda turn: (turn.cause is None, -(turn.wait_ms or 0)))
    stored = {turn.id: turn.compared_with for turn in comparable[:MAX_DIFFERENCES]}
    prompts = _prompts(paths, {*stored, *stored.values()})

    def when_chosen(turn: ExplainedTurn) -> list[Block]:
        if turn.compared_with is None:
            return chosen_blocks(turn, None, None, _NOT_KEPT)
        if turn.id not in stored:
            return [Text(_NOT_STORED, Tone.MUTED)]
        old, new = prompts.get(turn.compared_with), prompts.get(turn.id)
        both = (old, new) if old and new else None
        return chosen_blocks(turn, by_id.get(turn.compared_with), both, _NOT_KEPT)

    return [Detail([conversations_section(turns, len(table), when_chosen)])]


def _prompts(paths: Sequence[Path], ids: set[str | None]) -> dict[str, KnownPrompt | None]:
    """None for an id that several requests have, as its prompt could be any of theirs."""
    prompts: dict[str, KnownPrompt | None] = {}
    texts: dict[str, str] = {}  # Each once, as every turn repeats the one before.
    for record in own_records(paths) if ids else ():
        if record.id in prompts:
            prompts[record.id] = None
        elif record.id in ids and record.body:
            segments = [
                each._replace(text=texts.setdefault(each.text, each.text))
                for each in readable_segments(record.body)
            ]
            prompts[record.id] = KnownPrompt(record.fingerprints, segments)
        elif record.id in ids:
            prompts[record.id] = KnownPrompt(record.fingerprints)
    return prompts
