"""The proxy's own routes, under /_ttft/."""

import asyncio
import base64
import binascii
import hmac
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from ttft.net.address import is_loopback
from ttft.proxy.dispatch import Dispatch
from ttft.proxy.front import Front
from ttft.proxy.hosts import site_of
from ttft.proxy.messages import Incoming, Reply, error_reply
from ttft.proxy.metrics import Metrics
from ttft.proxy.recording import Recorder
from ttft.render.proxy_state import ProxyState, UpstreamState

PREFIX = "/_ttft"
_FRESH_FOR_S = 1.0
_POLICY = (
    b"default-src 'none'; script-src 'self' 'unsafe-inline'; style-src 'unsafe-inline'; "
    b"connect-src 'self'; img-src data:; frame-ancestors 'none'"
)
_PAINTER_NICENESS = 10  # Streams go first.


class Pages:
    """A process of its own draws the page, as a diagnosis would hold up every stream."""

    def __init__(
        self, dispatch: Dispatch, recorder: Recorder, metrics: Metrics, is_on_loopback: bool
    ) -> None:
        self._dispatch, self._recorder, self._metrics = dispatch, recorder, metrics
        self._is_on_loopback = is_on_loopback
        self._painter: ProcessPoolExecutor | None = None
        self._drawing: asyncio.Future[bytes] | None = None
        self._drawn_s = 0.0

    def close(self) -> None:
        if self._painter:
            self._painter.shutdown(cancel_futures=True)

    async def answer(self, request: Incoming) -> Reply:
        route = request.path.removeprefix(PREFIX)
        if request.method not in (b"GET", b"HEAD"):
            return error_reply(405, "These routes take GET.", (b"allow", b"GET, HEAD"))
        if route == "/health":
            up = sum(each.replica.is_up for each in self._dispatch.upstreams)
            body = {"status": "ok", "upstreams": len(self._dispatch.upstreams), "up": up}
            return Reply(200, b"application/json", msgspec.json.encode(body))
        if not route:
            return Reply(308, b"text/plain", b"", ((b"location", b"/_ttft/"),))
        if refusal := self._refusal(request):
            return refusal
        if route == "/metrics":
            return Reply(200, CONTENT_TYPE_LATEST.encode(), self._metrics.page())
        try:
            if route == "/plotly.js":
                script = await asyncio.wrap_future(self._pool().submit(_plotly))
                return Reply(200, b"text/javascript; charset=utf-8", script)
            if route == "/":
                policy = ((b"content-security-policy", _POLICY),)
                return Reply(200, b"text/html; charset=utf-8", await self._page(), policy)
        except BrokenExecutor:
            self._painter = self._drawing = None
            return error_reply(503, "The process that draws the page has died. Reload.")
        return error_reply(404, "The proxy's routes are /_ttft/, /_ttft/metrics and /_ttft/health.")

    def _refusal(self, request: Incoming) -> Reply | None:
        if key := self._dispatch.settings.page_key:
            if any(hmac.compare_digest(each, key.encode()) for each in _offered_keys(request)):
                return None
            challenge = (b"www-authenticate", b'Basic realm="ttft proxy"')
            return error_reply(401, "Give the key as a bearer token or a password.", challenge)
        # A page of another site can point its own name at loopback, but can't change this header.
        host = request.named.get(b"host", b"localhost").decode("latin-1")
        if self._is_on_loopback and is_loopback(site_of(f"//{host}").host):
            return None
        return error_reply(403, "Off loopback, this page needs the proxy to have a --page-key.")

    async def _page(self) -> bytes:
        is_stale = time.monotonic() - self._drawn_s > _FRESH_FOR_S
        if self._drawing is None or (self._drawing.done() and is_stale):
            self._drawn_s = time.monotonic()
            self._drawing = asyncio.wrap_future(self._pool().submit(_draw, self._state()))
        return await asyncio.shield(self._drawing)

    def _state(self) -> ProxyState:
        dispatch, recorder, now_s = self._dispatch, self._recorder, time.monotonic()
        upstreams = [
            UpstreamState(
                each.name,
                each.kind,
                each.is_fallback,
                each.replica.is_up,
                each.in_flight,
                sum(ticket.prefilled_s > now_s for ticket in each.replica.tickets),
            )
            for each in dispatch.upstreams
        ]
        return ProxyState(
            list(recorder.recent),
            upstreams,
            dispatch.waiting,
            recorder.requests,
            recorder.second_tries,
            recorder.duplicated_tokens,
            recorder.unread.notice(),
        )

    def _pool(self) -> ProcessPoolExecutor:
        self._painter = self._painter or ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), _start_painter
        )
        return self._painter


class PageVisit:
    """Stands where a relay would, for a request that the proxy answers itself."""

    def __init__(
        self, pages: Pages, request: Incoming, front: Front, refusal: Reply | None
    ) -> None:
        self._pages, self._request, self._front = pages, request, front
        self._refusal = refusal

    def start(self) -> None:
        self._task = asyncio.create_task(self._answer())

    async def _answer(self) -> None:
        try:
            reply = self._refusal or await self._pages.answer(self._request)
        except Exception as error:  # Whatever the page does, the visitor gets an answer.
            reply = error_reply(500, f"The page can't be drawn ({type(error).__name__}).")
        self._front.reply(reply)

    def on_request_data(self) -> None:
        self._request.parts.clear()

    def on_client_pressure(self, is_behind: bool) -> None:
        """The reply is written in one piece."""

    def on_hang_up(self) -> None:
        self._task.cancel()


def is_own(request: Incoming) -> bool:
    return (request.path + "/").startswith(PREFIX + "/")


def _offered_keys(request: Incoming) -> list[bytes]:
    scheme, _, offered = request.named.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            offered = base64.b64decode(offered).partition(b":")[2]
        except binascii.Error:
            offered = b""
    return [offered, request.named.get(b"x-api-key", b"")]


def _start_painter() -> None:
    def end_with_the_proxy() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "nice"):
        os.nice(_PAINTER_NICENESS)
    threading.Thread(target=end_with_the_proxy, daemon=True).start()


def _draw(state: ProxyState) -> bytes:
    from ttft.render.html import page_of
    from ttft.render.proxy import proxy_report

    return page_of(proxy_report(state), is_live=True).encode(errors="replace")


def _plotly() -> bytes:
    from ttft.render.html import plotly_script

    return plotly_script().encode()
