"""What to have an idle server compute, so that the next turn finds it cached.

Nothing is sent without a reason: a turn that computed the last answer again, a side request, a
cache that is about to expire, or a long opening that a small request has displaced.
"""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ttft.apis.api import Api
from ttft.apis.request import Body
from ttft.apis.segments import ASSISTANT, Segment
from ttft.apis.tokens import estimate_tokens
from ttft.mend.names import Mend
from ttft.mend.probation import IS_REFUSED, SPARES_NOTHING, Probation, rest_notice
from ttft.mend.work import Work, WorkGauge
from ttft.record.record import Mending
from ttft.schedule.replica import WORTH_SHARING_TOKENS, Outline

SETTLING_S = 0.1  # A client's side requests follow an answer sooner than this.
LEAST_ANSWER_TOKENS = 32
_LEAST_GAIN_MS = 50
_LEAST_USED_SHARE = 0.3  # Of what warming computed.
_LONG_OPENING_TOKENS = 1024
# A long opening returns to the cache after this pause. It is longer if a conversation is going on.
_AFTER_LONE_REQUEST_S, _AFTER_CONVERSATION_S = 1.0, 30.0
_REFRESHED_AT_SHARE = 0.8  # Of the time for which a cache is known to last.
_LEAST_LASTING_S = 5.0
_MOST_REFRESHES = 15
NEXT_QUESTION = "."  # Templates drop an answer's thinking only once a question follows it.
_THINKING = re.compile(r"^.*</think>", re.DOTALL)
# How clients send an answer back.
_ECHOES: tuple[Callable[[str], str], ...] = (
    str,
    str.strip,
    lambda answer: _THINKING.sub("", answer),
    lambda answer: _THINKING.sub("", answer).strip(),
)


@dataclass(eq=False)
class Learnt:
    """Of one caller's requests to one model."""

    lasts_s: float = math.inf  # A pause this long loses the cache.
    refresh_s: float = math.inf
    probation: Probation = field(default_factory=Probation)
    gauge: WorkGauge = field(default_factory=WorkGauge)
    recomputes_answers: bool = False
    is_evicted_by_side_requests: bool = False
    has_hit: bool = False
    # Otherwise the cache serves only a prompt that extends all of another, so none is made up.
    can_rewind: bool = True
    echo: Callable[[str], str] = str

    @classmethod
    def lasting(cls, lasts_s: float | None) -> "Learnt":
        return cls(lasts_s, _REFRESHED_AT_SHARE * lasts_s) if lasts_s else cls()


@dataclass(frozen=True)
class AnsweredTurn:
    """As it was sent on."""

    learnt: Learnt
    api: Api
    model: str | None
    body: Body
    segments: list[Segment]
    outline: Outline
    opening_tokens: float
    answer: str | None  # None if it called a tool, or was not read.
    work: Work
    arrived_s: float
    ended_s: float
    origin: object  # What the proxy needs to send the like of it.

    def real_tokens(self, estimated_tokens: float) -> float:
        return estimated_tokens * self.work.prompt_tokens / max(self.outline.tokens, 1)

    def shared_tokens(self, other: "AnsweredTurn") -> float:
        is_own = other.learnt is self.learnt
        return self.real_tokens(self.outline.shared_with(other.outline)) if is_own else 0.0


class Warming(NamedTuple):
    mend: Mend
    turn: AnsweredTurn
    after_idle_s: float
    is_refresh: bool = False

    @property
    def answer(self) -> str | None:
        turn = self.turn
        return turn.learnt.echo(turn.answer) if turn.answer and turn.learnt.can_rewind else None

    @property
    def answer_tokens(self) -> float:
        return self.turn.real_tokens(estimate_tokens(self.answer or ""))

    def body(self) -> Body:
        """Before it is capped at one token."""
        api, body = self.turn.api, self.turn.body
        items = body.get(api.prompt_field)
        if isinstance(items, str) and api.takes_bare_text:
            items = [api.user_message(items)]
        if not (self.answer and isinstance(items, list)):
            return body
        sequel = [api.assistant_message(self.answer), api.user_message(NEXT_QUESTION)]
        return {**body, api.prompt_field: [*items, *sequel]}


class _Warmed(NamedTuple):
    mend: Mend
    work: Work
    began_s: float
    ended_s: float


@dataclass
class _Kept:
    """A conversation that the server should hold, and what has happened since its turn."""

    turn: AnsweredTurn
    due: Warming | None = None
    warmed: _Warmed | None = None
    refreshes: int = 0
    is_disturbed: bool = False
    was_cut_short: bool = False  # So a later warming can't tell what there was to compute.


