"""One request and its response, as they unfold."""

import asyncio
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from itertools import pairwise

from ttft.apis import refusal
from ttft.apis.framing import MAX_EVENT_BYTES
from ttft.apis.stream import StreamParser
from ttft.net.endpoint import Timeouts
from ttft.net.rounds import MIN_GAP_NS
from ttft.record.record import Failure, FailureKind

_ERROR_BODY_BYTES = 1 << 16
# How long a finished answer may keep its response open before we stop waiting for it.
_AFTER_END_S = 1.0
_TOKENS_TO_TELL_PACE = 3
_OVERRUN_GRACE_NS = 3_000_000_000


class Until(Enum):
    """When to hang up, for a probe that needs only the start of an answer."""

    END = "end"
    FIRST_TOKEN = "first token"
    FIRST_VISIBLE = "first visible token"


@dataclass(frozen=True, slots=True)
class Overrun:
    """When to hang up on an answer that goes on past the tokens asked for, as it may never end.

    It gets as long as a stall would, or a few seconds once the run is over.
    """

    limit_tokens: int
    run_ends_ns: int | None = None

    def is_over(self, token_times_ns: list[int], stall_s: float, now_ns: int) -> bool:
        if len(token_times_ns) <= self.limit_tokens:
            return False
        passed_ns = token_times_ns[self.limit_tokens]
        if now_ns - passed_ns > stall_s * 1e9:
            return True
        if self.run_ends_ns is None:
            return False
        return now_ns - max(passed_ns, self.run_ends_ns) > _OVERRUN_GRACE_NS


