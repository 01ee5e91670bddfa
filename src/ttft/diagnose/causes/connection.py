"""DNS, TCP and TLS are paid for again, as the last connection was not kept."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.servers.remedy import Advice
from ttft.units import duration

_KEEP_OPEN = Advice(
    "Reuse one client and keep its connections open between turns: httpx and the vendors' SDKs "
    "drop them after 5 s unless given httpx.Limits(keepalive_expiry=300)."
)


def _in_probes(price: Price) -> Iterator[Claim]:
    if handshake := price.seen.handshake:
        longer = duration(handshake.ms)
        text = f"A request on a new connection takes {longer} longer than on a reused one."
        yield handshake.claim(text, [_KEEP_OPEN])


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if met := traffic.affected_by(traffic.ledger.spent_ms("connection")):
        text = f"{met.who} open a new connection, which typically takes {met.usual}."
        yield met.claim(text, [_KEEP_OPEN])


CAUSE = Cause("connection", _in_probes, _in_traffic)
