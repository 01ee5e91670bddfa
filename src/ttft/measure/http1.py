"""HTTP/1.1 over a connection."""

import httptools

from ttft.measure.connection import Connection
from ttft.measure.exchange import Exchange
from ttft.record.record import FailureKind

_MAX_HEAD_BYTES = 1 << 17


def encode_request(method: str, target: str, headers: dict[str, str], body: bytes) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    length = f"content-length: {len(body)}\r\n" if body else ""
    return f"{method} {target} HTTP/1.1\r\n{lines}{length}\r\n".encode() + body


class Http1Response:
    """Receives one response from a connection, on behalf of an exchange."""

    def __init__(self, connection: Connection, exchange: Exchange) -> None:
        self.keeps_connection = False
        self.received_bytes = 0
        self._connection = connection
        self._exchange = exchange
        self._parser = httptools.HttpResponseParser(self)
        self._headers: dict[str, str] = {}
        self._at_ns = exchange.started_ns

    def on_sent(self, at_ns: int) -> None:
        self._exchange.sent_ns = max(at_ns, self._exchange.started_ns)

    def on_bytes(self, data: bytes, at_ns: int) -> None:
        if at_ns > self._at_ns:  # A step of the wall clock must not turn time back.
            self._at_ns = at_ns
        self.received_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.keeps_connection = False
            self._refuse()
        if not self._exchange.status and self.received_bytes > _MAX_HEAD_BYTES:
            self._refuse()

    def release(self) -> None:
        """Break the cycle with the parser, so that memory is freed without the collector."""
        self._connection.receiver = None
        del self._parser

    def _refuse(self) -> None:
        message = "The server's answer is not HTTP. Check the port, and http:// against https://."
        self._exchange.fail(FailureKind.MALFORMED, message)

    def on_closed(self, reset: bool) -> None:
        has_framing = "content-length" in self._headers or "transfer-encoding" in self._headers
        if self._exchange.status and not has_framing and not reset:
            self._exchange.on_end()
        else:
            self._exchange.on_cut(reset)

    # httptools calls the rest.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self._exchange.on_headers(status, self._headers, self._at_ns)

    def on_body(self, data: bytes) -> None:
        self._exchange.on_body(data, self._at_ns)

    def on_message_complete(self) -> None:
        if self._exchange.status:  # Not an interim response such as 103.
            keep_alive = self._parser.should_keep_alive()
            self.keeps_connection = keep_alive and not self._connection.is_sending
            self._exchange.on_end()
