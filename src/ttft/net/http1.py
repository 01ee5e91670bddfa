"""HTTP/1.1 over a connection."""

from ttft.net.channel import Channel, Outgoing
from ttft.net.connection import Connection
from ttft.net.exchange import Exchange
from ttft.net.wire import ResponseReader, encode_request_head
from ttft.record.record import FailureKind

_NOT_HTTP = "The server's answer is not HTTP. Check the port, and http:// against https://."


class _Response(ResponseReader):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self.exchange = exchange
        self.at_ns = 0

    def on_head(self) -> None:
        self.exchange.on_headers(self.status, self.named, self.at_ns)

    def on_body(self, part: bytes) -> None:
        self.exchange.on_body(part, self.at_ns)


class Http1(Channel):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._response: _Response | None = None
        self._settle_opening(None)

    def _send(self, request: Outgoing) -> None:
        assert self._exchange
        self._response = _Response(self._exchange)
        headers = request.headers
        if request.body:
            headers = {**headers, "content-length": str(len(request.body))}
        head = encode_request_head(request.method, request.target, headers)
        self.connection.send(head + request.body)

    def end(self) -> None:
        if self._response:
            self.is_reusable = self._response.keeps_alive
            self._response.release()
            self._response = None
        super().end()

    def _receive(self, data: bytes) -> None:
        if (response := self._response) is None:  # Nobody asked for this.
            return self.close()
        response.at_ns = self._at_ns
        if not response.feed(data):
            response.exchange.fail(FailureKind.MALFORMED, _NOT_HTTP)
        elif response.is_complete:
            response.exchange.on_end()

    def on_closed(self, reset: bool) -> None:
        if self._response and self._response.ends_by_closing and not reset:
            self._response.exchange.on_end()
        else:
            super().on_closed(reset)
