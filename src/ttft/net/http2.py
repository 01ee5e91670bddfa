"""HTTP/2 over a connection: by ALPN under TLS, and with prior knowledge otherwise."""

from h2 import events
from h2.connection import H2Connection
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes

from ttft.net.channel import Channel, Outgoing
from ttft.net.connection import Connection
from ttft.net.exchange import Exchange
from ttft.net.wire import by_name
from ttft.record.record import FailureKind

_WINDOW_BYTES = 1 << 24  # So that the server never waits for us to read.


class Http2(Channel):
    def __init__(self, connection: Connection, scheme: str) -> None:
        super().__init__(connection)
        self._scheme = scheme
        self._stream = 0
        self._unsent = memoryview(b"")
        self._h2 = H2Connection()
        self._h2.initiate_connection()
        self._h2.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES, SettingCodes.ENABLE_PUSH: 0}
        )
        self._h2.increment_flow_control_window(_WINDOW_BYTES)
        self._flush()

    def _send(self, request: Outgoing) -> None:
        headers = {**request.headers, "content-length": str(len(request.body))}
        fields = [
            (":method", request.method),
            (":scheme", self._scheme),
            (":authority", headers.pop("host")),
            (":path", request.target),
        ]
        self._stream = self._h2.get_next_available_stream_id()
        self._unsent = memoryview(request.body)
        self._h2.send_headers(self._stream, [*fields, *headers.items()], not request.body)
        self._flush()

    def _flush(self) -> None:
        """Send as much of the body as flow control allows, and whatever else is owed."""
        h2 = self._h2
        while self._unsent and (window := h2.local_flow_control_window(self._stream)) > 0:
            size = min(window, h2.max_outbound_frame_size)
            part, self._unsent = self._unsent[:size], self._unsent[size:]
            h2.send_data(self._stream, bytes(part), end_stream=not self._unsent)
        if (data := h2.data_to_send()) and self.connection.is_open:
            self.connection.send(data)

    def _receive(self, data: bytes) -> None:
        if data.startswith(b"HTTP/1"):
            self._settle_opening("it answered in HTTP/1")
        try:
            for event in self._h2.receive_data(data):
                if isinstance(event, events.RemoteSettingsChanged):
                    self._settle_opening(None)
                elif isinstance(event, events.ConnectionTerminated):
                    self.close()
                    self.on_closed(reset=False)
                elif self._exchange and getattr(event, "stream_id", None) == self._stream:
                    self._on_stream_event(event, self._exchange)
            self._flush()
        except (ProtocolError, ValueError):
            self._settle_opening("its answer is something else")
            self.close()
            if self._exchange:
                self._exchange.fail(FailureKind.MALFORMED, "The server broke the rules of HTTP/2.")

    def _on_stream_event(self, event: events.Event, exchange: Exchange) -> None:
        if isinstance(event, events.ResponseReceived):
            headers = by_name(list(event.headers))
            exchange.on_headers(int(headers[":status"]), headers, self._at_ns)
        elif isinstance(event, events.DataReceived):
            self._h2.acknowledge_received_data(event.flow_controlled_length, self._stream)
            if event.data:
                exchange.on_body(event.data, self._at_ns)
        elif isinstance(event, events.StreamEnded):
            self.is_reusable, self._unsent = not self._unsent, memoryview(b"")
            exchange.on_end()
        elif isinstance(event, events.StreamReset):
            self._unsent = memoryview(b"")
            exchange.on_cut(reset=True)
