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
from ttft.sdk.outgoing import Likeness, TokenSpotter
from ttft.sdk.recording import to_record
from ttft.sdk.trace import ModelCall, Trace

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
        self._second = 0
        self._reports = 0  # In that second.

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if scope["path"] == self._paint_path:
            status = await self._on_paint(receive)
            await send({"type": "http.response.start", "status": status, "headers": []})
            return await send({"type": "http.response.body"})
        trace = Trace(None, {}, to_record)
        trace.is_wanted = False
        trace.is_served = True
        response = _WatchedResponse(trace, send, os.urandom(8).hex() if self._paint_path else None)
        scopes.enter(trace.root, None)
        try:
            await self.app(scope, receive, response.send)
        except BaseException as error:
            trace.error = type(error)
            raise
        finally:
            # The route's pattern, where the framework tells it: a path may hold ids or secrets.
            trace.dimensions.setdefault("request_type", getattr(scope.get("route"), "path", None))
            if response.id:
                trace.dimensions["id"] = response.id
            scopes.leave(trace.root, None)
            trace.release(trace.root)

    async def _on_paint(self, receive: Receive) -> int:
        second = int(time.monotonic())
        if second != self._second:
            self._second = second
            self._reports = 0
        self._reports += 1
        if self._reports > _MAX_REPORTS_PER_S:
            return 429
        body = b""
        has_more = True
        while has_more and len(body) <= _MAX_REPORT_BYTES:
            message = await receive()
            body += message.get("body", b"")
            has_more = message.get("more_body", False)
        try:
            report = msgspec.json.decode(body[:_MAX_REPORT_BYTES], type=_PaintReport)
        except ValueError:
            return 400
        if not (re.fullmatch(r"[\w.:-]+", report.id) and 0 < report.ms < _MAX_PAINT_MS):
            return 400
        sinks.send(lambda: Paint(id=report.id, ms=round(report.ms, 3)))
        return 204


class _PaintReport(msgspec.Struct):
    id: str
    ms: float


class _WatchedResponse:
    def __init__(self, trace: Trace, send: Send, id: str | None) -> None:
        self.id = id
        self._trace = trace
        self._send = send
        self._spotter: TokenSpotter | None = None
        self._inflate: zlib._Decompress | None = None
        self._likeness = Likeness.NONE
        self._chunks_left = _READ_CHUNKS
        self._call: ModelCall | None = None

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            return await self._send(self._on_start(message))
        at_ns = time.monotonic_ns()
        trace = self._trace
        # What the model had said by now, as reading the chunk waits until it has been sent.
        call = next((call for call in reversed(trace.calls) if call.has_answered), None)
        is_early = trace.calls and call is None
        await self._send(message)
        trace.has_responded = not message.get("more_body")
        is_settled = self._likeness is Likeness.TOKEN or not self._chunks_left
        if self._spotter and not (is_settled and (self._call or not call)):
            self._read(self._spotter, message, at_ns, call, bool(is_early))
        if trace.forwarded and not message.get("more_body"):
            trace.answered_ns = at_ns

    def _on_start(self, message: Message) -> Message:
        headers = {name.lower(): value for name, value in message.get("headers", ())}
        self._trace.status = message["status"]
        if message["status"] < 400:
            self._spotter = TokenSpotter(b"event-stream" in headers.get(b"content-type", b""))
        if headers.get(b"content-encoding") == b"gzip":
            self._inflate = zlib.decompressobj(32 + zlib.MAX_WBITS)
        if self.id is None:
            return message
        own_id = str(self._trace.dimensions.get("id", ""))
        self.id = own_id if re.fullmatch(r"[\w.:-]{1,128}", own_id, re.ASCII) else self.id
        return {
            **message,
            "headers": [*message.get("headers", ()), (b"x-ttft-id", self.id.encode())],
        }

    def _read(
        self,
        spotter: TokenSpotter,
        message: Message,
        at_ns: int,
        call: ModelCall | None,
        is_early: bool,
    ) -> None:
        trace = self._trace
        data = bytes(message.get("body", b"")[:_READ_BYTES])
        if self._inflate:
            try:
                data = self._inflate.decompress(data, _READ_BYTES)
            except zlib.error:
                self._inflate = None
        if not (data and trace.is_wanted):
            return
        likeness = spotter.likeness(data, call.opening if call else "")
        is_first_answer = call is not None and self._call is None
        if is_first_answer or (call is not self._call and self._likeness is not Likeness.TOKEN):
            # What went out before this answer existed was not its token.
            self._call = call
            self._likeness = Likeness.NONE
            self._chunks_left = _READ_CHUNKS
            trace.forwarded = None
        received_ns = trace.marks_ns.get("first_token_received_at", 0)
        if trace.forwarded and trace.forwarded[0] < received_ns:
            self._likeness = Likeness.NONE
            trace.forwarded = None
        if call and not message.get("more_body"):  # The answer can be nowhere else.
            likeness = max(likeness, Likeness.POSSIBLE)
        if self._likeness and self._chunks_left:
            self._chunks_left -= 1
        if likeness > self._likeness and not is_early:
            # A whole answer repeated at the end is no sign that the pieces before it were not
            # tokens.
            if not (self._likeness and self._chunks_left < _READ_CHUNKS // 2):
                trace.forwarded = at_ns, call
            self._likeness = likeness
