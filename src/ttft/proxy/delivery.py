"""Writing the chosen attempt's answer to the client, as it comes."""

from ttft.net.wire import as_chunks, encode_head
from ttft.proxy.attempt import Attempt
from ttft.proxy.front import Front
from ttft.proxy.messages import Incoming, end_to_end
from ttft.proxy.shortcut import Shortcut
from ttft.proxy.usage import UsageFilter


class Delivery:
    def __init__(self, attempt: Attempt, request: Incoming, front: Front) -> None:
        self.attempt, self._front = attempt, front
        headers, is_tunnel = end_to_end(attempt.headers), attempt.is_tunnel
        if "location" in attempt.named:
            relocated = attempt.upstream.location_for
            headers = [
                (name, relocated(request, value) if name.lower() == b"location" else value)
                for name, value in headers
            ]
        has_length = "content-length" in attempt.named or not attempt.has_body
        self._filter = UsageFilter() if attempt.asks_usage and _is_plain_stream(attempt) else None
        if self._filter:
            headers = end_to_end(headers, also_without=frozenset([b"content-length"]))
            has_length = False
        self._is_chunked = not (has_length or request.is_http10 or is_tunnel)
        self._is_framed = has_length or self._is_chunked
        self._keeps_alive = request.keeps_alive and self._is_framed
        if is_tunnel:
            headers += [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
        elif not self._keeps_alive:
            headers.append((b"connection", b"close"))
        if self._is_chunked:
            headers.append((b"transfer-encoding", b"chunked"))
        self._may_take_shortcut = self._is_chunked and _is_uncompressed(attempt)
        self._shortcut: Shortcut | None = None
        front.begin_answer(self._is_chunked)
        self._head = encode_head(b"HTTP/1.1 %d %b" % (attempt.status, attempt.reason), headers)

    def pass_on(self) -> None:
        attempt = self.attempt
        parts = attempt.parts
        if self._filter:
            kept = self._filter.feed(b"".join(parts), is_last=attempt.is_over)
            parts = [kept] if kept else []
        body = as_chunks(parts) if self._is_chunked else b"".join(parts)
        data = self._head + body
        if attempt.is_complete and self._is_chunked:
            data += encode_head(b"0", attempt.trailers)
        self._head = b""
        self._front.write(data)

    def try_shortcut(self) -> None:
        """Call when the tap has read all that was passed on."""
        attempt, tap = self.attempt, self.attempt.tap
        if self._may_take_shortcut and tap and tap.parser.reading.token_times_ns:
            self._may_take_shortcut = False
            self._shortcut = Shortcut(attempt, tap, self._front, self._filter)
            attempt.divert(self._shortcut)

    def leave_shortcut(self) -> None:
        """Brings the tap up to date. The client is then sent only what `pass_on` sends."""
        self._may_take_shortcut = False
        if self._shortcut:
            self._shortcut.catch_up()
            self._shortcut = None
            self.attempt.divert(self.attempt)

    def end(self) -> None:
        if self.attempt.is_complete:
            self._front.finish(self._keeps_alive)
        else:
            self._front.cut(self._is_framed)


def _is_uncompressed(attempt: Attempt) -> bool:
    return attempt.named.get("content-encoding", "identity") == "identity"


def _is_plain_stream(attempt: Attempt) -> bool:
    is_events = "event-stream" in attempt.named.get("content-type", "")
    return attempt.status == 200 and _is_uncompressed(attempt) and is_events