class WarmingPlan:
    """For one server. Only its latest conversation is kept warm, lest two evict each other."""

    def __init__(self, chosen: Collection[Mend], say: Callable[[str], None]) -> None:
        self._chosen, self._say = chosen, say
        self._kept: _Kept | None = None
        self._displaced: Warming | None = None

    def next_warming(self) -> Warming | None:
        if (kept := self._kept) is None:
            return None
        wanted = [kept.due, self._displaced, self._refresh(kept)]
        return next((each for each in wanted if each and self._is_on(each)), None)

    def on_turn(self, turn: AnsweredTurn) -> Mending | None:
        """Returns what warming spared it."""
        before, self._kept = self._kept, _Kept(turn)
        mending = None
        if before:
            mending = self._judge(before, turn) or _spared_by_refreshes(before, turn)
            _learn(before, turn)
            self._mind_opening(before.turn, turn)
        if turn.learnt.recomputes_answers and turn.answer:
            self._kept.due = Warming(Mend.WARM_AHEAD, turn, SETTLING_S)
        return mending

    def on_side_request(self) -> None:
        if kept := self._kept:
            kept.is_disturbed = True
            if self._is_on(again := Warming(Mend.SIDE_REQUESTS, kept.turn, SETTLING_S)):
                kept.due = again

    def on_other_request(self) -> None:
        if self._kept:
            self._kept.is_disturbed = True

    def on_cancelled(self) -> None:
        if self._kept:
            self._kept.was_cut_short = True

    def on_refused(self, warming: Warming) -> None:
        self._take(warming)
        self._fail(warming.mend, warming.turn, did_harm=True, why=IS_REFUSED)

    def on_warmed(self, warming: Warming, work: Work, began_s: float, ended_s: float) -> None:
        kept, learnt = self._take(warming), warming.turn.learnt
        was_lost = work.computed_tokens - warming.answer_tokens >= WORTH_SHARING_TOKENS
        if warming.is_refresh and was_lost:
            learnt.refresh_s = max(learnt.refresh_s, _LEAST_LASTING_S) / 2
        if warming.mend is Mend.SIDE_REQUESTS and not kept.was_cut_short:
            learnt.is_evicted_by_side_requests = was_lost
            if not was_lost:
                self._fail(warming.mend, warming.turn, did_harm=True, why="they evict nothing")
        is_for_answer = warming.mend is Mend.SIDE_REQUESTS and not was_lost
        mend = Mend.WARM_AHEAD if is_for_answer and learnt.recomputes_answers else warming.mend
        done_tokens = kept.warmed.work.computed_tokens if kept.warmed else LEAST_ANSWER_TOKENS
        if work.computed_tokens >= done_tokens:
            kept.warmed = _Warmed(mend, work, began_s, ended_s)
        elif not (kept.warmed or kept.was_cut_short or warming.is_refresh or is_for_answer):
            # The server took its cache back to an earlier point.
            learnt.can_rewind = True
            self._fail(mend, warming.turn, did_harm=False)

    def _take(self, warming: Warming) -> _Kept:
        if warming is self._displaced or self._kept is None:
            self._kept, self._displaced = _Kept(warming.turn, is_disturbed=True), None
        self._kept.due = None
        self._kept.refreshes += warming.is_refresh
        return self._kept

    def _is_on(self, warming: Warming) -> bool:
        return warming.mend in self._chosen and warming.turn.learnt.probation.is_on(warming.mend)

    def _fail(
        self, mend: Mend, turn: AnsweredTurn, did_harm: bool, why: str = SPARES_NOTHING
    ) -> None:
        if turn.learnt.probation.on_failure(mend, did_harm):
            self._say(rest_notice(mend, why))

    def _refresh(self, kept: _Kept) -> Warming | None:
        turn = kept.turn
        is_long = turn.work.prompt_tokens >= _LONG_OPENING_TOKENS
        if is_long and kept.refreshes < _MOST_REFRESHES and turn.learnt.refresh_s < math.inf:
            return Warming(Mend.WARM_AHEAD, turn, turn.learnt.refresh_s, is_refresh=True)
        return None

    def _mind_opening(self, before: AnsweredTurn, turn: AnsweredTurn) -> None:
        longest = self._displaced.turn if self._displaced else before
        least_tokens = max(_LONG_OPENING_TOKENS, 2 * turn.work.prompt_tokens)
        self._displaced = None
        if longest.opening_tokens >= least_tokens:
            is_lone = all(each.role != ASSISTANT for each in turn.segments)
            idle_s = _AFTER_LONE_REQUEST_S if is_lone else _AFTER_CONVERSATION_S
            self._displaced = Warming(Mend.WARM_AHEAD, longest, idle_s)

    def _judge(self, before: _Kept, turn: AnsweredTurn) -> Mending | None:
        if (warmed := before.warmed) is None:
            return None
        learnt, shared_tokens = before.turn.learnt, turn.shared_tokens(before.turn)
        reused_tokens = turn.work.reused_tokens if shared_tokens >= WORTH_SHARING_TOKENS else 0.0
        used_tokens = min(reused_tokens, warmed.work.prompt_tokens) - warmed.work.reused_tokens
        if used_tokens >= _LEAST_USED_SHARE * warmed.work.computed_tokens:
            learnt.probation.on_success(warmed.mend)
        else:
            is_total_miss = _goes_on(before.turn, turn) and reused_tokens < shared_tokens / 2
            learnt.can_rewind ^= is_total_miss
            self._fail(warmed.mend, before.turn, did_harm=is_total_miss)
        if used_tokens <= 0:
            return None
        # A turn that came midway waited for the rest.
        share = (turn.arrived_s - warmed.began_s) / max(warmed.ended_s - warmed.began_s, 1e-9)
        return Mending(warmed.mend.value, round(used_tokens * min(max(share, 0), 1)))


