"""One of an application's requests while it is traced: its stages and its model calls."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from ttft.apis.api import Api
from ttft.record.record import FailureKind, Record
from ttft.sdk import sinks
from ttft.servers.tap import Tap

_OPENING_CHARS = 48
_CALLS_WITH_BODIES = 16  # The latest of a trace, among which its answer nearly always is.


class _ToolName(msgspec.Struct):
    name: str | None = None
    function: "_ToolName | None" = None


class _CallFields(msgspec.Struct):
    """Decoding only these skips over the prompt."""

    model: str | None = None
    stream: bool | None = None
    tools: list[_ToolName] | None = None


_decode_asked = msgspec.json.Decoder(_CallFields).decode


class Scope:
    """A stage, or with no name a whole trace."""

    __slots__ = ("children", "end_ns", "name", "outer", "runner", "start_ns", "trace")

    def __init__(self, trace: "Trace", name: str | None, outer: "Scope | None") -> None:
        self.trace = trace
        self.name = name
        self.outer = outer  # Whatever was current when it began.
        self.children: list[Scope] = []
        self.start_ns = time.monotonic_ns()
        self.end_ns: int | None = None
        self.runner: object = None  # The task or thread of the generator whose block this is.


class Trace:
    """It is recorded once its block has ended and its model calls are closed, in either order."""

    def __init__(
        self,
        outer: Scope | None,
        dimensions: dict[str, Any],
        to_record: Callable[["Trace"], Record],
    ) -> None:
        self.received_at = time.time()
        self.root = Scope(self, None, outer)
        self.dimensions = dimensions
        self.marks_ns: dict[str, int] = {}
        self.calls: list[ModelCall] = []
        self.error: type[BaseException] | None = None
        self.trace_parent = sinks.trace_parent()
        self.is_wanted = True  # The middleware traces all routes, and keeps those with a model.
        self.is_served = False  # By the middleware.
        self.status = 0  # Of the middleware's response.
        self.has_responded = False  # To its end. A framework stops short if the client has left.
        self.forwarded: tuple[int, ModelCall | None] | None = None
        self.answered_ns: int | None = None  # Background tasks may keep the block open after this.
        self._holders: set[object] = {self.root}
        self._unsent = [True]
        self._to_record = to_record
        self._record: Record | None = None

    def add_call(self, call: "ModelCall") -> None:
        self.calls.append(call)
        if len(self.calls) > _CALLS_WITH_BODIES:
            old = self.calls[-_CALLS_WITH_BODIES - 1]
            if not (self.forwarded and self.forwarded[1] is old):
                old.drop_body()

    def hold(self, holder: object) -> None:
        self._holders.add(holder)

    def release(self, holder: object) -> None:
        self._holders.discard(holder)
        if not self._holders and self.is_wanted:
            try:
                self._unsent.pop()  # Atomic, where two threads finish together.
            except IndexError:
                return
            if sinks.is_behind():
                for call in self.calls:
                    call.drop_body()
            sinks.send(self.record)
            if not self.is_served:
                sinks.write_now_if_expendable()

    def record(self) -> Record:
        """Called off the request's path."""
        if self._record is None:
            self._record = self._to_record(self)
        return self._record


class ModelCall(Tap):
    """One attempt at a model call, read from the bytes that pass through an HTTP client."""

    def __init__(
        self, scope: Scope, api: Api, host: str, path: str, body: bytes, headers: Mapping[str, str]
    ) -> None:
        self.started_ns = time.monotonic_ns()
        self.scope = scope
        self.host = host
        self.path = path
        try:
            self.asked = _decode_asked(body)
        except (ValueError, RecursionError):
            self.asked = _CallFields()
        super().__init__(api, api.asks_for_stream(path, self.asked.stream))
        # Both are read off the request's path, and go with the trace.
        self.body = body
        self.request_headers = headers
        self.keeps_prompt = sinks.keeps_prompts()
        self.instants_ns: dict[str, int] = {}  # Of the connection's steps, by httpcore's names.
        self.opening = ""  # Of the visible answer, for the middleware to know it by.
        if scope.trace.is_served:
            self.parser.reading.texts = []
        scope.trace.is_wanted = True
        scope.trace.add_call(self)
        scope.trace.hold(self)

    @property
    def has_answered(self) -> bool:
        return bool(
            self.parser.reading.first_visible_ns or (self.is_complete and not self.has_failed)
        )

    def drop_body(self) -> None:
        """To bound memory. Its record then has no fingerprints."""
        if not self.keeps_prompt:
            self.body = b""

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
        self.scope.trace.release(self)


def _kind_of(error_name: str, has_token: bool) -> FailureKind:
    if error_name.startswith(("Connect", "Pool")):
        return FailureKind.CONNECT
    if error_name.endswith("Timeout"):
        return FailureKind.STALL if has_token else FailureKind.FIRST_TOKEN_TIMEOUT
    return FailureKind.CUT
