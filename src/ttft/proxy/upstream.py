"""One server behind the proxy: its connections, its health, and how requests address it."""

import math
import re
import time
from collections.abc import Callable
from functools import cached_property, lru_cache

from ttft.apis.api import Api
from ttft.apis.known import APIS
from ttft.net.address import API_VERSION
from ttft.net.connection import KERNEL_TIMESTAMPS, Connection
from ttft.net.endpoint import Endpoint
from ttft.net.pool import Pool
from ttft.net.rounds import Rounds
from ttft.net.wire import Headers, encode_head
from ttft.proxy.hosts import Site, site_of
from ttft.proxy.messages import ORIGIN, PRIORITY_HEADER, Incoming, end_to_end
from ttft.schedule.replica import Replica, Sharing
from ttft.servers.known import SERVERS, UNKNOWN, server_named, server_of_answer
from ttft.servers.server import Server

_MAX_IDLE_CONNECTIONS = 1024
_STRIKES_TO_EJECT = 3
_SHUNNED_S = 10.0
_MAX_SHUNNED_S = 320.0
_UNDER_A_VERSION = re.compile(r"/(chat|completions|responses|messages|models|embeddings)(/|$)")
_REWRITTEN = frozenset([b"host", b"content-length", b"expect", PRIORITY_HEADER])
# All that a fallback gets. Any other header may hold a credential.
_HARMLESS = frozenset(
    b"content-type content-encoding accept accept-encoding user-agent x-request-id "
    b"anthropic-version anthropic-beta".split()
)
_HARMLESS_QUERIES = frozenset(api.stream_query.encode() for api in APIS if api.stream_query)
_CREDENTIALS = (
    "authorization",
    "proxy-authorization",
    *(api.key_header for api in APIS if api.key_header),
    *(server.key_header for server in SERVERS if server.key_header),
)


