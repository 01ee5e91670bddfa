"""HTTP/1.1 over a connection."""

import httptools

from ttft.net.channel import Channel, Outgoing
from ttft.net.connection import Connection
from ttft.record.record import FailureKind

_MAX_HEAD_BYTES = 1 << 17


class Http1(Channel):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._parser: httptools.HttpResponseParser | None = None
        self._headers: dict[str, str] = {}
        self._settle_opening(None)

    def _send(self, request: Outgoing) -> None:
        self._parser, self._headers = httptools.HttpResponseParser(self), {}
        lines = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        length = f"content-length: {len(request.body)}\r\n" if request.body else ""
        head = f"{request.method} {request.target} HTTP/1.1\r\n{lines}{length}\r\n"
        self.connection.send(head.encode() + request.body)

    def end(self) -> None:
        self._parser = None  # Breaks a cycle, so that memory is freed without the collector.
        super().end()

    def _receive(self, data: bytes) -> None:
        if self._parser is None or self._exchange is None:  # Nobody asked for this.
            return self.close()
        try:
            self._parser.feed_data(data)
            if self._exchange.status or self.received_bytes <= _MAX_HEAD_BYTES:
                return None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.is_reusable = False
        message = "The server's answer is not HTTP. Check the port, and http:// against https://."
        self._exchange.fail(FailureKind.MALFORMED, message)

    def on_closed(self, reset: bool) -> None:
        has_framing = "content-length" in self._headers or "transfer-encoding" in self._headers
        if self._exchange and self._exchange.status and not has_framing and not reset:
            self._exchange.on_end()
        else:
            super().on_closed(reset)

    # httptools calls the rest, from within `_receive`.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        assert self._parser and self._exchange
        if (status := self._parser.get_status_code()) >= 200:
            self._exchange.on_headers(status, self._headers, self._at_ns)

    def on_body(self, data: bytes) -> None:
        assert self._exchange
        self._exchange.on_body(data, self._at_ns)

    def on_message_complete(self) -> None:
        assert self._parser and self._exchange
        if self._exchange.status:  # Not an interim response such as 103.
            self.is_reusable = self._parser.should_keep_alive()
            self._exchange.on_end()
