"""Distance: to the server, or from the application to the user's screen."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.probes.samples import Timing
from ttft.diagnose.thresholds import NEARBY_ROUND_TRIP_MS
from ttft.diagnose.traffic.books import Traffic
from ttft.record.run import Step
from ttft.servers.remedy import Advice, Remedy
from ttft.servers.server import Server
from ttft.units import duration

_NEARER_TO_USERS = Advice(
    "Serve users from nearer, see that no proxy before the application buffers "
    "(nginx: proxy_buffering off;), and draw each token as it comes."
)


def _remedies(server: Server) -> list[Remedy]:
    return remedies_for(
        server,
        own="Run the application in the same region as the server.",
        hosted="Call the provider's nearest region, or run your application in its region.",
    )


def _in_probes(price: Price) -> Iterator[Claim]:
    seen = price.seen
    round_trip, handshake = seen.route.round_trip, seen.route.handshake
    if round_trip is None:
        return
    # Each handshake is a round trip too, and shrinks with it.
    has_tls = any(record.tls_ms for record in seen.samples.of(Step.FRESH_CONNECTION))
    trips_ms = (2 if has_tls else 1) * seen.round_trip_ms
    in_handshakes_ms = min(handshake.ms if handshake else 0.0, trips_ms)
    text = (
        f"A round trip to the server takes {duration(seen.round_trip_ms)} with no model involved."
    )
    if in_handshakes_ms > NEARBY_ROUND_TRIP_MS:
        text += f" Distance adds {duration(in_handshakes_ms)} more to each new connection."
    gain_ms = seen.round_trip_ms + in_handshakes_ms - NEARBY_ROUND_TRIP_MS
    yield Timing(gain_ms, round_trip.error_ms).claim(text, _remedies(seen.server))


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    spent_ms = traffic.ledger.spent_ms("network", "to the screen")
    if met := traffic.affected_by(np.maximum(spent_ms - NEARBY_ROUND_TRIP_MS, 0)):
        text = f"{met.who} typically spend {met.usual} on the network."
        if met.median("paint_ms") > met.usual_ms / 2:
            text += " Most is between the application and the user's screen."
            yield met.claim(text, [_NEARER_TO_USERS])
        else:
            yield met.claim(text, _remedies(traffic.server))


CAUSE = Cause("network", _in_probes, _in_traffic, summary="The network is slow")
