"""Writing the chosen attempt's answer to the client, as it comes."""

from ttft.net.wire import as_chunks, encode_head
from ttft.proxy.attempt import Attempt
from ttft.proxy.front import Front
from ttft.proxy.messages import Incoming, end_to_end


class Delivery:
    def __init__(self, attempt: Attempt, request: Incoming, front: Front) -> None:
        self.attempt, self._front = attempt, front
        headers, is_tunnel = end_to_end(attempt.headers), attempt.is_tunnel
        has_length = "content-length" in attempt.named or not attempt.has_body
        self._is_chunked = not (has_length or request.is_http10 or is_tunnel)
        self._is_framed = has_length or self._is_chunked
        self._keeps_alive = request.keeps_alive and self._is_framed
        if is_tunnel:
            headers += [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
        elif not self._keeps_alive:
            headers.append((b"connection", b"close"))
        if self._is_chunked:
            headers.append((b"transfer-encoding", b"chunked"))
        self._head = encode_head(b"HTTP/1.1 %d %b" % (attempt.status, attempt.reason), headers)

    def pass_on(self) -> None:
        attempt = self.attempt
        body = as_chunks(attempt.parts) if self._is_chunked else b"".join(attempt.parts)
        data = self._head + body
        if attempt.is_complete and self._is_chunked:
            data += encode_head(b"0", attempt.trailers)
        self._head = b""
        self._front.write(data)

    def end(self) -> None:
        if self.attempt.is_complete:
            self._front.finish(self._keeps_alive)
        else:
            self._front.cut(self._is_framed)
