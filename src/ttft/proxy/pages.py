"""The proxy's own routes, under /_ttft/."""

import asyncio
import base64
import binascii
import hmac
from concurrent.futures import BrokenExecutor
from urllib.parse import parse_qsl

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from ttft.net.address import is_loopback
from ttft.proxy.dispatch import Dispatch
from ttft.proxy.front import Front
from ttft.proxy.held_prompts import MAX_HELD_BYTES
from ttft.proxy.hosts import site_of
from ttft.proxy.messages import Incoming, Reply, error_reply
from ttft.proxy.metrics import Metrics
from ttft.proxy.painter import Painter
from ttft.proxy.recent import Remembered
from ttft.proxy.recording import Recorder
from ttft.proxy.snapshot import state_of

PREFIX = "/_ttft"
_POLICY = (
    b"default-src 'none'; script-src 'self' 'unsafe-inline'; style-src 'unsafe-inline'; "
    b"connect-src 'self'; img-src data:; frame-ancestors 'none'"
)
_HTML_HEADERS = (
    (b"content-security-policy", _POLICY),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
)
_FROM_OUR_PAGE_OR_NONE = (b"same-origin", b"none")  # Values of Sec-Fetch-Site.
_SIGNS_OF_A_HOP = (b"forwarded", b"x-forwarded-for", b"x-real-ip", b"via")
_NOT_HELD = f"The proxy no longer holds the text: it keeps the latest {MAX_HELD_BYTES >> 20} MiB."
_NEEDS_KEY = "Through another proxy, the text of prompts is shown only with a `--page-key`."


class Pages:
    def __init__(
        self,
        dispatch: Dispatch,
        recorder: Recorder,
        metrics: Metrics,
        painter: Painter,
        is_on_loopback: bool,
    ) -> None:
        self._dispatch, self._recorder, self._metrics = dispatch, recorder, metrics
        self._painter = painter
        self._is_on_loopback = is_on_loopback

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
        self._recorder.spare_time.finish()
        if route == "/metrics":
            return Reply(200, CONTENT_TYPE_LATEST.encode(), self._metrics.page())
        try:
            return await self._painted(route, request)
        except BrokenExecutor:
            return error_reply(503, "The process that draws the page has died. Reload.")

    async def _painted(self, route: str, request: Incoming) -> Reply:
        query = dict(parse_qsl(request.target.partition(b"?")[2].decode("latin-1")))
        if route == "/plotly.js":
            return Reply(200, b"text/javascript; charset=utf-8", await self._painter.script())
        if route == "/difference":
            return await self._difference(query.get("id", ""), request)
        state = state_of(self._dispatch, self._recorder, request.called_origin.decode("latin-1"))
        if route == "/":
            return _html(await self._painter.page(state))
        if route == "/update":
            return _html(await self._painter.update(state, query.get("has", "").split(",")))
        return error_reply(404, "The proxy's routes are /_ttft/, /_ttft/metrics and /_ttft/health.")

    async def _difference(self, request_id: str, request: Incoming) -> Reply:
        """The only route that gives the text of prompts."""
        if request.named.get(b"sec-fetch-site", b"none") not in _FROM_OUR_PAGE_OR_NONE:
            return error_reply(403, "Only the proxy's own page may ask for prompts.")
        if not (serials := await self._painter.serials_to_compare(request_id)):
            return error_reply(404, "That request is no longer among the proxy's recent ones.")
        held, why_no_text = self._recorder.held_prompts, _NOT_HELD
        # A reverse proxy's visitors come from loopback, wherever they are.
        is_passed_on = any(name in request.named for name in _SIGNS_OF_A_HOP)
        if is_passed_on and not self._dispatch.settings.page_key:
            held, why_no_text = None, _NEEDS_KEY
        compared = [
            Remembered(line, held.get(serial) if held else None)
            for serial in serials
            if (line := self._recorder.recent.get(serial))
        ]
        return _html(await self._painter.difference(request_id, compared, why_no_text))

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


def _html(body: bytes) -> Reply:
    return Reply(200, b"text/html; charset=utf-8", body, _HTML_HEADERS)