class Exchange:
    """Judges a response, whichever protocol carries it. Without a parser it keeps the body."""

    def __init__(
        self,
        path: str,
        parser: StreamParser | None,
        timeouts: Timeouts,
        until: Until = Until.END,
        on_first_token: Callable[[], None] | None = None,
    ) -> None:
        self.parser = parser
        self.status = 0
        self.headers: dict[str, str] = {}
        self.body = bytearray()
        self.failure: Failure | None = None
        self.hung_up = False
        self.overrun: Overrun | None = None
        self.resends = 0  # Earlier tries that the server may have read.
        self.is_on_kept_connection = False  # One that has carried an answer before.
        self.first_read_tokens = 0
        self.started_ns = time.monotonic_ns()
        self.sent_ns: int | None = None
        self.headers_ns: int | None = None
        self.last_byte_ns: int | None = None

        self._path = path
        self._timeouts = timeouts
        self._until = until
        self._on_first_token = on_first_token
        self._inflate: zlib._Decompress | None = None
        self._awaits_start = True
        self.on_slow_stream: Callable[[], None] | None = None
        self._hang_up_timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self.done: asyncio.Future[None] = self._loop.create_future()
        first_check_s = min(timeouts.first_token_s, timeouts.stall_s, 2 * _AFTER_END_S)
        self._timer = self._loop.call_later(first_check_s, self._check_time)

    def on_headers(self, status: int, headers: dict[str, str], at_ns: int) -> None:
        self.status, self.headers, self.headers_ns = status, headers, at_ns
        encoding = headers.get("content-encoding", "identity").lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            self._inflate = zlib.decompressobj(32 + zlib.MAX_WBITS)
        elif encoding != "identity":
            self.fail(
                FailureKind.MALFORMED, f"The response is {encoding}-encoded; ttft reads gzip."
            )

    @property
    def compressed(self) -> bool:
        return self._inflate is not None

    def on_body(self, data: bytes, at_ns: int) -> None:
        if self.done.done():
            return None
        self.last_byte_ns = at_ns
        if self._inflate:
            try:
                data = self._inflate.decompress(data, MAX_EVENT_BYTES)
            except zlib.error:
                return self.fail(FailureKind.MALFORMED, "The response's gzip data is damaged.")
            if self._inflate.unconsumed_tail:
                return self.fail(FailureKind.MALFORMED, "One read unpacks to more than 16 MiB.")
        parser = self.parser
        if parser is None or not parser.event_count:
            limit = _ERROR_BODY_BYTES if parser else MAX_EVENT_BYTES
            self.body += data[: limit - len(self.body)]
        if parser is None or self.status != 200:
            return None
        parser.feed(data, at_ns)
        if parser.malformed or parser.reading.error:
            self.on_end()
        elif self._awaits_start and parser.reading.token_times_ns:
            self._on_early_token(parser, at_ns)

    def _on_early_token(self, parser: StreamParser, at_ns: int) -> None:
        times_ns = parser.reading.token_times_ns
        if not self.first_read_tokens and self._on_first_token:
            self._on_first_token()
        if at_ns == times_ns[0]:
            self.first_read_tokens = len(times_ns)
        if self._until is not Until.END:
            if self._until is Until.FIRST_TOKEN or parser.reading.first_visible_ns is not None:
                self._loop.call_soon(self.hang_up)  # The rest of this read may end the response.
        elif len(times_ns) >= _TOKENS_TO_TELL_PACE and at_ns > times_ns[0]:
            self._awaits_start = False
            # Tokens that were read together show a gap of 0, which says nothing of the pace.
            gaps_ns = [later - ns for ns, later in pairwise(times_ns) if later > ns]
            if self.on_slow_stream and min(gaps_ns, default=0) >= MIN_GAP_NS:
                self.on_slow_stream()

    def on_end(self) -> None:
        """The body is complete."""
        if self.parser and not self.done.done():
            self.failure = self._judge(self.parser)
        self._finish()

    def _judge(self, parser: StreamParser) -> Failure | None:
        if self.status != 200:
            path = self._path.partition("?")[0]
            return refusal.status_failure(self.status, self.headers, bytes(self.body), path)
        parser.finish()
        reading = parser.reading
        if reading.error:
            return refusal.stream_failure(reading.error, reading.error_status)
        one_json_body = "application/json" in self.headers.get("content-type", "") and (
            "content-length" in self.headers and parser.event_count == 1 and reading.token_times_ns
        )
        if one_json_body or not (
            parser.event_count or self.body.lstrip().startswith((b"data", b"event", b":"))
        ):
            return refusal.not_a_stream(bytes(self.body))
        if parser.malformed:
            message = f"The stream can't be read: {parser.malformed}. Check --api."
            return Failure(FailureKind.MALFORMED, message)
        if not reading.ended:
            return Failure(FailureKind.CUT, "The stream stopped before the API's own ending.")
        return None

    def on_cut(self, reset: bool) -> None:
        """The connection went away in mid-response."""
        how = "reset" if reset else "closed"
        if self.status not in (0, 200):
            self.on_end()
        elif self.status:
            self.fail(FailureKind.CUT, f"The connection was {how} in the middle of the answer.")
        else:
            hint = "" if self.is_on_kept_connection else " Does it want https://?"
            self.fail(FailureKind.CUT, f"The server {how} the connection without answering.{hint}")

    def fail(self, kind: FailureKind, message: str) -> None:
        if not self.done.done():
            self.failure = Failure(kind, message)
            self._finish()

    def hang_up(self) -> None:
        if not self.done.done():
            self.hung_up = True
            self._finish()

    def hang_up_after(self, seconds: float) -> None:
        self._hang_up_timer = self._loop.call_later(seconds, self.hang_up)

    def cancel_timers(self) -> None:
        self._timer.cancel()
        if self._hang_up_timer:
            self._hang_up_timer.cancel()

    def _finish(self) -> None:
        if not self.done.done():
            self.done.set_result(None)

    def _check_time(self) -> None:
        """One lazy timer rather than one a token. Pings don't count as progress."""
        reading = self.parser.reading if self.parser else None
        if reading and reading.token_times_ns:
            since_ns, limit_s = reading.token_times_ns[-1], self._timeouts.stall_s
            kind, message = FailureKind.STALL, "The answer stalled for {:g} s (--stall-timeout)."
        else:
            since_ns, limit_s = self.started_ns, self._timeouts.first_token_s
            kind = FailureKind.FIRST_TOKEN_TIMEOUT
            message = "No first token within {:g} s (--first-token-timeout)."
        now_ns = time.monotonic_ns()
        if reading and reading.ended and now_ns - reading.now_ns > _AFTER_END_S * 1e9:
            return self.on_end()
        times_ns = reading.token_times_ns if reading else []
        if self.overrun and self.overrun.is_over(times_ns, self._timeouts.stall_s, now_ns):
            return self.hang_up()
        left_s = limit_s - (now_ns - since_ns) / 1e9
        if left_s <= 0:
            return self.fail(kind, message.format(limit_s))
        wait_s = min(left_s, self._timeouts.stall_s, 2 * _AFTER_END_S)
        self._timer = self._loop.call_later(max(wait_s, 0.001), self._check_time)
