"""Every request, with its tokens and the reason for its wait.

A turn is judged by its own evidence and by the requests before it, so that later records seldom
change it. Where the findings have a verdict on it, the turn gives that one.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from ttft.diagnose.calls import as_calls
from ttft.diagnose.causes import retries
from ttft.diagnose.thresholds import MIN_GAIN_MS, TELLING_SHARE, TEMPLATE_TOKENS
from ttft.diagnose.traffic.keeping import Assumptions, keep_books
from ttft.diagnose.traffic.misses import Miss
from ttft.diagnose.turns.booked import Booked, booked_by_row
from ttft.diagnose.turns.kinds import place
from ttft.diagnose.turns.pace import Pace
from ttft.diagnose.turns.reason import Reason, described
from ttft.diagnose.turns.recomputed import why_changed, why_cut, why_lost
from ttft.diagnose.turns.requests import ListedRequest, listed_requests
from ttft.diagnose.turns.tokens import split_tokens
from ttft.diagnose.turns.turn import ExplainedTurn, RequestKind
from ttft.diagnose.turns.waits import computed_tokens, queue_reason, rest_reason, timed_reasons
from ttft.inputs.sources import Loaded
from ttft.record.record import FailureKind

_REMEMBERED_REQUESTS = 256  # Of each host, as those that may have evicted or delayed another.
_MOSTLY_NEW_SHARE = 0.75


@dataclass(slots=True)
class _Host:
    recent: deque[ListedRequest] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_REQUESTS))
    paces: defaultdict[str | None, Pace] = field(default_factory=lambda: defaultdict(Pace))


def explain_turns(loaded: Loaded, assumptions: Assumptions | None = None) -> list[ExplainedTurn]:
    """One for each request, in the order sent."""
    return list(turns_by_row(loaded, assumptions).values())


def turns_by_row(loaded: Loaded, assumptions: Assumptions | None) -> dict[int, ExplainedTurn]:
    """By each request's place in the files, and in the order sent."""
    assumptions = assumptions or Assumptions()
    as_calls(loaded)
    table = loaded.table
    timed = table.where(table.ok & ~np.isnan(table["ttft_ms"]))
    books = booked_by_row(keep_books(timed, loaded, assumptions)) if len(timed) else {}
    requests = listed_requests(table)
    place(requests, keeps_numbers=loaded.is_window)
    hosts: defaultdict[str | None, _Host] = defaultdict(_Host)
    for request in requests:
        host = hosts[request.host]
        _explain(request, books.get(request.row), host, assumptions.target_ms)
        if request.is_answered or request.turn.failure == FailureKind.ABANDONED:
            host.recent.append(request)
    _note_second_tries(requests)
    _name_clients([each.turn for each in requests])
    return {each.row: each.turn for each in requests}


def _explain(request: ListedRequest, booked: Booked | None, host: _Host, target_ms: float) -> None:
    turn, pace = request.turn, host.paces[request.model]
    split_tokens(request, booked, pace)
    compared = request.repeats or request.previous or request.earlier
    turn.compared_with = compared.turn.id if compared else None
    if booked is None:
        _explain_unanswered(request, host)
        return
    reasons = _reasons(request, booked, host, target_ms)
    reasons.sort(key=lambda reason: -reason.cost_ms)
    if reasons:
        turn.cause, turn.where = reasons[0].cause, reasons[0].where
        others = [each.why for each in reasons if each.cause != turn.cause]
        turn.why = "; ".join([reasons[0].why, *others[:1]])
    for reason in reasons:
        turn.waited_for = turn.waited_for or reason.waited_for
        turn.evicted_by = turn.evicted_by or reason.evicted_by
    if turn.cached_tokens is not None or math.isnan(request.shared_share):
        took_ms = min(booked.server_ms, request.prefill_ms)
        is_mostly_new = (turn.new_tokens or 0) > _MOSTLY_NEW_SHARE * request.tokens
        pace.learn(took_ms, computed_tokens(request), is_mostly_new)