class Upstream:
    def __init__(self, endpoint: Endpoint, is_fallback: bool, say: Callable[[str], None]) -> None:
        self.endpoint, self.is_fallback = endpoint, is_fallback
        self.name = endpoint.address.authority
        self.replica = Replica()
        self.server: Server | None = None
        self.takes_usage_option = True
        self.has_closed_unannounced = False
        self.in_flight = 0
        self.used_s = float("-inf")
        self.answered_s = -math.inf  # When its model last began an answer.
        self.heard_s = -math.inf  # When it last answered anything, a health check too.
        self.why_down = ""
        self.latest_wait_s = math.inf  # How long that took.
        self.on_health: Callable[[Upstream], None] = lambda upstream: None
        self._say = say
        self._has_warned_of_encoding = False
        self.idle = Pool[Connection](_MAX_IDLE_CONNECTIONS)
        self._strikes, self._shunned_until_s = 0, 0.0
        self._next_shunned_s = _SHUNNED_S

    @property
    def kind(self) -> str | None:
        return self.server.name if self.server else None

    @cached_property
    def later_tokens(self) -> Rounds | None:
        """Where its answers are read once they have begun, behind requests and first tokens."""
        return Rounds(is_prompt=True) if KERNEL_TIMESTAMPS else None

    def recognise(self, name: str | None) -> None:
        if self.server or not name or (server := server_named(name)) is UNKNOWN:
            return
        self.server = server
        if server.shares_in_flight is not None:
            sharing = Sharing.IN_FLIGHT if server.shares_in_flight else Sharing.AT_THE_END
            self.replica.sharing = sharing

    def eject(self, why: str, at_least_s: float = 0.0) -> None:
        self._shunned_until_s = max(self._shunned_until_s, time.monotonic() + at_least_s)
        if self.replica.is_up:
            self.replica.is_up = False
            self.why_down = why
            self._say(f"{self.name} is down. {why}")
            self.on_health(self)

    def readmit(self) -> None:
        self.heard_s = time.monotonic()
        if not self.replica.is_up and self.heard_s >= self._shunned_until_s:
            self.replica.is_up = True
            self._say(f"{self.name} is back.")
            self.on_health(self)

    def on_answer(self, waited_s: float) -> None:
        self.answered_s = time.monotonic()
        self.latest_wait_s = waited_s
        self._strikes = 0
        self._next_shunned_s = _SHUNNED_S
        self.readmit()

    def on_strike(self) -> None:
        """It failed where another upstream did not. Only an answer clears its strikes."""
        if not self.replica.is_up:
            return
        self._strikes += 1
        if self._strikes >= _STRIKES_TO_EJECT:  # Its health page may well say that all is fine.
            self.eject(f"It failed {self._strikes} requests in a row.", self._next_shunned_s)
            self._next_shunned_s = min(2 * self._next_shunned_s, _MAX_SHUNNED_S)

    def may_close_unannounced(self, server_header: str | None) -> bool:
        """After a stream. A request that crossed the close would fail, and can't be repeated."""
        server = self.server or _server_signing(server_header)
        return self.has_closed_unannounced or bool(server and server.closes_after_stream)

    def keep_connection(self, connection: Connection) -> None:
        connection.receiver = None
        connection.read_in(None)
        connection.set_reading(True)  # So that its closing is noticed.
        self.idle.keep(connection)

    def head_for(self, request: Incoming, framing: Headers) -> bytes:
        address, query = self.endpoint.address, request.target.partition(b"?")[2]
        headers = end_to_end(request.headers, _REWRITTEN)
        if self.is_fallback:
            headers = [pair for pair in headers if pair[0].lower() in _HARMLESS]
            query = b"&".join(each for each in query.split(b"&") if each in _HARMLESS_QUERIES)
        if own := self._credentials(request.api):
            headers = [*(pair for pair in headers if pair[0].lower() not in own), *own.items()]
        if request.is_websocket:
            headers += [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
        origin = f"http://{address.authority}" if self.endpoint.is_forwarded else ""
        query = b"&".join(filter(None, (query, address.query.encode())))
        target = (origin + joined_path(address.base_path, request.path)).encode("latin-1")
        if query:
            target += b"?" + query
        return encode_head(
            b"%b %b HTTP/1.1" % (request.method, target),
            [(b"host", address.authority.encode()), *headers, *framing],
        )

    def location_for(self, request: Incoming, location: bytes) -> bytes:
        """A redirect to the upstream itself would lead the client round the proxy."""
        address = self.endpoint.address
        if not (origin := ORIGIN.match(location)):
            return location
        path, _, query = location[origin.end() :].partition(b"?")
        text = path.decode("latin-1")
        is_own = site_of(origin[0].decode("latin-1")) == Site(address.host, address.port)
        if not is_own or joined_path(address.base_path, text) != text:
            return location
        added = address.query.encode().split(b"&")  # It may hold a key, and will be added again.
        query = b"&".join(each for each in query.split(b"&") if each not in added)
        return request.called_origin + (path or b"/") + (b"?" + query if query else b"")

    def warn_of_encoding(self, encoding: str) -> None:
        if not self._has_warned_of_encoding:
            self._has_warned_of_encoding = True
            self._say(
                f"{self.name} compresses its streams as {encoding[:20]!a}, so their first tokens "
                "can't be timed. Have the client send Accept-Encoding: gzip."
            )

    def _credentials(self, api: Api | None) -> dict[bytes, bytes]:
        headers = self.endpoint.headers(api)
        return {name.encode(): headers[name].encode() for name in _CREDENTIALS if name in headers}


@lru_cache(16)
def _server_signing(server_header: str | None) -> Server | None:
    return server_of_answer(host="", server_header=server_header)


def joined_path(base: str, path: str) -> str:
    """Clients may say `/v1` whether the upstream's URL ends in that, `/openai/v1` or neither."""
    if not base or path == base or path.startswith(base + "/"):
        return path
    if not (base_version := API_VERSION.search(base)):
        return base + path
    if (version := API_VERSION.match(path)) and base_version.end() < len(base):
        return base + path[version.end() :]
    return (base if _UNDER_A_VERSION.match(path) else base[: base_version.start()]) + path
