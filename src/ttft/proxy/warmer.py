"""Sending one upstream the requests that its warming plan wants, whenever it is idle."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from ttft.mend.warming import Warming, WarmingPlan
from ttft.net.address import is_nearby
from ttft.proxy import upkeep
from ttft.proxy.messages import Incoming
from ttft.proxy.settings import ProxySettings
from ttft.proxy.upstream import Upstream
from ttft.proxy.warming_call import WarmingCall, warming_request
from ttft.record.record import WARMING, SideCall

_RECHECK_S = 0.05


class Warmer:
    def __init__(
        self,
        upstream: Upstream,
        settings: ProxySettings,
        is_busy: Callable[[], bool],
        on_end: Callable[[SideCall], None],
        say: Callable[[str], None],
    ) -> None:
        self.plan = WarmingPlan(settings.mends, say)
        self.under_way: Warming | None = None
        self.has_gateway = False
        self._upstream, self._warms_paid = upstream, settings.warms_paid
        self._is_busy, self._on_end, self._say = is_busy, on_end, say
        self._call: WarmingCall | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._identifying: asyncio.Task[None] | None = None
        self._has_told_of_cost = self._is_cancelling = self._is_closed = False

    def is_free(self, model: str) -> bool:
        """Only a known engine on the user's own network is sure to charge nothing."""
        server = self._upstream.server
        if server is None or server.is_hosted or server.is_gateway or self.has_gateway:
            return False
        return is_nearby(self._upstream.endpoint.address.host) and not server.sends_away(model)

    def look(self) -> None:
        """Call whenever the plan has changed."""
        self._stop_timer()
        if self._call or self._is_closed or not (warming := self.plan.next_warming()):
            return
        upstream = self._upstream
        wait_s = upstream.used_s + warming.after_idle_s - time.monotonic()
        if wait_s > 0 or upstream.in_flight or self._is_busy():
            self._timer = asyncio.get_running_loop().call_later(max(wait_s, _RECHECK_S), self.look)
        elif self._warms_paid or self.is_free(warming.turn.model or ""):
            self._send(warming)
        elif upstream.server is None and self._identifying is None:
            self._identifying = asyncio.create_task(upkeep.identify(upstream))
            self._identifying.add_done_callback(lambda task: self.look())
        elif not self._has_told_of_cost and (upstream.server or self._has_identified):
            self._has_told_of_cost = True
            self._say(
                f"Nothing is warmed on {upstream.name}, as it may charge for each request. "
                "--warm-paid allows it."
            )

    def cancel(self) -> None:
        if self._call:
            self._is_cancelling = True
            self._call.end()

    def close(self) -> None:
        self._is_closed = True
        self.cancel()
        self._stop_timer()
        if self._identifying:
            self._identifying.cancel()

    @property
    def _has_identified(self) -> bool:
        return bool(self._identifying and self._identifying.done())

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _send(self, warming: Warming) -> None:
        turn = warming.turn
        assert isinstance(turn.origin, Incoming)
        if request := warming_request(turn.origin, turn.api, warming.body(), self._upstream):
            self.under_way, self._is_cancelling = warming, False
            self._call = WarmingCall(self._upstream, request, turn.api, partial(self._end, warming))
        else:
            self.plan.on_refused(warming)

    def _end(self, warming: Warming) -> None:
        assert self._call
        call, self._call, self.under_way = self._call, None, None
        record, turn, now_s = call.record, warming.turn, time.monotonic()
        if call.was_answered:
            estimated_tokens = turn.work.prompt_tokens + warming.answer_tokens
            work = turn.learnt.gauge.work_of(record, estimated_tokens)
            self.plan.on_warmed(warming, work, call.began_s, now_s)
        elif self._is_cancelling:
            self.plan.on_cancelled()
        else:
            self.plan.on_refused(warming)
        self._on_end(
            SideCall(
                due_at=record.due_at,
                e2e_ms=round((now_s - call.began_s) * 1000, 3),
                kind=WARMING,
                host=self._upstream.name,
                model=turn.model,
                input_tokens=record.input_tokens,
                cached_tokens=record.cached_tokens,
                was_cancelled=self._is_cancelling and not call.was_answered,
            )
        )
        self.look()
