"""ASGI middleware that sees a request arrive, and its first token leave."""

import os
import re
import time
import zlib
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import msgspec

from ttft.record.record import Paint
from ttft.sdk import scopes, sinks
from ttft.sdk.call import Call
from ttft.sdk.outgoing import Likeness, Outgoing
from ttft.sdk.request import Request

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_READ_BYTES = 1 << 16  # Of each chunk.
_READ_CHUNKS = 64  # After one that may have been the first token.
_MAX_REPORT_BYTES = 256
_MAX_REPORTS_PER_S = 200
_MAX_PAINT_MS = 600_000


class TraceMiddleware:
    """Traces each HTTP request that calls a model or has a stage. Add it last, so it is outermost.

    With `paint_path`, responses carry `X-Ttft-Id`, and a front end may POST there
    `{"id": ..., "ms": ...}`: the time from sending its request to showing the first token.
    """

    def __init__(self, app: App, paint_path: str | None = None) -> None:
        self.app = app
        self._paint_path = paint_path
        self._second, self._reports = 0, 0

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if scope["path"] == self._paint_path:
            await send(
                {
                    "type": "http.response.start",
                    "status": await self._on_paint(receive),
                    "headers": [],
                }
            )
            return await send({"type": "http.response.body"})
        request = Request(None, {})
        request.is_wanted, request.is_served = False, True
        response = _Response(request, send, os.urandom(8).hex() if self._paint_path else None)
        scopes.enter(request.root, None)
        try:
            await self.app(scope, receive, response.send)
        except BaseException as error:
            request.error = type(error)
            raise
        finally:
            # The route's pattern, where the framework tells it: a path may hold ids or secrets.
            request.dimensions.setdefault("request_type", getattr(scope.get("route"), "path", None))
            if response.id:
                request.dimensions["id"] = response.id
            scopes.leave(request.root, None)
            request.release(request.root)

    async def _on_paint(self, receive: Receive) -> int:
        second = int(time.monotonic())
        self._second, self._reports = second, self._reports * (second == self._second) + 1
        if self._reports > _MAX_REPORTS_PER_S:
            return 429
        body, message = b"", {"more_body": True}
        while message.get("more_body") and len(body) <= _MAX_REPORT_BYTES:
            message = dict(await receive())
            body += message.get("body", b"")  # type: ignore[operator]
        try:
            report = msgspec.json.decode(body[:_MAX_REPORT_BYTES], type=_Report)
        except ValueError:
            return 400
        if not (re.fullmatch(r"[\w.:-]+", report.id) and 0 < report.ms < _MAX_PAINT_MS):
            return 400
        sinks.send(lambda: Paint(id=report.id, ms=round(report.ms, 3)))
        return 204


class _Report(msgspec.Struct):
    id: str
    ms: float


class _Response:
    def __init__(self, request: Request, send: Send, id: str | None) -> None:
        self.id = id
        self._request = request
        self._send = send
        self._outgoing: Outgoing | None = None
        self._inflate: zlib._Decompress | None = None
        self._likeness = Likeness.NONE
        self._chunks_left = _READ_CHUNKS
        self._call: Call | None = None

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            return await self._send(self._on_start(message))
        at_ns, request = time.monotonic_ns(), self._request
        # What the model had said by now, as reading the chunk waits until it has been sent.
        call = next((call for call in reversed(request.calls) if call.has_answered), None)
        is_early = request.calls and call is None
        await self._send(message)
        is_settled = self._likeness is Likeness.TOKEN or not self._chunks_left
        if self._outgoing and not (is_settled and (self._call or not call)):
            self._read(self._outgoing, message, at_ns, call, bool(is_early))
        if request.forwarded and not message.get("more_body"):
            request.answered_ns = at_ns

    def _on_start(self, message: Message) -> Message:
        headers = {name.lower(): value for name, value in message.get("headers", ())}
        if message["status"] < 400:
            self._outgoing = Outgoing(b"event-stream" in headers.get(b"content-type", b""))
        if headers.get(b"content-encoding") == b"gzip":
            self._inflate = zlib.decompressobj(32 + zlib.MAX_WBITS)
        if self.id is None:
            return message
        own_id = str(self._request.dimensions.get("id", ""))
        self.id = own_id if re.fullmatch(r"[\w.:-]{1,128}", own_id, re.ASCII) else self.id
        return {
            **message,
            "headers": [*message.get("headers", ()), (b"x-ttft-id", self.id.encode())],
        }

    def _read(
        self, outgoing: Outgoing, message: Message, at_ns: int, call: Call | None, is_early: bool
    ) -> None:
        request, data = self._request, bytes(message.get("body", b"")[:_READ_BYTES])
        if self._inflate:
            try:
                data = self._inflate.decompress(data, _READ_BYTES)
            except zlib.error:
                self._inflate = None
        if not (data and request.is_wanted):
            return
        likeness = outgoing.likeness(data, call.opening if call else "")
        if (call is not self._call and self._likeness is not Likeness.TOKEN) or (
            call and not self._call
        ):
            # What went out before this answer existed was not its token.
            self._call, self._likeness, self._chunks_left = call, Likeness.NONE, _READ_CHUNKS
            request.forwarded = None
        received_ns = request.marks_ns.get("first_token_received_at", 0)
        if request.forwarded and request.forwarded[0] < received_ns:
            self._likeness, request.forwarded = Likeness.NONE, None
        if call and not message.get("more_body"):  # The answer can be nowhere else.
            likeness = max(likeness, Likeness.POSSIBLE)
        self._chunks_left -= bool(self._likeness and self._chunks_left)
        if likeness > self._likeness and not is_early:
            # A whole answer repeated at the end is no sign that the pieces before it were not
            # tokens.
            if not (self._likeness and self._chunks_left < _READ_CHUNKS // 2):
                request.forwarded = at_ns, call
            self._likeness = likeness
