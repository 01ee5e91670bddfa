"""One attempt at a model call, read from the bytes that pass through an HTTP client."""

import time
from typing import Any

import msgspec

from ttft.apis.api import Api
from ttft.record.record import FailureKind
from ttft.sdk import sinks
from ttft.sdk.scopes import Scope
from ttft.servers.tap import Tap, asks_for_stream

_OPENING_CHARS = 48


class _Named(msgspec.Struct):
    name: str | None = None
    function: "_Named | None" = None


class _Asked(msgspec.Struct):
    """Decoding only these skips over the prompt."""

    model: str | None = None
    stream: bool | None = None
    tools: list[_Named] | None = None


_decode_asked = msgspec.json.Decoder(_Asked).decode


class Call(Tap):
    def __init__(self, scope: Scope, api: Api, host: str, path: str, body: bytes) -> None:
        self.started_ns = time.monotonic_ns()
        self.scope, self.host, self.path = scope, host, path
        try:
            self.asked = _decode_asked(body)
        except (ValueError, RecursionError):
            self.asked = _Asked()
        super().__init__(api, asks_for_stream(api, path, self.asked.stream))
        self.body = body if sinks.keeps_prompts() else None
        self.instants_ns: dict[str, int] = {}  # Of the connection's steps, by httpcore's names.
        self.opening = ""  # Of the visible answer, for the middleware to know it by.
        if scope.request.is_served:
            self.parser.reading.texts = []
        scope.request.is_wanted = True
        scope.request.calls.append(self)
        scope.request.hold(self)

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

    def on_bytes(self, data: bytes) -> None:
        self.feed(data, time.monotonic_ns())
        reading = self.parser.reading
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
