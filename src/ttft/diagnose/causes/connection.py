"""DNS, TCP and TLS are paid for again, as the last connection was not kept."""

import ipaddress
from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.probes.samples import Timing
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.diagnose.traffic.books import Traffic
from ttft.servers.remedy import Advice
from ttft.units import duration

_KEEP_OPEN = Advice(
    "Reuse one client and keep its connections open between turns: httpx and the vendors' SDKs "
    "drop them after 5 s unless given httpx.Limits(keepalive_expiry=300)."
)
_LONGEST_DELAYED_ACK_MS = 250  # Linux waits 40 ms, and Windows 200.
_NO_DELAY = Advice("Set TCP_NODELAY on the sockets of the server, and of any proxy before it.")
_FIND_THE_HOLDER = Advice(
    "Look for work that the server or a proxy does after an answer, before it reads the "
    "connection's next request. Until then, open a new connection for each."
)


def _in_probes(price: Price) -> Iterator[Claim]:
    seen, detour = price.seen, price.seen.examination.detour
    fresh, lost_ms = seen.route.new_connection, detour.lost_ms if detour else 0.0
    if detour and lost_ms >= MIN_GAIN_MS:
        text = (
            f"Each new connection first tries {', '.join(detour.failed)}, which failed after "
            f"{duration(lost_ms)}. Then {detour.answered} answered."
        )
        fix = "Have the server listen on every address of its name, or correct the name's records."
        if ipaddress.ip_address(detour.answered).is_loopback:
            fix = f"Use {detour.answered} in the URL, or have the server listen on both."
        yield Claim(
            text,
            [Advice(fix)],
            gain_ms=min(lost_ms, fresh.ms) if fresh else lost_ms,
            why="dead-address",
        )
    if fresh:
        rest = Timing(fresh.ms - lost_ms, fresh.error_ms)
        text = (
            f"A request on a new connection takes {duration(rest.ms)} longer than on a reused one."
        )
        yield rest.claim(text, [_KEEP_OPEN])
    if reused_ms := price.floor.reused_connection.ms:
        text = f"A reused connection is {duration(reused_ms)} slower than a new one."
        remedy = _FIND_THE_HOLDER
        if reused_ms <= _LONGEST_DELAYED_ACK_MS:
            text += " That is the mark of Nagle's algorithm waiting for a delayed ACK."
            remedy = _NO_DELAY
        yield Claim(text, [remedy], gain_ms=reused_ms, why="reused")


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if met := traffic.affected_by(traffic.ledger.spent_ms("connection")):
        text = f"{met.who} open a new connection, which typically takes {met.usual}."
        yield met.claim(text, [_KEEP_OPEN])


CAUSE = Cause(
    "connection", _in_probes, _in_traffic, summary="Connections are slow to open or to reuse"
)
