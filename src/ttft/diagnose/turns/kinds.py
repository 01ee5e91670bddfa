"""Telling conversations, side requests and branches apart, with none of their text."""

import math
from bisect import bisect_left
from collections import defaultdict

from ttft.diagnose.turns.requests import ListedRequest
from ttft.diagnose.turns.turn import RequestKind
from ttft.record.lineage import is_alike_in_size
from ttft.servers.clients import client_named

_BESIDE_S = 120  # A client makes its side requests this near to a turn.
_LOOKED_AT_TURNS = 4  # On each side of it.
_SMALL_SHARE = 0.5
_BARE_BYTES = 400
_FEW_TOKENS = 64  # Enough for a title, tags or a query.
_HANDOVER_S = 5  # An agent starts a delegated task, and takes up its result, this soon.

Talk = list[ListedRequest]


def place(requests: list[ListedRequest], keeps_numbers: bool) -> None:
    """Give each its conversation, turn and kind."""
    talks = _talks(requests, keeps_numbers)
    for talk in talks:
        _mark_forks(talk)
    answered = [[each for each in talk if not each.was_tried_again] for talk in talks]
    _mark_side_talks([talk for talk in answered if talk])
    for each in requests:
        if each.was_tried_again:
            each.turn.kind = RequestKind.RETRY
        elif each.turn.kind is RequestKind.SIDE and each.found_turn == 1:
            # It is a task of its own, to which all is new, whatever it has of other prompts.
            each.shared_share = each.stranded_share = 0.0


def _talks(requests: list[ListedRequest], keeps_numbers: bool) -> list[Talk]:
    """Numbered in the order in which they were written, which later records can't change."""
    talks: defaultdict[tuple[float, float], Talk] = defaultdict(list)
    for each in requests:
        if not math.isnan(each.found_conversation):
            file_start = each.row - each.found_row  # Each file counts its conversations from 1.
            talks[file_start, each.found_conversation].append(each)
    in_order = sorted(talks.values(), key=lambda talk: min(each.row for each in talk))
    for number, talk in enumerate(in_order, 1):
        for each in talk:
            each.turn.conversation = int(each.found_conversation) if keeps_numbers else number
            each.turn.turn = int(each.found_turn)
            each.turn.kind = RequestKind.TURN
    return in_order


def _mark_forks(talk: Talk) -> None:
    """Requests that go on from a turn which has another sequel, or that nothing goes on from."""
    continued = {each.previous for each in talk}
    asides: defaultdict[float, Talk] = defaultdict(list)
    for each in talk:
        if not each.previous or each.repeats or each in continued or not each.is_answered:
            continue
        if each.previous.has_tools and not each.has_tools:  # As for a summary.
            each.turn.kind = RequestKind.SIDE
        elif not math.isnan(each.ending_key):
            asides[each.ending_key].append(each)
    # One long instruction after several turns, with no sequel: as for suggested questions.
    for alike in asides.values():
        for each in alike if len(alike) > 1 else ():
            each.turn.kind = RequestKind.SIDE

    answered_after: set[ListedRequest] = set()
    for each in talk:
        if each.turn.kind is RequestKind.SIDE:
            continue
        if each.repeats or each.previous in answered_after:
            each.turn.kind = RequestKind.BRANCH
        if each.previous and each.is_answered:
            answered_after.add(each.previous)


def _mark_side_talks(talks: list[Talk]) -> None:
    turns = [
        each
        for talk in talks
        for each in talk
        if (len(talk) > 1 or each.has_tools) and each.turn.kind is not RequestKind.SIDE
    ]
    turns.sort(key=lambda each: each.due_at)
    due_at = [each.due_at for each in turns]
    sequels = {each.previous: each for each in reversed(turns)}
    sizes = {talk[0].turn.conversation: len(talk) for talk in talks}
    for talk in talks:
        first = talk[0]
        client = client_named(first.turn.client)
        if client and client.gives_tools and len(talk) == 1 and not first.has_tools:
            first.turn.kind = RequestKind.SIDE
            continue
        at = bisect_left(due_at, first.due_at)
        for main in turns[max(at - _LOOKED_AT_TURNS, 0) : at + _LOOKED_AT_TURNS]:
            if main.turn.conversation == first.turn.conversation or not _is_apart(first, main):
                continue
            is_aside = len(talk) == 1 and _is_aside(first, main)
            is_lone_pair = sizes[main.turn.conversation] == 1 and first.has_tools
            if (is_aside and not is_lone_pair) or _is_delegated(talk, main, sequels.get(main)):
                for each in talk:
                    each.turn.kind = RequestKind.SIDE
                break


def _is_apart(first: ListedRequest, main: ListedRequest) -> bool:
    """It may be of the same client, but has instructions of its own."""
    clients = {first.turn.client, main.turn.client} - {None}
    is_alike = is_alike_in_size(first.opening_bytes, main.opening_bytes)
    is_streamed_alike = first.is_buffered == main.is_buffered or not (
        first.is_answered and main.is_answered
    )
    is_asked_alike = is_streamed_alike and first.has_tools == main.has_tools
    return len(clients) <= 1 and not (is_alike and is_asked_alike)


def _is_aside(lone: ListedRequest, main: ListedRequest) -> bool:
    if lone.due_at > main.ended_at + _BESIDE_S or main.due_at > lone.ended_at + _BESIDE_S:
        return False
    is_main_streamed = main.is_answered and not main.is_buffered
    if (main.has_tools and not lone.has_tools) or (lone.is_buffered and is_main_streamed):
        return True
    # Asked just as a turn is, it may be a person's new chat. A client's own follows a turn sooner
    # than anyone types, has next to no instructions, and wants a few words.
    is_at_once = main.due_at - _HANDOVER_S < lone.due_at < main.ended_at + _HANDOVER_S
    is_bare = lone.opening_bytes < min(_BARE_BYTES, _SMALL_SHARE * main.opening_bytes)
    return is_at_once and is_bare and not lone.has_tools and not lone.output_tokens > _FEW_TOKENS


def _is_delegated(talk: Talk, main: ListedRequest, sequel: ListedRequest | None) -> bool:
    """An agent's turn ends, the whole task runs, and the agent goes on with a tool's result."""
    if sequel is None or not (main.has_tools and sequel.brings_result):
        return False
    began_after_s = talk[0].due_at - main.first_at
    is_begun = began_after_s >= 0 and talk[0].due_at - main.ended_at < _HANDOVER_S
    return is_begun and talk[-1].due_at < sequel.due_at
