"""One request of the proxy's own, which only makes a server compute a prompt."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from ttft.apis.api import Api
from ttft.apis.request import Body
from ttft.proxy.asked import Asked, with_usage_asked
from ttft.proxy.attempt import Attempt
from ttft.proxy.messages import Incoming
from ttft.proxy.upstream import Upstream
from ttft.record.record import Record
from ttft.servers.known import UNKNOWN
from ttft.servers.tap import Tap
from ttft.workload.own import capped

WARMING_HEADER = b"x-ttft-warming"
_OF_ONE_REQUEST = (b"x-request-id", b"idempotency-key", b"traceparent")
# An answer of one token ends at once. One that goes on is thinking, which the cap does not hold.
_AFTER_FIRST_TOKEN_S = 0.01
_LONGEST_S = 600.0


def warming_request(like: Incoming, api: Api, body: Body, upstream: Upstream) -> Incoming | None:
    """With the client's own credentials, as a cache may be kept for each."""
    dialect = (upstream.server or UNKNOWN).dialect(api, str(body.get("model")))
    dialect = replace(dialect, takes_stream_options=upstream.takes_usage_option)
    short = capped(body, dialect, 1)
    if "model" not in body:
        short.pop("model", None)
    if api.is_stored_by_default:
        short["store"] = False
    headers = [pair for pair in like.headers if pair[0].lower() not in _OF_ONE_REQUEST]
    return with_usage_asked(replace(like, headers=[*headers, (WARMING_HEADER, b"1")]), short)


class WarmingCall:
    def __init__(
        self, upstream: Upstream, request: Incoming, api: Api, on_end: Callable[[], None]
    ) -> None:
        self.record = Record(id="", due_at=round(time.time(), 6))
        self.began_s = time.monotonic()
        self._on_end = on_end
        self._tap = Tap(api, Asked.of(request, api).is_stream)
        self._attempt = Attempt(self, upstream, request, self._tap)
        self._timer = asyncio.get_running_loop().call_later(_LONGEST_S, self.end)
        self._has_token = False
        self._attempt.start(needs_new_connection=True)

    @property
    def was_answered(self) -> bool:
        return self._has_token or (self._attempt.is_complete and self.record.ok)

    def end(self) -> None:
        """Cuts the connection, if the answer has not ended."""
        if self._attempt.is_closed:
            return
        self._timer.cancel()
        self._attempt.close()
        started_ns = self._attempt.started_ns
        self._tap.fill(self.record, lambda at_ns: (at_ns - started_ns) / 1e6, keeps_gaps=False)
        self._on_end()

    def on_progress(self, attempt: Attempt) -> None:
        for part in attempt.parts:
            self._tap.feed(part, attempt.at_ns)
        attempt.parts.clear()
        self._tap.is_complete, self._tap.end_ns = attempt.is_complete, attempt.at_ns
        if self._tap.parser.reading.token_times_ns and not self._has_token:
            self._has_token = True
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(_AFTER_FIRST_TOKEN_S, self.end)
        if attempt.is_over:
            self.end()

    def on_room_to_send(self) -> None:
        """Its body went whole."""
