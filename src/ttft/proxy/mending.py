"""Mending the requests that pass through the proxy."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ttft.mend.caller import caller_of
from ttft.mend.mender import Mended, Mender
from ttft.mend.names import Mend
from ttft.mend.probation import IS_REFUSED, SPARES_NOTHING, rest_notice
from ttft.proxy.asked import Asked, with_body
from ttft.proxy.dispatch import Dispatch
from ttft.proxy.messages import Incoming
from ttft.record.record import Record
from ttft.servers.known import UNKNOWN, server_at
from ttft.servers.server import Server

# With one of these, the body is signed or summed, and a changed one would be refused.
_SEALING_HEADERS = (
    b"content-md5",
    b"content-digest",
    b"repr-digest",
    b"digest",
    b"signature",
    b"x-amz-content-sha256",
    b"x-amz-date",
)


class Rewrite(NamedTuple):
    """A request as the mends would have it sent, which may be as it came."""

    request: Incoming
    asked: Asked
    mended: Mended


class Mends:
    def __init__(self, dispatch: Dispatch, say: Callable[[str], None]) -> None:
        self.names = ",".join(each for each in Mend if each in dispatch.settings.mends)
        self._dispatch, self._say = dispatch, say
        self._mender = Mender(dispatch.settings.mends)

    def rewrite(self, request: Incoming, asked: Asked) -> Rewrite | None:
        """None for a request that could not be written out again exactly."""
        is_sealed = any(name in request.named for name in _SEALING_HEADERS)
        if is_sealed or not (request.api and asked.body and asked.is_exact):
            return None
        mended = self._mender.mend(
            request.api,
            asked.body,
            asked.model or "",
            caller_of(request.target, request.headers),
            self._server(),
        )
        if mended is None:
            return None
        if not mended.is_rewritten:
            return Rewrite(request, asked, mended)
        if (changed := with_body(request, mended.body)) is None:
            return None
        return Rewrite(changed, replace(asked, body=mended.body), mended)

    def settle(self, rewrite: Rewrite, record: Record, was_refused: bool) -> None:
        """`was_refused` says that the client's own request had to be sent in its place."""
        if not (record.ok and record.ttft_ms is not None):
            return
        if was_refused:
            self._tell(self._mender.on_refusal(rewrite.mended), IS_REFUSED)
            return
        mendings, stopped = self._mender.settle(
            rewrite.mended, record.input_tokens, record.cached_tokens
        )
        self._tell(stopped, SPARES_NOTHING)
        record.mends = [*record.mends, *mendings]

    def _server(self) -> Server:
        upstream = self._dispatch.replicas[0]
        return server_at(upstream.name) or upstream.server or UNKNOWN

    def _tell(self, stopped: list[Mend], why: str) -> None:
        for mend in stopped:
            self._say(rest_notice(mend, why))
