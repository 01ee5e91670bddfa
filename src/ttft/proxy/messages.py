"""HTTP/1.1 messages as the proxy holds and writes them. No I/O."""

import re
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

import msgspec

from ttft.apis.api import Api
from ttft.apis.known import api_of_path
from ttft.net.wire import Headers, encode_head

MAX_HEAD_BYTES = 1 << 16
# A prompt is read whole, to route it and to send it again. Larger bodies pass as they come.
MAX_PROMPT_BYTES = 32 << 20
MAX_OTHER_KEPT_BYTES = 1 << 20
PRIORITY_HEADER = b"x-ttft-priority"
ORIGIN = re.compile(rb"(?i)https?://[^/?#]*")

# These describe one hop, and so stop here (RFC 9110, 7.6.1).
_HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization "
    b"te transfer-encoding upgrade".split()
)


def end_to_end(headers: Headers, also_without: frozenset[bytes] = frozenset()) -> Headers:
    dropped = _HOP_HEADERS | also_without
    for name, value in headers:
        if name.lower() == b"connection":
            dropped |= set(value.lower().replace(b",", b" ").split()) - {b"content-length"}
    return [pair for pair in headers if pair[0].lower() not in dropped]


@dataclass(eq=False, slots=True)
class Incoming:
    """A client's request, which may still be arriving."""

    method: bytes
    target: bytes
    headers: Headers
    is_http10: bool
    keeps_alive: bool
    origin: bytes = b""  # The scheme and host, if the target was a whole URL.
    named: dict[bytes, bytes] = field(init=False)
    path: str = field(init=False)
    api: Api | None = field(init=False)  # If it asks a model for an answer.
    parts: list[bytes] = field(default_factory=list)
    size_bytes: int = 0
    is_complete: bool = False

    def __post_init__(self) -> None:
        self.named = {name.lower(): value for name, value in self.headers}
        if not self.target.startswith(b"/") and (match := ORIGIN.match(self.target)):
            self.origin = match[0]
            self.target = b"/" + self.target[match.end() :].removeprefix(b"/")
        self.path = self.target.partition(b"?")[0].decode("latin-1")
        self.api = api_of_path(unquote(self.path).rstrip("/")) if self.method == b"POST" else None

    @property
    def text_headers(self) -> dict[str, str]:
        """Their names are in lower case."""
        return {k.decode("latin-1"): value.decode("latin-1") for k, value in self.named.items()}

    @property
    def is_websocket(self) -> bool:
        return self.named.get(b"upgrade", b"").lower() == b"websocket"

    @property
    def called_origin(self) -> bytes:
        """The scheme and host as the client knows them. Empty if it named none."""
        if self.origin or not (host := self.named.get(b"host")):
            return self.origin
        is_secure = self.named.get(b"x-forwarded-proto") == b"https"
        return (b"https://" if is_secure else b"http://") + host

    @property
    def only_reads(self) -> bool:
        """Whether sending it twice does no harm."""
        return self.method in (b"GET", b"HEAD", b"OPTIONS")

    @property
    def is_kept(self) -> bool:
        """Whether `parts` still holds the body from its start."""
        return self.size_bytes <= (MAX_PROMPT_BYTES if self.api else MAX_OTHER_KEPT_BYTES)

    @property
    def can_start(self) -> bool:
        return self.is_complete or self.api is None or not self.is_kept


class Reply(NamedTuple):
    """An answer of the proxy's own."""

    status: int
    content_type: bytes
    body: bytes
    headers: tuple[tuple[bytes, bytes], ...] = ()

    def head(self, keeps_alive: bool) -> bytes:
        headers = [
            (b"content-type", self.content_type),
            (b"content-length", b"%d" % len(self.body)),
            (b"cache-control", b"no-store"),
            *self.headers,
        ]
        if not keeps_alive:
            headers.append((b"connection", b"close"))
        phrase = HTTPStatus(self.status).phrase.encode()
        return encode_head(b"HTTP/1.1 %d %b" % (self.status, phrase), headers)


def error_reply(status: int, message: str, *headers: tuple[bytes, bytes]) -> Reply:
    """In a shape that the clients of all the APIs read."""
    error = {"type": "ttft_proxy_error", "message": message, "code": status}
    body = msgspec.json.encode({"type": "error", "error": error})
    return Reply(status, b"application/json", body, headers)
