"""A gateway in front of the model spends time of its own on each request."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.traffic.books import Traffic
from ttft.servers.known import server_named
from ttft.servers.remedy import Lever, Remedy
from ttft.servers.server import Server


def remedies(gateway: Server) -> list[Remedy]:
    advice = (
        "Look at what the gateway does before it calls the model: fetching credentials, checking "
        "keys and budgets in a database, and guardrails. Cache those, or run them beside the call."
    )
    return remedies_for(gateway, Lever.LESS_OVERHEAD, own=advice)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if met := traffic.affected_by(traffic.ledger.spent_ms("gateway")):
        name = met.table.labels("gateway").commonest()
        text = (
            f"{met.who} spend typically {met.usual} in {name or 'a gateway'} rather than in the "
            "model, by the gateway's own header."
        )
        yield met.claim(text, remedies(server_named(name)))


CAUSE = Cause("gateway", in_traffic=_in_traffic, is_waste=True)
