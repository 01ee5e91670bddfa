"""One client's connection: reading its requests, and having them answered in turn."""

import asyncio
import contextlib
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol, cast

import httptools

from ttft.net.wire import Headers, encode_head
from ttft.proxy.messages import MAX_HEAD_BYTES, Incoming, Reply, error_reply

_UNSENT_BYTES = 1 << 16  # Past this, the upstream is made to wait for the client.
_LINGER_S = 2.0
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER: on, for no time.
_FIRST_CHECK_S = 0.001
_LONGEST_CHECK_S = 0.5
_HALF_CLOSE_WITHIN_S = 0.1  # Of its request, for a client that can't be probed.
_STATUS_LINE_START = b"H"
_CHUNK_SIZE_PADDING = b"0"


class Handler(Protocol):
    def start(self) -> None: ...
    def on_request_data(self) -> None: ...
    def on_client_pressure(self, is_behind: bool) -> None: ...
    def on_hang_up(self) -> None: ...


class Front(asyncio.Protocol):
    def __init__(
        self, handler_for: Callable[[Incoming, "Front"], Handler], fronts: set["Front"]
    ) -> None:
        self.active_s = time.monotonic()
        self.is_behind = False
        self.tunnel: Callable[[bytes], None] | None = None
        self._handler_for, self._fronts = handler_for, fronts
        self._parser = httptools.HttpRequestParser(self)
        self._requests: deque[Incoming] = deque()
        self._handler: Handler | None = None
        self._target, self._headers = b"", Headers()
        self._arriving: Incoming | None = None
        self._head_bytes = 0
        self._is_held = self._is_paused = self._is_done = False
        self._has_sent_its_last = False  # The client has closed, or only its sending half.
        self._probe = _STATUS_LINE_START  # What could be written now without changing the answer.
        self._has_begun_status_line = False

    @property
    def is_busy(self) -> bool:
        return self._handler is not None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_UNSENT_BYTES)
        self._fronts.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._fronts.discard(self)
        self._drop_requests()

    def eof_received(self) -> bool:
        """A client that has left and one that awaits its answer look alike, until a byte is sent.

        The first then resets the connection. Returns whether to keep it open.
        """
        if self.tunnel or not (self._requests and self._requests[0].is_complete):
            return False
        if not self._has_sent_its_last:
            if not self._probe and time.monotonic() - self.active_s > _HALF_CLOSE_WITHIN_S:
                return False
            self._has_sent_its_last = True
            self.write(self._probe)
            self._has_begun_status_line = self._probe == _STATUS_LINE_START
            self._watch_for_reset(_FIRST_CHECK_S)
        return True

    def _watch_for_reset(self, next_in_s: float) -> None:
        """The loop no longer reads this socket, and so would not notice."""
        if self._transport.is_closing():
            return
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.abort()
        else:
            then_s = min(2 * next_in_s, _LONGEST_CHECK_S)
            asyncio.get_running_loop().call_later(next_in_s, self._watch_for_reset, then_s)

    def pause_writing(self) -> None:
        self._on_pressure(True)

    def resume_writing(self) -> None:
        self._on_pressure(False)
        self._advance()

    def data_received(self, data: bytes) -> None:
        if self._is_done:
            return None
        if self.tunnel:
            return self.tunnel(data)
        self.active_s = time.monotonic()
        if self._arriving is None:
            self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._on_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            return self._refuse(400, "That is not an HTTP/1.1 request. The proxy speaks no TLS.")
        if self._head_bytes > MAX_HEAD_BYTES:
            return self._refuse(431, "The headers are larger than the limit of 64 KiB.")
        if self._handler:
            self._handler.on_request_data()
        self._advance()

    def begin_answer(self, is_chunked: bool) -> None:
        self._probe = _CHUNK_SIZE_PADDING if is_chunked else b""

    def stop_keeping_alive(self) -> None:
        for request in self._requests:
            request.keeps_alive = False

    def write(self, data: bytes) -> None:
        if self._has_begun_status_line:
            self._has_begun_status_line = False
            data = data.removeprefix(_STATUS_LINE_START)
        if not self._transport.is_closing():
            self._transport.write(data)

    def reply(self, reply: Reply) -> None:
        request = self._requests[0]
        keeps_alive = request.keeps_alive and request.is_complete
        body = b"" if request.method == b"HEAD" else reply.body
        self.write(reply.head(keeps_alive) + body)
        self.finish(keeps_alive)

    def finish(self, keeps_alive: bool) -> None:
        """The answer to the first request has been written."""
        request, self._handler = self._requests.popleft(), None
        self.active_s = time.monotonic()
        self._probe = _STATUS_LINE_START
        self.hold_reading(False)
        is_last = self._has_sent_its_last and not self._requests
        if is_last or not (keeps_alive and request.is_complete):
            self._close_gently()
        elif self._requests:
            asyncio.get_running_loop().call_soon(self._advance)

    def cut(self, is_framed: bool) -> None:
        """End an answer short. One that has no length and no chunks needs a reset to show that."""
        self._handler = None
        self._drop_requests()
        if not is_framed:
            self._reset_on_close()
        self._transport.close()

    def abort(self) -> None:
        self._drop_requests()
        self._reset_on_close()
        self._transport.abort()

    def _reset_on_close(self) -> None:
        with contextlib.suppress(OSError, AttributeError):
            sock = self._transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def hold_reading(self, is_held: bool) -> None:
        self._is_held = is_held
        self._pace_reading()

    def _pace_reading(self) -> None:
        is_paused = self._is_held or len(self._requests) > 1
        if is_paused != self._is_paused and not self._transport.is_closing():
            if is_paused:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()
            self._is_paused = is_paused

    def _advance(self) -> None:
        is_free = self._handler is None and not self.is_behind
        if is_free and self._requests and self._requests[0].can_start:
            self._handler = self._handler_for(self._requests[0], self)
            self._handler.start()
        self._pace_reading()

    def _on_pressure(self, is_behind: bool) -> None:
        self.is_behind = is_behind
        if self._handler:
            self._handler.on_client_pressure(is_behind)

    def _on_upgrade(self, rest: bytes) -> None:
        """The parser stops at any offer to change protocol, and would lose the request's body.

        Java's client and `curl --http2` offer HTTP/2 this way. That is declined, and read again.
        """
        self._parser, request = httptools.HttpRequestParser(self), self._requests[-1]
        if request.is_websocket or request.method == b"CONNECT":
            request.keeps_alive = False
            return self._advance()
        self._requests.pop()
        headers = [pair for pair in request.headers if pair[0].lower() != b"upgrade"]
        first_line = b"%b %b HTTP/1.1" % (request.method, request.origin + request.target)
        self.data_received(encode_head(first_line, headers) + rest)

    def _refuse(self, status: int, message: str) -> None:
        if not self._handler:
            reply = error_reply(status, message)
            self.write(reply.head(keeps_alive=False) + reply.body)
        self._close_gently()

    def _close_gently(self) -> None:
        """Closing on unread bytes would send a reset, which can overtake the answer."""
        self._drop_requests()
        if not self._transport.is_closing():
            self.hold_reading(False)
            with contextlib.suppress(OSError):
                self._transport.write_eof()
            asyncio.get_running_loop().call_later(_LINGER_S, self._transport.close)

    def _drop_requests(self) -> None:
        self._is_done = True
        self._requests.clear()
        handler, self._handler = self._handler, None
        if handler:
            handler.on_hang_up()

    # httptools calls the rest, from within `data_received`.

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        is_http10 = parser.get_http_version() == "1.0"
        keeps_alive = parser.should_keep_alive() and not is_http10
        request = Incoming(parser.get_method(), self._target, headers, is_http10, keeps_alive)
        size_bytes = len(self._target) + sum(len(name) + len(value) for name, value in headers)
        self._head_bytes = size_bytes if size_bytes > MAX_HEAD_BYTES else 0
        self._arriving, self._target, self._headers = request, b"", []
        if b"expect" in request.named and not (self._requests or is_http10):
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._requests.append(request)

    def on_body(self, part: bytes) -> None:
        assert self._arriving
        self._arriving.parts.append(part)
        self._arriving.size_bytes += len(part)

    def on_message_complete(self) -> None:
        assert self._arriving
        self._arriving.is_complete, self._arriving = True, None
