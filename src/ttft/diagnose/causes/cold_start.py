"""The model had to load, or to warm up, before it could answer."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.cold import reported_loading_ms
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.record.table import Column
from ttft.servers.remedy import Lever, Remedy
from ttft.servers.server import Server
from ttft.units import duration


def _remedies(server: Server) -> list[Remedy]:
    return remedies_for(
        server,
        Lever.KEEP_LOADED,
        own="Keep the model loaded, and send a warm-up request before users arrive.",
        hosted="Send a tiny request ahead of the user's, or choose an always-on model.",
    )


def _in_probes(price: Price) -> Iterator[Claim]:
    seen = price.seen
    if seen.cold_start is None:
        return
    warm_ms, facts = seen.samples.tiny_wait_ms, seen.info.server
    text = (
        f"The first request took {duration(warm_ms + seen.cold_start.ms)}, "
        f"later ones {duration(warm_ms)}."
    )
    if facts.was_loaded is False:
        text += " The model was not loaded."
    if facts.unloads_after_s is not None:
        text += f" It unloads again after {facts.unloads_after_s / 60:.3g} idle minutes."
    yield seen.cold_start.claim(text, _remedies(seen.server))


def costs_ms(traffic: Traffic) -> Column:
    return reported_loading_ms(traffic.table) + traffic.gathered(lambda at: at.time.cold_ms)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if met := traffic.affected_by(costs_ms(traffic)):
        pause_ms = min(at.time.cold_after_ms for at in traffic.servers)
        after = f" after {duration(pause_ms)} or more of idleness" if np.isfinite(pause_ms) else ""
        text = f"{met.who} meet a cold server{after}, which typically adds {met.usual}."
        yield met.claim(text, _remedies(traffic.server))


CAUSE = Cause("cold-start", _in_probes, _in_traffic, is_waste=True, is_beside_the_reference=True)
