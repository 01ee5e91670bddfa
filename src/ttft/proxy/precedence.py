"""Who goes first: a person's turn, then side requests, then the proxy's own warming."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile

from ttft.apis.ollama import asks_to_unload
from ttft.apis.segments import SYSTEM, TOOLS
from ttft.apis.tokens import estimate_tokens
from ttft.apis.traits import has_stored_history
from ttft.mend.caller import caller_of
from ttft.mend.names import Mend
from ttft.mend.recent import recalled
from ttft.mend.side_requests import Habits, Outward
from ttft.mend.warming import AnsweredTurn, Learnt
from ttft.proxy.asked import Asked
from ttft.proxy.dispatch import Dispatch
from ttft.proxy.messages import PRIORITY_HEADER, Incoming
from ttft.proxy.recording import Passage, Recorder
from ttft.proxy.relay import Relay
from ttft.proxy.upstream import Upstream
from ttft.proxy.warmer import Warmer
from ttft.record.record import Mending, Record, SideCall
from ttft.servers.clients import client_of_request
from ttft.servers.known import UNKNOWN, server_at

LONGEST_HOLD_S = 30.0  # Clients give up on a title after a minute or so.
_QUIET_S = 0.25  # An agent's next step, or the turn behind a title, comes sooner than this.
_RECHECK_S = 0.02
# With more turns than this at once, a server is shared, and would never be idle.
_MOST_TURNS = 3
_MOST_WARMED_BYTES = 4 << 20


@dataclass(slots=True)
class _Call:
    relay: Relay
    asked: Asked
    caller: bytes
    outward: Outward
    is_side: bool = False
    has_waited: bool = False
    free_at_s: float = 0.0  # A held side request goes no sooner.
    held_at_s: float = 0.0


class Precedence:
    def __init__(self, dispatch: Dispatch, recorder: Recorder, say: Callable[[str], None]) -> None:
        self._dispatch, self._recorder = dispatch, recorder
        self._orders_side_requests = Mend.SIDE_REQUESTS in dispatch.settings.mends
        self._warmers = {
            each: Warmer(each, dispatch.settings, lambda: bool(self._calls), self._on_warmed, say)
            for each in dispatch.replicas
        }
        self._calls: dict[Passage, _Call] = {}
        self._held: list[_Call] = []
        self._habits: dict[bytes, Habits] = {}
        self._learnt: dict[tuple[bytes, str | None, Upstream], Learnt] = {}
        self._latest: dict[bytes, Learnt] = {}  # Of each caller's last answered turn.
        self._timer: asyncio.TimerHandle | None = None

    def on_arrival(self, relay: Relay) -> None:
        """Before the relay starts, which it then does not if its passage is held."""
        passage, now_s = relay.passage, time.monotonic()
        if passage.asked is None or len(self._calls) > 2 * _MOST_TURNS:
            if passage.request.method == b"POST":
                self._cancel_warming(but_for=None)
            return
        request, asked = passage.request, passage.asked
        caller = caller_of(request.target, request.headers) + request.named.get(b"user-agent", b"")
        call = _Call(relay, asked, caller, Outward.of(asked.segments, asked.is_stream))
        habits = recalled(self._habits, caller, Habits)
        lacks_its_tools = _lacks_its_tools(request, asked, call.outward)
        is_urgent = request.named.get(PRIORITY_HEADER) == b"interactive"
        call.is_side = not is_urgent and (lacks_its_tools or habits.is_side(call.outward, now_s))
        if call.is_side:
            self._cancel_warming(but_for=None)
            is_early = habits.comes_early(call.outward) or (
                lacks_its_tools and caller not in self._latest
            )
            if self._may_hold(caller) and (is_early or self._awaits_turn(call)):
                self._hold(call, now_s + _QUIET_S)
        else:
            habits.on_turn(call.outward, now_s)
            passage.keeps_answer = True
            self._overtake(call, habits)
            self._cancel_warming(but_for=call)
        self._calls[passage] = call

    def on_end(self, passage: Passage, record: Record) -> None:
        call, now_s = self._calls.pop(passage, None), time.monotonic()
        if call in self._held:
            self._held.remove(call)
        last = passage.chosen or next(reversed(passage.attempts), None)
        if last is None or (warmer := self._warmers.get(last.upstream)) is None:
            return
        warmer.has_gateway |= bool(record.traits and record.traits.gateway)
        if call and call.is_side:
            warmer.plan.on_side_request()
            if call.has_waited:
                record.mends = [*record.mends, Mending(Mend.SIDE_REQUESTS.value, 0)]
        elif call and (turn := self._answered(call, record, last.upstream)):
            recalled(self._habits, call.caller, Habits).on_turn(call.outward, now_s)
            if mending := warmer.plan.on_turn(turn):
                record.mends = [*record.mends, mending]
        else:
            warmer.plan.on_other_request()
        warmer.look()

    def close(self) -> None:
        for warmer in self._warmers.values():
            warmer.close()
        self._orders_side_requests = False
        while self._held:
            self._held.pop(0).relay.resume()

    def _cancel_warming(self, but_for: _Call | None) -> None:
        """Where each slot has a cache of its own, a turn that passed its own warming would be given
        another slot, and compute its whole prompt there. So it waits for that."""
        for upstream, warmer in self._warmers.items():
            warming, by_slot = warmer.under_way, (upstream.server or UNKNOWN).caches_by_slot
            if warming and by_slot and but_for and self._extends(but_for, warming.turn, upstream):
                but_for.relay.passage.is_held = True
            else:
                warmer.cancel()

    def _extends(self, call: _Call, turn: AnsweredTurn, upstream: Upstream) -> bool:
        rewrite = call.relay.passage.rewrite
        sent = rewrite.asked if rewrite else call.asked
        is_own = self._learnt.get((call.caller, sent.model, upstream)) is turn.learnt
        return is_own and sent.outline.shared_with(turn.outline) > turn.outline.tokens / 2

    def _on_warmed(self, line: SideCall) -> None:
        self._recorder.keep_side_call(line)
        for passage, call in list(self._calls.items()):
            if passage.is_held and not call.is_side:
                call.relay.resume()

    def _may_hold(self, caller: bytes) -> bool:
        """A provider has room for all."""
        upstream, learnt = self._dispatch.replicas[0], self._latest.get(caller)
        is_hosted = (server_at(upstream.name) or upstream.server or UNKNOWN).is_hosted
        is_on = learnt is None or learnt.probation.is_on(Mend.SIDE_REQUESTS)
        return self._orders_side_requests and is_on and not is_hosted

    def _awaits_turn(self, side: _Call) -> bool:
        """Where a server batches, only a turn's prefill is worth waiting for."""
        turns = [p for p, c in self._calls.items() if c.caller == side.caller and not c.is_side]
        if (self._dispatch.replicas[0].server or UNKNOWN).shares_in_flight:
            turns = [each for each in turns if not each.has_token]
        return 0 < len(turns) <= _MOST_TURNS

    def _overtake(self, turn: _Call, habits: Habits) -> None:
        """Takes back side requests that have had no answer yet, to send them again later."""
        learnt = self._latest.get(turn.caller)
        for passage, call in self._calls.items():
            if call.caller != turn.caller:
                continue
            call.is_side |= habits.on_overtaken(call.outward, turn.outward)
            is_in_the_way = call.is_side and learnt and learnt.is_evicted_by_side_requests
            if not (is_in_the_way and passage.attempts and self._may_hold(call.caller)):
                continue
            warmer = self._warmers.get(passage.attempts[-1].upstream)
            is_free = warmer and warmer.is_free(call.asked.model or "")
            if is_free and len(passage.attempts) == 1 and call.relay.step_aside():
                self._hold(call, time.monotonic() + _QUIET_S)

    def _hold(self, call: _Call, free_at_s: float) -> None:
        call.relay.passage.is_held = call.has_waited = True
        call.held_at_s, call.free_at_s = time.monotonic(), free_at_s
        self._held.append(call)
        self._release_later()

    def _release_later(self) -> None:
        if self._held and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_RECHECK_S, self._release)

    def _release(self) -> None:
        self._timer, now_s = None, time.monotonic()
        for call in list(self._held):
            if self._awaits_turn(call):
                call.free_at_s = now_s + _QUIET_S
            if now_s >= min(call.free_at_s, call.held_at_s + LONGEST_HOLD_S):
                self._held.remove(call)
                call.relay.resume()
        self._release_later()

    def _answered(self, call: _Call, record: Record, upstream: Upstream) -> AnsweredTurn | None:
        """None for one that can't be sent again."""
        passage = call.relay.passage
        request, sent, chosen = passage.request, passage.asked, passage.chosen
        if not (request.api and sent and chosen and chosen.tap and passage.rewrite):
            return None
        is_unloaded = asks_to_unload(sent.body)
        is_too_large = request.size_bytes > _MOST_WARMED_BYTES
        if not record.ok or record.ttft_ms is None or is_unloaded or is_too_large:
            return None
        if has_stored_history(sent.body) or not request.api.is_chat:
            return None
        server = server_at(upstream.name) or upstream.server or UNKNOWN
        lasts_s = server.cache_rules(sent.model or "", sent.body).retention_s
        key = (call.caller, sent.model, upstream)
        learnt = recalled(self._learnt, key, lambda: Learnt.lasting(lasts_s))
        self._latest.pop(call.caller, None)
        recalled(self._latest, call.caller, lambda: learnt).probation.count_request()
        opening = takewhile(lambda each: each.role in (TOOLS, SYSTEM), sent.segments)
        return AnsweredTurn(
            learnt=learnt,
            api=request.api,
            model=sent.model,
            body=sent.body,
            segments=sent.segments,
            outline=sent.outline,
            opening_tokens=sum(estimate_tokens(each.text) for each in opening),
            answer=chosen.tap.answer,
            work=learnt.gauge.work_of(record, sent.outline.tokens),
            arrived_s=passage.arrived_ns / 1e9,
            ended_s=time.monotonic(),
            origin=replace(request, parts=[]),
        )


def _lacks_its_tools(request: Incoming, asked: Asked, outward: Outward) -> bool:
    if outward.has_tools:
        return False
    client = client_of_request(request.text_headers, asked.segments)
    return bool(client and client.gives_tools)
