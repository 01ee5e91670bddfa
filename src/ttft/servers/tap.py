"""Reading a model call that someone else makes, from the bytes that pass by."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Mapping

from ttft.apis.api import Api
from ttft.apis.events import Event, read_error
from ttft.apis.refusal import kind_of_status
from ttft.apis.stream import StreamParser, decode_json
from ttft.record.record import Failure, FailureKind, Record
from ttft.servers.gateways import read_headers
from ttft.servers.known import server_of_answer
from ttft.servers.llama_server import LLAMA_SERVER
from ttft.servers.server import Server
from ttft.servers.sglang import SGLANG
from ttft.servers.vllm import VLLM

_MAX_WHOLE_BYTES = 1 << 20
# An answer that inflates to more than so much, and so many times its size, is not read to its end.
_INFLATED_BYTES = 1 << 22
_INFLATION = 100
_MAX_KEPT_STREAM_BYTES = 1 << 22
MAX_TIMED_EVENTS = 1 << 15  # Later ones are only counted, so that memory stays flat.


class Tap:
    """Bad input never raises: what can't be read is unknown."""

    def __init__(self, api: Api, is_stream: bool, keeps_answer: bool = False) -> None:
        self.api, self.is_stream = api, is_stream
        self.parser = StreamParser(api)
        self.parser.reading.texts = [] if keeps_answer else None
        self._kept_bytes = 0
        self.status = 0
        self.response_headers: Mapping[str, str] = {}
        self.headers_ns: int | None = None
        self.end_ns: int | None = None
        self.failure: FailureKind | None = None  # Of the connection.
        self.is_complete = False
        self.is_readable = False
        self._unread_ns: int | None = None  # When a body that can't be read began.
        self.unknown_encoding: str | None = None
        self._untimed_events = 0
        self._last_untimed_ns = 0
        self._whole = bytearray()
        self._inflate: zlib._Decompress | None = None
        self._inflatable_bytes = _INFLATED_BYTES

    @property
    def has_failed(self) -> bool:
        return bool(self.failure or self.status >= 400 or self.parser.reading.error)

    @property
    def answer(self) -> str | None:
        """If it was kept, and is text alone."""
        reading = self.parser.reading
        texts = reading.texts if reading.ended and not reading.has_action else None
        return "".join(each for each in texts if isinstance(each, str)) if texts else None

    @property
    def is_compressed(self) -> bool:
        return self._inflate is not None

    def on_headers(self, status: int, headers: Mapping[str, str], at_ns: int) -> None:
        self.headers_ns, self.status = at_ns, status
        self.response_headers = headers
        encoding = headers.get("content-encoding", "").strip().lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            self._inflate = zlib.decompressobj(32 + zlib.MAX_WBITS)
        elif encoding not in ("", "identity"):
            self.unknown_encoding = encoding
        kind = headers.get("content-type", "")
        self.is_stream |= "event-stream" in kind or "ndjson" in kind
        # An API that must be asked for events in the query streams one JSON array otherwise.
        is_one_array = self.is_stream and self.api.stream_query and "application/json" in kind
        self.is_readable = status == 200 and not (self.unknown_encoding or is_one_array)

    def feed(self, data: bytes, at_ns: int) -> None:
        if not self.is_readable:
            self._unread_ns = self._unread_ns or at_ns
            return
        if self._inflate:
            self._inflatable_bytes += _INFLATION * len(data)
            most_bytes = min(self._inflatable_bytes, _INFLATED_BYTES)
            try:
                data = self._inflate.decompress(data, most_bytes)
            except zlib.error:
                self.is_readable = False
                return
            self._inflatable_bytes -= len(data)
            self.is_readable = len(data) < most_bytes
        if self.is_stream:
            if self.parser.reading.texts is not None:
                self._kept_bytes += len(data)
                if self._kept_bytes > _MAX_KEPT_STREAM_BYTES:
                    self.parser.reading.texts = None
            self.parser.feed(data, at_ns)
            self._limit_times()
        else:
            self._whole += data[: _MAX_WHOLE_BYTES - len(self._whole)]

    def feed_each(self, parts: list[bytes], times_ns: list[int]) -> None:
        """The same as feeding them in turn."""
        if self.is_readable and self.is_stream and not self._inflate:
            self.parser.feed_each(parts, times_ns)
            self._limit_times()
        else:
            for part, at_ns in zip(parts, times_ns, strict=True):
                self.feed(part, at_ns)

    def _limit_times(self) -> None:
        if len(times_ns := self.parser.reading.token_times_ns) > MAX_TIMED_EVENTS:
            self._untimed_events += len(times_ns) - MAX_TIMED_EVENTS
            self._last_untimed_ns = times_ns[-1]
            del times_ns[MAX_TIMED_EVENTS:]

    def fill(self, record: Record, since_ms: Callable[[int], float], keeps_gaps: bool) -> None:
        """Once the call is over. `since_ms` gives an instant as the record counts it."""
        reading = self.parser.reading
        if self.is_complete:
            self.parser.finish()
        if self._whole and isinstance(answer := decode_json(bytes(self._whole)), dict):
            if error := answer.get("error"):
                read_error(error, reading)
            with contextlib.suppress(AttributeError, TypeError):
                self.parser.last_event = answer
                self.api.read_event(self.api.as_last_event(answer), reading)
        times_ns, visible_ns = reading.token_times_ns, reading.first_visible_ns
        unread_ns = self._unread_ns if self.is_stream else self.is_complete and self.end_ns
        is_opaque = self.is_stream and self.unknown_encoding  # Its first bytes may hold no token.
        if not times_ns and self.status == 200 and unread_ns and not is_opaque:
            times_ns, visible_ns = [unread_ns], unread_ns
        record.failure = self._failure()
        record.hung_up = not (record.failure or self.is_complete or reading.ended)
        record.headers_ms = self.headers_ns and since_ms(self.headers_ns)
        if times_ns:
            record.ttft_ms = since_ms(times_ns[0])
            record.ttfv_ms = visible_ns and since_ms(visible_ns)
        if not record.hung_up:
            record.e2e_ms = self.end_ns and since_ms(self.end_ns)
        elif reading.token_times_ns:
            record.last_token_ms = since_ms(self._last_untimed_ns or times_ns[-1])
        record.input_tokens, record.cached_tokens = reading.input_tokens, reading.cached_tokens
        record.output_tokens = reading.output_tokens
        record.reasoning_tokens = reading.reasoning_tokens
        record.reasoning_events, record.server = reading.reasoning_events, reading.server
        record.buffered = bool(times_ns) and (reading.buffered or not self.is_stream)
        record.tokens_with_first = None if self._untimed_events else reading.tokens_with_first
        read_headers(record, self.response_headers)
        if keeps_gaps and not self._untimed_events:
            record.token_gaps_ms = [(b - a) // 1000 / 1000 for a, b in itertools.pairwise(times_ns)]
        elif len(times_ns) > 1:
            tokens = (record.output_tokens or 0) - record.hidden_reasoning_tokens
            gaps = max(tokens, len(times_ns) + self._untimed_events) - 1
            last_ns = self._last_untimed_ns or times_ns[-1]
            record.mean_gap_ms = round((last_ns - times_ns[0]) / 1e6 / gaps, 3)

    def _failure(self) -> Failure | None:
        """A server's own words may quote a key or a prompt, so they are not kept."""
        reading = self.parser.reading
        if self.status >= 400:
            return Failure(kind_of_status(self.status, ""), f"HTTP {self.status}.", self.status)
        if self.failure:
            return Failure(self.failure, "The call did not get through to its end.")
        if reading.error:
            message = "The stream ended in an error."
            return Failure(FailureKind.STREAM_ERROR, message, reading.error_status)
        if self.is_complete and self.is_readable and self.parser.event_count and not reading.ended:
            return Failure(FailureKind.CUT, "The stream stopped before the API's own ending.")
        return None

    def server_kind(self, host: str) -> str | None:
        """The name of the server, as far as this one answer gives it away."""
        parser, server_header = self.parser, self.response_headers.get("server")
        server = (
            server_of_answer(host, self.api, server_header, parser.reading.server)
            or _server_of_event(parser.first_event)
            or _server_of_event(parser.last_event)
        )
        return server.name if server else None


def _server_of_event(event: Event) -> Server | None:
    """By the fields that each adds to OpenAI's."""
    choices, timings = event.get("choices"), event.get("timings")
    choice = choices[0] if isinstance(choices, list) and choices else None
    choice = choice if isinstance(choice, dict) else {}
    if isinstance(timings, dict) and "prompt_ms" in timings:
        return LLAMA_SERVER
    if "matched_stop" in choice:
        return SGLANG
    if str(event.get("system_fingerprint")).startswith("vllm-") or "prompt_token_ids" in event:
        return VLLM
    return None
