"""One attempt at a model call, read from the bytes that pass through an HTTP client."""

import time
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec

from ttft.record.record import FailureKind
from ttft.sdk import sinks
from ttft.sdk.scopes import Scope
from ttft.wire.api import Api
from ttft.wire.framing import MAX_EVENT_BYTES
from ttft.wire.stream import StreamParser

_OPENING_CHARS = 48
_MAX_WHOLE_BYTES = 1 << 20


class _Named(msgspec.Struct):
    name: str | None = None
    function: "_Named | None" = None


class _Asked(msgspec.Struct):
    """Decoding only these skips over the prompt."""

    model: str | None = None
    stream: bool | None = None
    tools: list[_Named] | None = None


_decode_asked = msgspec.json.Decoder(_Asked).decode


class Call:
    def __init__(self, scope: Scope, api: Api, host: str, path: str, body: bytes) -> None:
        self.started_ns = time.monotonic_ns()
        self.scope, self.api, self.host, self.path = scope, api, host, path
        try:
            self.asked = _decode_asked(body)
        except (ValueError, RecursionError):
            self.asked = _Asked()
        self.body = body if sinks.keeps_prompts() else None
        streams_by_default = api is Api.OLLAMA or "streamGenerate" in path
        self.is_stream = streams_by_default if self.asked.stream is None else self.asked.stream
        self.parser = StreamParser(api)
        self.instants_ns: dict[str, int] = {}  # Of the connection's steps, by httpcore's names.
        self.status = 0
        self.server_header = ""
        self.headers_ns: int | None = None
        self.end_ns: int | None = None
        self.failure: FailureKind | None = None
        self.is_complete = False
        self.whole = bytearray()  # An answer that is not a stream, or can't be unpacked here.
        self.opening = ""  # Of the visible answer, for the middleware to know it by.
        self._inflate: zlib._Decompress | None = None
        self._is_readable = False
        if scope.request.is_served:
            self.parser.reading.texts = []
        scope.request.is_wanted = True
        scope.request.calls.append(self)
        scope.request.hold(self)

    @property
    def has_failed(self) -> bool:
        return bool(self.failure or self.status >= 400 or self.parser.reading.error)

    @property
    def has_answered(self) -> bool:
        return bool(
            self.parser.reading.first_visible_ns or (self.is_complete and not self.has_failed)
        )

    def on_step(self, name: str, extensions: dict[str, Any]) -> None:
        """Once the request is on its way, later steps would only cost time."""
        self.instants_ns[name] = time.monotonic_ns()
        if name.endswith("send_request_headers.started") and "ttft.own_hook" in extensions:
            extensions.pop("trace", None)

    def on_headers(self, status: int, headers: Mapping[str, str]) -> None:
        self.headers_ns, self.status = time.monotonic_ns(), status
        self.server_header, encoding = headers.get("server", ""), headers.get("content-encoding")
        if encoding in ("gzip", "deflate"):
            self._inflate = zlib.decompressobj(32 + zlib.MAX_WBITS)
        self._is_readable = status == 200 and (
            self._inflate is not None or encoding in (None, "identity")
        )

    def on_bytes(self, data: bytes) -> None:
        at_ns, reading = time.monotonic_ns(), self.parser.reading
        if not self._is_readable:
            self.instants_ns.setdefault("first_byte", at_ns)
            return
        if self._inflate:
            try:
                data = self._inflate.decompress(data, MAX_EVENT_BYTES)
            except zlib.error:
                self._is_readable = False
                return
        if not self.is_stream:
            self.whole += data[: _MAX_WHOLE_BYTES - len(self.whole)]
            return
        self.parser.feed(data, at_ns)
        if reading.texts:
            if reading.first_visible_ns:
                self.opening = (self.opening + "".join(reading.texts)).lstrip()[:_OPENING_CHARS]
            reading.texts = [] if len(self.opening) < _OPENING_CHARS else None

    def close(self, error: BaseException | None = None) -> None:
        if self.end_ns is not None:
            return
        self.end_ns = time.monotonic_ns()
        if isinstance(error, Exception):
            self.failure = _kind_of(type(error).__name__, bool(self.parser.reading.token_times_ns))
        self.scope.request.release(self)


def _kind_of(error_name: str, has_token: bool) -> FailureKind:
    if error_name.startswith(("Connect", "Pool")):
        return FailureKind.CONNECT
    if error_name.endswith("Timeout"):
        return FailureKind.STALL if has_token else FailureKind.FIRST_TOKEN_TIMEOUT
    return FailureKind.CUT
