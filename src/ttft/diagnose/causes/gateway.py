"""A gateway in front of the model spends time of its own on each request."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.floor import Witness, is_material
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.timeline import Timeline
from ttft.record.table import Mask, Table
from ttft.servers.known import UNKNOWN, server_named
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.servers.server import Server
from ttft.units import duration

_MOSTLY = 0.75
LIFT_THE_LIMIT = Advice(
    "Raise the gateway's limit on requests at once or in a minute (in LiteLLM: "
    "max_parallel_requests, rpm). It holds the others back, or retries them after a pause."
)


def remedies(gateway: Server) -> list[Remedy]:
    advice = (
        "Look at what the gateway does before it calls the model: fetching credentials, checking "
        "keys and budgets in a database, and guardrails. Cache those, or run them beside the call."
    )
    return remedies_for(gateway, Lever.LESS_OVERHEAD, own=advice)


def _in_probes(price: Price) -> Iterator[Claim]:
    seen, gain, hop = price.seen, price.gateway, price.seen.hop
    if not is_material(gain, seen.reference.target_ms):
        return
    name = seen.gateway.name if seen.gateway else "This hop"
    fixes = remedies(seen.gateway or UNKNOWN)
    if hop and price.floor.gateway_witness is Witness.NEXT_HOP:
        text = (
            f"{name} adds {duration(gain.ms)}. A tiny prompt takes {duration(hop.front_ms)} "
            f"through it, and {duration(hop.behind_ms)} straight to {hop.behind.url}."
        )
        if hop.grows_with_length:
            text += f" Its cost grows with the prompt; that is for {hop.long_tokens:,} tokens."
    elif price.floor.gateway_witness is Witness.HEADER:
        text = f"{name}'s own header reports {duration(gain.ms)} of overhead on each request."
    else:
        text = (
            f"The connection is accepted in {duration(seen.round_trip_ms)}, yet a page that needs "
            f"no model takes {duration(gain.ms)} more. Something near delays every request: a "
            "tunnel or proxy to a distant server, or a check such as authentication."
        )
        nearer = Advice("If it leads to another region, run the application in that region.")
        fixes = [nearer, *fixes]
    yield Claim(text, fixes, gain_ms=gain.ms)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if met := traffic.affected_by(traffic.ledger.spent_ms("gateway")):
        name = met.table.labels("gateway").commonest()
        text = (
            f"{met.who} typically spend {met.usual} in {name or 'a gateway'} rather than in the "
            "model, by the gateway's own header."
        )
        fixes = remedies(server_named(name))
        if _holds_only_company(traffic.table, met.rows):
            text += " They came while another was in flight; those that came alone are not held."
            fixes = [LIFT_THE_LIMIT, *fixes]
        yield met.claim(text, fixes)


def _holds_only_company(table: Table, is_held: Mask) -> bool:
    order = np.argsort(table.due_at)
    due_ms, is_held = 1000 * table.due_at[order], is_held[order]
    timeline = Timeline(due_ms, due_ms + table["ttft_ms"][order], due_ms + table["e2e_ms"][order])
    had_company = timeline.idle_ms < 0
    return bool(had_company[is_held].mean() > _MOSTLY and is_held[~had_company].mean() < 0.5)


CAUSE = Cause(
    "gateway",
    in_probes=_in_probes,
    in_traffic=_in_traffic,
    is_waste=True,
    summary="A gateway in front of the model is slow",
)