def _goes_on(before: AnsweredTurn, turn: AnsweredTurn) -> bool:
    """Its prompt begins with the earlier one, but perhaps for the end of that one's question."""
    is_longer = len(turn.segments) > len(before.segments)
    agrees = before.segments[:-1] == turn.segments[: len(before.segments) - 1]
    if not (turn.learnt is before.learnt and is_longer):
        return False
    return agrees or turn.shared_tokens(before) > before.work.prompt_tokens - WORTH_SHARING_TOKENS


def _spared_by_refreshes(before: _Kept, turn: AnsweredTurn) -> Mending | None:
    if not before.refreshes or turn.arrived_s - before.turn.ended_s < turn.learnt.lasts_s:
        return None
    spared_tokens = min(turn.shared_tokens(before.turn), turn.work.reused_tokens)
    return Mending(Mend.WARM_AHEAD.value, round(spared_tokens))


def _learn(before: _Kept, turn: AnsweredTurn) -> None:
    learnt, shared_tokens = turn.learnt, turn.shared_tokens(before.turn)
    is_miss = turn.work.reused_tokens < shared_tokens / 2
    is_untouched = not (before.is_disturbed or before.warmed or before.refreshes)
    pause_s = turn.arrived_s - before.turn.ended_s
    if is_miss and is_untouched and learnt.has_hit and pause_s >= _LEAST_LASTING_S:
        learnt.lasts_s = min(learnt.lasts_s, pause_s)
        learnt.refresh_s = min(learnt.refresh_s, pause_s / 2)
        return
    learnt.has_hit |= shared_tokens >= WORTH_SHARING_TOKENS and not is_miss
    if not (before.turn.answer and _goes_on(before.turn, turn)):
        return
    sequel = turn.segments[len(before.turn.segments) :]
    echoed = next((each.text for each in reversed(sequel) if each.role == ASSISTANT), "")
    answer = before.turn.answer
    learnt.echo = next((each for each in _ECHOES if each(answer) == echoed), learnt.echo)
    # A miss behind another request may be that one's doing.
    if (is_untouched or not is_miss) and not before.warmed and learnt.echo(answer) == echoed:
        answer_tokens = turn.real_tokens(estimate_tokens(echoed))
        again_tokens = before.turn.work.prompt_tokens + answer_tokens - turn.work.reused_tokens
        if not turn.work.is_counted:  # A few tokens late in a prompt may take twice as long each.
            question_tokens = (
                turn.work.prompt_tokens - before.turn.work.prompt_tokens - answer_tokens
            )
            again_tokens -= max(question_tokens, 0)
            if not is_miss:  # Any more than the answer is noise in the time.
                again_tokens = min(again_tokens, answer_tokens)
        is_costly = again_tokens * turn.work.token_ms >= _LEAST_GAIN_MS
        is_most = again_tokens >= max(answer_tokens / 2, LEAST_ANSWER_TOKENS)
        learnt.recomputes_answers = is_costly and is_most
