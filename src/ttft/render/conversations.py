"""Conversations as a page draws them: a bar for each turn, and what choosing one shows."""

import contextlib
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

from ttft.apis.segments import Segment
from ttft.diagnose.prompts.difference import fingerprint_difference, text_difference
from ttft.diagnose.turns.settings import client_settings
from ttft.diagnose.turns.turn import ExplainedTurn, RequestKind
from ttft.mend.showing import BeforeAndAfter
from ttft.record.record import Fingerprint
from ttft.render.blocks import (
    Block,
    Conversations,
    DrawnConversation,
    Section,
    Text,
    Tone,
    TurnBar,
    TurnBatch,
)
from ttft.render.difference import difference_block
from ttft.render.turns import client_advice, legend_of, turn_cells
from ttft.units import counted

MAX_CONVERSATIONS = 100
MAX_SINGLE_REQUESTS = 100
_UNFOLDED_CONVERSATIONS = 5
_FEW_OPENINGS = 3  # With more conversations of one request, they are listed together.
_TURNS_A_BATCH = 10
_MOST_IN_A_BATCH = 20  # With its side requests.
_UNFOLDED_BATCHES_LIVE = 2
_UNFOLDED_BATCHES_SAVED = 5
_GOING_ON_S = 300.0  # Conversations this recent keep their order, whichever spoke last.

WhenChosen = Callable[[ExplainedTurn], list[Block]]


class KnownPrompt(NamedTuple):
    fingerprints: Sequence[Fingerprint]
    segments: Sequence[Segment] | None = None
    secrets: Sequence[str] = ()
    mended: BeforeAndAfter | None = None


def conversations_section(
    turns: Sequence[ExplainedTurn], requests: int, when_chosen: WhenChosen | None = None
) -> Section:
    """Without `when_chosen` it is for a live page, which fetches that, and has the newest first."""
    by_conversation = _by_conversation(turns)
    singles = by_conversation.pop(None, [])
    groups = sorted(by_conversation.items(), key=lambda pair: -_at(pair[1][-1]))
    groups = groups[:MAX_CONVERSATIONS]
    if when_chosen:
        groups.sort(key=lambda pair: _at(pair[1][0]))
    else:
        lately_s = _at(turns[-1]) - _GOING_ON_S
        groups.sort(key=lambda pair: (-min(_at(pair[1][-1]), lately_s), -_at(pair[1][0])))
    drawn = [
        _drawn(f"Conversation {number}", own, when_chosen, place >= _UNFOLDED_CONVERSATIONS)
        for place, (number, own) in enumerate(groups)
    ]
    if singles := singles[-MAX_SINGLE_REQUESTS:]:
        drawn.append(_drawn("Single requests", singles, when_chosen, is_folded=False))
    blocks: list[Block] = [Conversations(drawn)]
    if legend := legend_of(turns):
        blocks.append(Text(legend, Tone.MUTED))
    if left_out := requests - len(singles) - sum(len(own) for _, own in groups):
        text = f"Not drawn: {counted(left_out, 'older request')}. `ttft diagnose --turns` has all."
        blocks.append(Text(text, Tone.MUTED))
    return Section("Conversations", blocks)


def _at(turn: ExplainedTurn) -> float:
    return turn.due_at or 0.0


def _by_conversation(turns: Sequence[ExplainedTurn]) -> dict[int | None, list[ExplainedTurn]]:
    """A side request is drawn beside its client's nearest turn, whose cache it may have taken."""
    of_client: defaultdict[str | None, list[ExplainedTurn]] = defaultdict(list)
    for turn in turns:
        if turn.kind is not RequestKind.SIDE:
            of_client[turn.client].append(turn)
    groups: defaultdict[int | None, list[ExplainedTurn]] = defaultdict(list)
    for turn in turns:
        host = turn
        if turn.kind is RequestKind.SIDE and (own := of_client[turn.client]):
            after = bisect(own, _at(turn), key=_at)
            around = own[max(after - 1, 0) : after + 1]
            host = min(around, key=lambda each: abs(_at(each) - _at(turn)))
        groups[None if host.kind is RequestKind.SIDE else host.conversation].append(turn)
    lone = [number for number, own in groups.items() if number is not None and len(own) == 1]
    if len(lone) > _FEW_OPENINGS:
        singles = groups[None] + [groups.pop(number)[0] for number in lone]
        groups[None] = sorted(singles, key=_at)
    return groups


def _drawn(
    title: str, turns: list[ExplainedTurn], when_chosen: WhenChosen | None, is_folded: bool
) -> DrawnConversation:
    batches = [
        TurnBatch(str(number), [_bar(turn, when_chosen) for turn in own], is_folded=True)
        for number, own in _batches(turns).items()
    ]
    if not when_chosen:
        batches.reverse()
        for batch in batches:
            batch.bars.reverse()
    for batch in batches[: _UNFOLDED_BATCHES_SAVED if when_chosen else _UNFOLDED_BATCHES_LIVE]:
        batch.is_folded = False
    bars = [bar for batch in batches for bar in batch.bars]
    return DrawnConversation(
        key=title,
        title=title,
        note=_note(turns),
        advice=client_advice(turns) if any(client_settings(turns).values()) else [],
        most_tokens=max(1, *(sum(bar.tokens.values()) for bar in bars)),
        longest_ms=max(1.0, *(bar.wait_ms for bar in bars)),
        batches=batches,
        is_folded=is_folded,
    )


