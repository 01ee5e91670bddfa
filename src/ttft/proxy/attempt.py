"""One try at a request, on one upstream. The answer gathers here until the relay takes it."""

import asyncio
import time
from http import HTTPStatus
from typing import Protocol

from ttft.net.connection import Connection, Handshake, Receiver
from ttft.net.dial import FailureError, connect
from ttft.net.pool import STALE_WITHIN_NS
from ttft.net.wire import LAST_CHUNK, Headers, ResponseReader, as_chunks
from ttft.proxy.messages import Incoming
from ttft.proxy.upstream import Upstream
from ttft.record.record import Failure, FailureKind
from ttft.schedule.replica import Ticket
from ttft.servers.tap import Tap

# One read may hold thousands of events, and a compressed one a thousand times as many. Parsing
# them on end would stall other requests. So it is done in pieces, with a rest after each slice.
_PIECE_BYTES = 1 << 12
_COMPRESSED_PIECE_BYTES = 48
_SLICE_S = 0.001
_REST_FACTOR = 2


class Owner(Protocol):
    def on_progress(self, attempt: "Attempt") -> None: ...
    def on_room_to_send(self) -> None: ...


class _Nobody:
    """Owns a closed attempt. A cycle would leave each request's memory to the collector."""

    def on_progress(self, attempt: "Attempt") -> None: ...
    def on_room_to_send(self) -> None: ...


