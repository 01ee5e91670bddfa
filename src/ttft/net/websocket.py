"""A WebSocket as `ttft serve` speaks it: a body goes in one message, and so does each chunk."""

from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import State
from websockets.uri import parse_uri

from ttft.apis.framing import MAX_EVENT_BYTES
from ttft.net.channel import Channel, Outgoing
from ttft.net.connection import Connection
from ttft.net.exchange import Exchange


class WebSocket(Channel):
    def __init__(self, connection: Connection, url: str, headers: dict[str, str]) -> None:
        super().__init__(connection)
        self._message = b""
        self._protocol = ClientProtocol(parse_uri(url), max_size=MAX_EVENT_BYTES)
        upgrade = self._protocol.connect()
        del upgrade.headers["host"]
        upgrade.headers.update(headers)
        self._protocol.send_request(upgrade)
        self._flush()

    def _send(self, request: Outgoing) -> None:
        self._protocol.send_text(request.body)
        self._flush()

    def _flush(self) -> None:
        if (data := b"".join(self._protocol.data_to_send())) and self.connection.is_open:
            self.connection.send(data)

    def _receive(self, data: bytes) -> None:
        protocol = self._protocol
        protocol.receive_data(data)
        for event in protocol.events_received():
            if not isinstance(event, Frame):
                status = getattr(event, "status_code", None)
                self._settle_opening(f"HTTP {status}" if protocol.handshake_exc else None)
            elif event.opcode in DATA_OPCODES and self._exchange:
                self._message += event.data
                if event.fin:
                    self._on_message(self._exchange)
        self._flush()
        if protocol.handshake_exc or protocol.state in (State.CLOSING, State.CLOSED):
            self.close()
            self.on_closed(reset=False)

    def _on_message(self, exchange: Exchange) -> None:
        message, self._message = self._message, b""
        exchange.status = 200  # There are no headers, and an error is a message like any other.
        exchange.on_body(b"data: %b\n\n" % message.replace(b"\n", b" "), self._at_ns)
        if message == b"[DONE]":
            self.is_reusable = True
            exchange.on_end()