def _reasons(request: ListedRequest, booked: Booked, host: _Host, target_ms: float) -> list[Reason]:
    turn, pace = request.turn, host.paces[request.model]
    wait_ms, work_ms = turn.wait_ms or 0.0, booked.server_ms
    timed: list[Reason] = []
    if wait_ms > target_ms:
        timed += timed_reasons(request, booked)
        ahead = [other for other in host.recent if other.ended_at > request.due_at]
        if queued := queue_reason(request, booked, pace, ahead):
            timed.append(queued)
            work_ms = max(work_ms - queued.cost_ms, 0)
    least_ms = max(MIN_GAIN_MS, TELLING_SHARE * wait_ms)
    reasons = [each for each in timed if each.cost_ms >= least_ms]
    left_ms = min(max(wait_ms - sum(each.cost_ms for each in timed), 0), work_ms)

    if turn.recomputed_tokens:
        again = _why_recomputed(request, booked, host)
        prefill_ms = min(left_ms, request.prefill_ms)
        again[0].cost_ms = prefill_ms * turn.recomputed_tokens / computed_tokens(request)
        left_ms -= again[0].cost_ms
        reasons += again
    if booked.was_cut:
        cut = why_cut(request)
        return [Reason(cut.cause, cut.why, math.inf), *reasons]  # It spoils the answer.
    if wait_ms > target_ms and left_ms >= least_ms:
        rest = rest_reason(request, booked, pace, left_ms, target_ms)
        # Waste can be cured, and so comes ahead of new tokens even if those took longer.
        if rest and reasons:
            rest.cost_ms = 0.0
        reasons += [rest] if rest else []
    return reasons


def _why_recomputed(request: ListedRequest, booked: Booked, host: _Host) -> list[Reason]:
    """The greater part first, if the prompt changed and its unchanged start was lost too."""
    since = request.due_at - request.shared_age_s
    between = [
        other
        for other in host.recent
        if other.due_at > since
        and other not in (request.earlier, request.previous)
        and other.model == request.model
        and not other.first_at > request.first_at
    ]
    lost = why_lost(request, booked, between)
    if not request.stranded_share:
        is_variant = request.broke_at and booked.miss is Miss.EVICTED
        return [why_changed(request) if is_variant else lost]
    if booked.missed <= TEMPLATE_TOKENS:
        return [why_changed(request)]
    if booked.miss is Miss.EVICTED or 2 * booked.missed < (request.turn.recomputed_tokens or 0):
        return [why_changed(request), lost]
    return [lost, why_changed(request)]


def _explain_unanswered(request: ListedRequest, host: _Host) -> None:
    """A failure is no cause of a wait, so it has words alone."""
    turn = request.turn
    if turn.failure == FailureKind.ABANDONED:
        turn.why = "the client gave up waiting"
        ahead = (other for other in host.recent if other.ended_at > request.ended_at)
        if blocker := next(ahead, None):
            turn.why += f", while the server had {described(blocker, request)}"
    elif turn.failure:
        sequel = ", and was sent again" if request.was_tried_again else ""
        turn.why = f"failed ({turn.failure}){sequel}"
    else:
        turn.why = "ended with no first token and no error"


def _note_second_tries(requests: list[ListedRequest]) -> None:
    """A turn with no answer leaves its number to the next, which would puzzle without a word."""
    failed: set[tuple[int | None, int | None]] = set()
    for request in requests:
        turn = request.turn
        if turn.kind is RequestKind.SIDE or turn.turn is None:
            continue
        place = (turn.conversation, turn.turn)
        is_told = turn.cause == retries.CAUSE.name
        if place in failed and not is_told:
            note = f"turn {turn.turn} again, as its last try got no answer"
            turn.why = f"{turn.why}; {note}" if turn.why else note
        if request.is_answered:
            failed.discard(place)
        else:
            failed.add(place)


def _name_clients(turns: list[ExplainedTurn]) -> None:
    """Some clients name themselves only in their side requests."""
    if len(names := {turn.client for turn in turns} - {None}) == 1:
        (name,) = names
        for turn in turns:
            turn.client = name
