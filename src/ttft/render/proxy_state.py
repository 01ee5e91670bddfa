"""What a running proxy hands over for its page to be drawn."""

from collections.abc import Sequence
from typing import NamedTuple

from ttft.mend.totals import MendTotals


class UpstreamState(NamedTuple):
    name: str
    kind: str | None
    is_fallback: bool
    why_down: str | None  # None unless it is known to be down.
    unheard_s: float  # Since it last answered anything. Infinite if it never has.
    in_flight: int
    prefilling: int


class WaitingRequest(NamedTuple):
    """One that has had no token yet."""

    waited_ms: float
    model: str | None
    tokens: int  # Estimated from its size.
    upstream: str | None  # None while it is in the proxy's queue.
    is_stream: bool


class ProxyState(NamedTuple):
    url: str  # As the page's reader reached the proxy.
    upstreams: Sequence[UpstreamState]
    requests: int
    unanswered_s: float = 0.0  # Since any model last began an answer.
    queued: int = 0
    under_way: int = 0
    without_token: int = 0
    longest_waiting: Sequence[WaitingRequest] = ()
    second_tries: int = 0
    duplicated_tokens: int = 0
    unread_notice: str | None = None
    mend_totals: MendTotals | None = None  # Since it started, if any mend is on.
