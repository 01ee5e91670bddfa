"""Running the proxy until it is told to stop."""

import asyncio
import contextlib
import gc
import socket
import time
from collections.abc import Callable

from ttft.mend.names import Mend
from ttft.net.address import is_loopback
from ttft.net.listener import DRAIN_S, url_of
from ttft.net.loop import wait_until
from ttft.proxy import upkeep
from ttft.proxy.dispatch import Dispatch
from ttft.proxy.front import Front, Handler
from ttft.proxy.held_prompts import HeldPrompts
from ttft.proxy.hosts import HostCheck, Site
from ttft.proxy.mending import Mends
from ttft.proxy.messages import Incoming, error_reply
from ttft.proxy.metrics import Metrics
from ttft.proxy.pages import Pages, PageVisit, is_own
from ttft.proxy.painter import Painter
from ttft.proxy.precedence import Precedence
from ttft.proxy.recording import Recorder
from ttft.proxy.relay import Relay
from ttft.proxy.request_lines import PrintLine, RequestLines
from ttft.record.record import Line

IDLE_CLIENT_S = 600.0
_BACKLOG = 4096
# Requests leave no cycles. At Python's 700, one long prompt would set off several collections.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_IDLE_WHILE_DRAINING_S = 0.05
_STOPPING = error_reply(503, "The proxy is stopping.", (b"retry-after", b"1"))


class Proxy:
    def __init__(
        self,
        dispatch: Dispatch,
        listener: socket.socket,
        write: Callable[[Line], None],
        count_dropped: Callable[[], int] = lambda: 0,
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        settings, metrics = dispatch.settings, Metrics(dispatch, count_dropped)
        self.dispatch, self._listener = dispatch, listener
        self.url = url_of(listener.getsockname())
        self.is_on_loopback = is_loopback(listener.getsockname()[0])
        has_page = self.is_on_loopback or settings.page_key
        self.recorder = Recorder(
            write,
            metrics,
            keeps_prompts=settings.keeps_prompts,
            loaded_model=settings.loaded_model,
            held_prompts=HeldPrompts() if has_page else None,
            mends=Mends(dispatch, say) if settings.mends else None,
        )
        self._precedence = None
        if settings.mends & {Mend.SIDE_REQUESTS, Mend.WARM_AHEAD}:
            self._precedence = Precedence(dispatch, self.recorder, say)
            self.recorder.on_mended_end = self._precedence.on_end
        self._painter = Painter(self.recorder.recent)
        self._pages = Pages(dispatch, self.recorder, metrics, self._painter, self.is_on_loopback)
        self._hosts = HostCheck(
            listening=Site(*listener.getsockname()[:2]),
            upstreams=[each.endpoint.address for each in dispatch.replicas],
            allowed_hosts=settings.allowed_hosts,
        )
        self._fronts: set[Front] = set()
        self._is_draining = False

    async def serve(
        self,
        on_ready: Callable[[], None],
        warn: Callable[[str], None],
        print_line: PrintLine | None = None,
    ) -> None:
        """Until cancelled. Answers then get time to finish, unless it is cancelled again."""
        chores = await self._start_upkeep(warn)
        chores.append(asyncio.create_task(self._painter.keep_up()))
        if lines := print_line and RequestLines(self._painter, print_line):
            self.recorder.on_request = lines.on_request
            lines.start()
        server = await asyncio.get_running_loop().create_server(
            lambda: Front(self._handler_for, self._fronts), sock=self._listener, backlog=_BACKLOG
        )
        gc.freeze()  # Or each full collection would walk all modules, and stall every stream.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        on_ready()
        with contextlib.suppress(asyncio.CancelledError):
            while True:
                await asyncio.sleep(IDLE_CLIENT_S / 10)
                self._close_clients(idle_s=IDLE_CLIENT_S)
        server.close()
        self._is_draining = True
        if self._precedence:
            self._precedence.close()
        for front in self._fronts:
            front.stop_keeping_alive()
        with contextlib.suppress(asyncio.CancelledError):
            await wait_until(self._has_drained, DRAIN_S)
        for front in list(self._fronts):
            front.abort()
        self.recorder.spare_time.finish()
        for chore in chores:
            chore.cancel()
        for upstream in self.dispatch.upstreams:
            upstream.idle.close()
        if lines:
            with contextlib.suppress(asyncio.CancelledError):
                await lines.finish()
        self._painter.close()

    def _handler_for(self, request: Incoming, front: Front) -> Handler:
        if self._is_draining:
            request.keeps_alive = False
        refusal = _STOPPING if self._is_draining else self._hosts.refusal(request)
        if refusal or is_own(request):
            return PageVisit(self._pages, request, front, refusal)
        relay = Relay(request, front, self.dispatch, self.recorder.keep)
        if (mends := self.recorder.mends) and (asked := relay.passage.asked):
            relay.passage.rewrite = mends.rewrite(request, asked)
        if self._precedence:
            self._precedence.on_arrival(relay)
        self.recorder.expect(relay.passage)
        return relay

    def _has_drained(self) -> bool:
        self._close_clients(idle_s=_IDLE_WHILE_DRAINING_S)
        return not self._fronts  # Each leaves once all that was written to it has been sent.

    def _close_clients(self, idle_s: float) -> None:
        for front in list(self._fronts):
            if not front.is_busy and time.monotonic() - front.active_s > idle_s:
                front.cut(is_framed=True)

    async def _start_upkeep(self, warn: Callable[[str], None]) -> list[asyncio.Task[None]]:
        """With one upstream and no flags there is none: it gets only what clients send."""
        dispatch, settings = self.dispatch, self.dispatch.settings
        needs_kind = bool(settings.max_in_flight or settings.loaded_model)
        if dispatch.is_alone and not (needs_kind or settings.keeps_warm or settings.deadline_ms):
            return []
        if needs_kind:
            await asyncio.gather(*map(upkeep.identify, dispatch.replicas))
        chores = [upkeep.check_health(each, needs_kind) for each in dispatch.upstreams]
        chores += map(upkeep.keep_connected, dispatch.upstreams)
        if model := settings.loaded_model:
            chores += (
                upkeep.keep_loaded(each, model, lambda: self.recorder.runner_options, warn)
                for each in dispatch.replicas
            )
        return list(map(asyncio.create_task, chores))