def _batches(turns: list[ExplainedTurn]) -> dict[int, list[ExplainedTurn]]:
    """By the number of the turn, so that none changes its batch as older ones are forgotten."""
    batches: defaultdict[int, list[ExplainedTurn]] = defaultdict(list)
    number = 0
    for turn in turns:
        if turn.kind is not RequestKind.SIDE and turn.turn:
            number = max(number, (turn.turn - 1) // _TURNS_A_BATCH)
        if len(batches[number]) >= _MOST_IN_A_BATCH:
            number += 1
        batches[number].append(turn)
    return batches


def _note(turns: Sequence[ExplainedTurn]) -> str:
    sides = sum(turn.kind is RequestKind.SIDE for turn in turns)
    facts = list(dict.fromkeys(turn.client for turn in turns if turn.client))
    if sides < len(turns):
        facts.append(counted(len(turns) - sides, "turn"))
    if sides:
        facts.append(counted(sides, "side request"))
    if recomputed := sum(turn.recomputed_tokens or 0 for turn in turns):
        facts.append(f"{counted(recomputed, 'token')} recomputed")
    if spared := sum(each.spared_tokens for turn in turns for each in turn.mends):
        facts.append(f"{counted(spared, 'token')} spared by mends")
    return " · ".join(facts)


def _bar(turn: ExplainedTurn, when_chosen: WhenChosen | None) -> TurnBar:
    label, wait, *figures, reason = turn_cells(turn)
    tokens = {
        "cached": turn.cached_tokens or 0,
        "recomputed": turn.recomputed_tokens or 0,
        "new": turn.new_tokens or 0,
    }
    tokens["unsplit"] = max((turn.input_tokens or 0) - sum(tokens.values()), 0)
    tone = Tone.DOUBTFUL if turn.cause else Tone.MUTED
    return TurnBar(
        key=turn.id,
        label=label,
        kind=turn.kind.value,
        wait=wait,
        wait_ms=turn.wait_ms or 0.0,
        figures=figures,
        tokens=tokens,
        reason=reason,
        tone=Tone.BAD if turn.failure else tone,
        blocks=when_chosen(turn) if when_chosen else None,
    )


def chosen_blocks(
    turn: ExplainedTurn,
    compared: ExplainedTurn | None,
    prompts: tuple[KnownPrompt, KnownPrompt] | None,
    why_no_text: str,
) -> list[Block]:
    """`prompts` are the compared request's and the turn's own, if both are still known."""
    blocks: list[Block] = [Text(_facts(turn), Tone.MUTED)]
    if turn.compared_with is None:
        return [*blocks, Text("It continues no earlier request, so there is nothing to compare.")]
    if prompts is None:
        return [*blocks, Text("The prompt that it is compared with is not at hand.")]
    old, new = prompts
    heading = f"Compared with {compared.name if compared else 'an earlier request'}"
    if turn.mends and old.segments is not None and new.mended:
        heading += ", as the server got both"
    if old.segments is not None and new.segments is not None:
        stretches = text_difference(old.segments, new.segments, [*old.secrets, *new.secrets])
        blocks.append(Text(f"{heading}:"))
    else:
        stretches = fingerprint_difference(old.fingerprints, new.fingerprints)
        blocks.append(Text(f"{heading}, by fingerprints alone. {why_no_text}"))
    return [*blocks, difference_block(stretches)]


def mended_blocks(prompt: KnownPrompt, why_no_text: str) -> list[Block]:
    """Nothing for a request that a mend helped without rewriting it."""
    if prompt.segments is None:
        return [Text(f"What the mends changed can't be shown. {why_no_text}")]
    if prompt.mended is None:
        return []
    # Between the two ends stand the notes of earlier turns.
    stretches = text_difference(*prompt.mended, prompt.secrets, shows_ends=True)
    heading = "Before (-) and after (+) the mends:"
    return [Text(heading), difference_block(stretches, is_between_turns=False)]


def _facts(turn: ExplainedTurn) -> str:
    facts = [f"Request {turn.id}"]
    if turn.due_at:
        with contextlib.suppress(ValueError, OverflowError, OSError):  # A file may give any time.
            facts.append(f"sent at {datetime.fromtimestamp(turn.due_at).astimezone():%H:%M:%S %Z}")
    if turn.cached_tokens is not None:
        facts.append(f"{counted(turn.cached_tokens, 'token')} cached")
    if turn.is_estimate:
        facts.append("token counts are estimates")
    return " · ".join(facts)