class Attempt(ResponseReader):
    def __init__(
        self, owner: Owner, upstream: Upstream, request: Incoming, tap: Tap | None
    ) -> None:
        super().__init__(
            asks_for_head_only=request.method == b"HEAD", asks_to_upgrade=request.is_websocket
        )
        self.upstream, self.tap = upstream, tap
        self.ticket: Ticket | None = None
        self.started_ns = self.at_ns = time.monotonic_ns()
        self.sent_ns: int | None = None
        self.handshake: Handshake | None = None
        self.parts: list[bytes] = []  # Of the body, not yet passed on.
        self.tapped_parts = 0
        self.asks_usage = False  # Though the client did not.
        self.is_closed = False
        self.was_stale = False  # Its connection had been closed while idle, and it may be repeated.
        self.failure: Failure | None = None
        self.is_between_chunks = False  # All that was read ends with a whole HTTP chunk.

        self._owner, self._request = owner, request
        self._connection: Connection | None = None
        self._dialing: asyncio.Task[None] | None = None
        self._sent_parts = 0
        self._is_chunked = self._has_sent_all = False
        self._wants_reading = True
        self._unparsed = b""  # Of the last read. No more is read meanwhile.

    @property
    def is_over(self) -> bool:
        return self.is_complete or self.failure is not None

    @property
    def can_send(self) -> bool:
        return self._connection is not None and not self._connection.is_sending

    @property
    def is_tunnel(self) -> bool:
        return self.status == HTTPStatus.SWITCHING_PROTOCOLS

    @property
    def is_silent(self) -> bool:
        """Whether a model was asked, and has given neither a token nor a refusal."""
        if self.tap is None or self.is_over or self.tap.parser.reading.token_times_ns:
            return False
        return not self.status or (self.tap.is_readable and not self.tap.parser.malformed)

    @property
    def has_body(self) -> bool:
        return self._request.method != b"HEAD" and self.status not in (204, 304)

    @property
    def _may_reuse_connection(self) -> bool:
        if not (self.keeps_alive and self._has_sent_all) or self._unparsed:
            return False
        was_stream = "content-length" not in self.named
        return not (was_stream and self.upstream.may_close_unannounced(self.named.get("server")))

    def start(self, needs_new_connection: bool) -> None:
        self.upstream.in_flight += 1
        # A body that can't be sent twice is not risked on a connection that may be stale.
        may_reuse = self._request.is_complete and self._request.is_kept
        if may_reuse and not needs_new_connection and (connection := self.upstream.idle.take()):
            self._begin(connection)
        else:
            self._dialing = asyncio.create_task(self._dial())

    def send_more(self) -> None:
        self._send(b"")

    def send_raw(self, data: bytes) -> None:
        if self._connection:
            self._connection.send(data)

    def set_reading(self, is_wanted: bool) -> None:
        self._wants_reading = is_wanted
        if self._connection:
            self._connection.set_reading(is_wanted and not self._unparsed)

    def divert(self, receiver: Receiver) -> None:
        """Have the rest of the answer go there, as later tokens."""
        if self._connection:
            self._connection.receiver = receiver
            self._connection.read_in(self.upstream.later_tokens)

    def close(self) -> None:
        """Cutting the connection is how a server is told to stop."""
        if self.is_closed:
            return
        self.is_closed = True
        self.release()
        self._owner = _Nobody()
        self.upstream.in_flight -= 1
        if self._request.method == b"POST":  # A client that polls a page keeps no model loaded.
            self.upstream.used_s = time.monotonic()
        if self._dialing:
            self._dialing.cancel()
        connection, self._connection = self._connection, None
        if connection and self._may_reuse_connection and not connection.is_sending:
            self.upstream.keep_connection(connection)
        elif connection:
            connection.close()

    async def _dial(self) -> None:
        try:
            connection = await connect(self.upstream.endpoint)
        except FailureError as error:
            self._dialing = None
            if error.failure.kind is not FailureKind.CLIENT_LIMIT:
                self.upstream.eject(error.failure.message)
            return self._fail(error.failure)
        self._dialing, self.handshake = None, connection.handshake
        self._begin(connection)
        self._owner.on_room_to_send()

    def _begin(self, connection: Connection) -> None:
        request, framing = self._request, Headers()
        self._connection, connection.receiver = connection, self
        if request.is_complete:
            if request.size_bytes or request.method not in (b"GET", b"HEAD", b"OPTIONS", b"DELETE"):
                framing = [(b"content-length", b"%d" % request.size_bytes)]
        elif length := request.named.get(b"content-length"):
            framing = [(b"content-length", length)]
        else:
            framing, self._is_chunked = [(b"transfer-encoding", b"chunked")], True
        self._send(self.upstream.head_for(request, framing))

    def _send(self, head: bytes) -> None:
        request = self._request
        if self._connection is None or self._has_sent_all:
            return
        parts, self._has_sent_all = request.parts[self._sent_parts :], request.is_complete
        if not request.is_kept:
            request.parts.clear()
        self._sent_parts = len(request.parts)
        if self._is_chunked:
            parts = [as_chunks(parts), LAST_CHUNK if request.is_complete else b""]
        self._connection.send(b"".join([head, *parts]))

    @property
    def _piece_bytes(self) -> int:
        tap, unparsed = self.tap, self._unparsed
        if tap and not self.status:  # The head comes first, as it tells how the rest is encoded.
            return unparsed.find(b"\r\n\r\n") + 4 if b"\r\n\r\n" in unparsed else len(unparsed)
        if not (tap and tap.is_readable):
            return len(unparsed)
        return _COMPRESSED_PIECE_BYTES if tap.is_compressed else _PIECE_BYTES

    def _parse(self, may_rest: bool = True) -> None:
        started_s = time.monotonic()
        while self._unparsed and not (self.is_closed or self.failure):
            if may_rest and (spent_s := time.monotonic() - started_s) > _SLICE_S:
                asyncio.get_running_loop().call_later(_REST_FACTOR * spent_s, self._parse)
                break
            self._parse_piece()
        self.set_reading(self._wants_reading)

    def _parse_piece(self) -> None:
        size_bytes, had_head = self._piece_bytes, bool(self.status)
        piece, self._unparsed = self._unparsed[:size_bytes], self._unparsed[size_bytes:]
        is_http = self.feed(piece)
        # The parser tells nothing of a chunk's size before that line has ended.
        self.is_between_chunks &= piece.endswith(b"\n") and not self._unparsed
        if not is_http:
            name = self.upstream.name
            message = f"The answer of {name} is not HTTP. Check http:// against https://."
            self._fail(Failure(FailureKind.MALFORMED, message))
        elif had_head or not self._unparsed:
            self._owner.on_progress(self)

    def _fail(self, failure: Failure) -> None:
        self.failure = failure
        if self.tap:
            self.tap.failure = failure.kind
        self._owner.on_progress(self)

    # The connection calls these.

    def on_sent(self, at_ns: int) -> None:
        self.sent_ns = self.sent_ns or at_ns
        self._owner.on_room_to_send()

    def on_bytes(self, data: bytes, at_ns: int) -> None:
        if at_ns > self.at_ns:
            self.at_ns = at_ns
        self._unparsed += data
        self._parse()

    def on_closed(self, reset: bool) -> None:
        if self._connection and self._connection.was_closed_unread and not self.received_bytes:
            self.sent_ns = None
        self._connection = None
        self._parse(may_rest=False)  # A reset may come right behind a read.
        if self.is_closed:
            return
        self.at_ns = time.monotonic_ns()
        if not (self.handshake or self.received_bytes):
            is_soon = self.at_ns - self.started_ns < STALE_WITHIN_NS
            self.was_stale = self.sent_ns is None or (is_soon and self._request.only_reads)
            self.upstream.has_closed_unannounced |= is_soon and not self.was_stale
        if self.ends_by_closing and not reset:
            self.is_complete = True
            self._owner.on_progress(self)
        else:
            how = "in the middle of its answer" if self.status else "without answering"
            self._fail(Failure(FailureKind.CUT, f"{self.upstream.name} hung up {how}."))

    # The parser calls these.

    def on_head(self) -> None:
        if self.tap:
            self.tap.on_headers(self.status, self.named, self.at_ns)
            if self.tap.unknown_encoding and self.tap.is_stream and self.status == HTTPStatus.OK:
                self.upstream.warn_of_encoding(self.tap.unknown_encoding)

    def on_chunk_header(self) -> None:
        self.is_between_chunks = False

    def on_chunk_complete(self) -> None:
        self.is_between_chunks = True

    def on_body(self, part: bytes) -> None:
        self.parts.append(part)
