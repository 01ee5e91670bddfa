"""Splitting a response body into event payloads, wherever the reads happen to end."""

MAX_EVENT_BYTES = 1 << 24
_BLOCK_BYTES = 1 << 16
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class EventTooLargeError(ValueError):
    pass


class JsonLines:
    """Newline-delimited events. Only CRLF, LF and CR end a line."""

    def __init__(self) -> None:
        self._partial = bytearray()
        # What came of a long line before that. One buffer would be copied whole as it grew.
        self._blocks: list[bytearray] = []
        self._block_bytes = 0
        self._after_cr = False
        self._first_line = True

    def feed(self, data: bytes) -> list[bytes]:
        return [line for line in self._lines(data) if line.strip()]

    @property
    def is_between_events(self) -> bool:
        return not (self._partial or self._after_cr)

    def leftover(self) -> bytes:
        """What the stream held that was no whole event."""
        return b"".join([*self._blocks, self._partial])

    def _lines(self, data: bytes) -> list[bytes]:
        if not data:
            return []
        if self._after_cr and data[0] == 10:
            data = data[1:]
        self._after_cr = data[-1:] == b"\r"
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines:
            if self._partial:
                lines[0] = b"".join([*self._blocks, self._partial, lines[0]])
                self._drop_partial()
            if self._first_line:
                lines[0] = lines[0].removeprefix(_BYTE_ORDER_MARK)
                self._first_line = False
        if rest:
            self._extend_partial(rest)
        return lines

    def _extend_partial(self, data: bytes) -> None:
        if len(self._partial) > _BLOCK_BYTES:
            self._blocks.append(self._partial)
            self._block_bytes += len(self._partial)
            self._partial = bytearray()
        self._partial += data
        if self._block_bytes + len(self._partial) > MAX_EVENT_BYTES:
            self._drop_partial()
            raise EventTooLargeError

    def _drop_partial(self) -> None:
        self._partial.clear()
        self._blocks.clear()
        self._block_bytes = 0


class ServerSentEvents(JsonLines):
    """WHATWG HTML 9.2.6. Event names are dropped, as every API repeats them in the payload."""

    def __init__(self) -> None:
        super().__init__()
        self._data: bytes | bytearray | None = None
        self._is_error = False
        self._stray = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        events = []
        for line in self._lines(data):
            if not line:
                if self._data is not None:
                    payload = self._data if isinstance(self._data, bytes) else bytes(self._data)
                    events.append(self._as_error(payload) if self._is_error else payload)
                self._data, self._is_error = None, False
                continue
            name, _, value = line.partition(b":")
            if name == b"data":
                value = value.removeprefix(b" ")
                if self._data is None:
                    self._data = value
                else:
                    self._add_line(self._data, value)
            elif name == b"event":
                self._is_error = value.strip() == b"error"
            elif name == b"error":  # Older llama.cpp names the field, not the event.
                self._data, self._is_error = value, True
            elif name not in (b"", b"id", b"retry") and len(self._stray) < 1 << 16:
                self._stray += line + b"\n"  # Gemini sends errors as bare JSON.
        return events

    def _add_line(self, data: bytes | bytearray, line: bytes) -> None:
        """In place, as copying would take time by the square of an event's lines."""
        self._data = data if isinstance(data, bytearray) else bytearray(data)
        self._data += b"\n" + line
        if len(self._data) > MAX_EVENT_BYTES:
            self._data = None
            raise EventTooLargeError

    @property
    def is_between_events(self) -> bool:
        return not (self._partial or self._after_cr or self._is_error) and self._data is None

    def leftover(self) -> bytes:
        return bytes(self._stray) + super().leftover()

    @staticmethod
    def _as_error(payload: bytes) -> bytes:
        """Keep the one event name that a payload may not repeat."""
        if not payload.lstrip().startswith(b"{"):
            payload = b'"%b"' % payload.translate(None, bytes(range(32)) + b'"\\')
        return b'{"error":%b}' % payload
