"""What the books of all the traffic, which the findings also read, hold of each request."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ttft.diagnose.cold import reported_loading_ms
from ttft.diagnose.diagnosis import claims_on
from ttft.diagnose.finding import Claim
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.diagnose.traffic.at_server import AtServer
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.misses import Miss
from ttft.servers.caching import CacheRules


@dataclass(frozen=True, slots=True)
class Booked:
    server_ms: float  # Its time at the server, but for loading and thinking.
    load_ms: float
    opening_ms: float  # What it may have spent on its tokens, if it is a cold first turn.
    cached: float  # As reported, else as judged by the clock, else as was due.
    is_known: bool  # Reported or judged.
    is_judged: bool
    missed: float
    miss: Miss
    was_cut: bool
    is_priced: bool
    is_shared: bool
    rules: CacheRules
    changed_options: str | None
    other_model: str | None
    claims: list[tuple[str, Claim, float]]  # Each with its cause, and its cost to this request.


def booked_by_row(traffic: Traffic) -> dict[int, Booked]:
    claims = defaultdict(list)
    for cause, claim in claims_on(traffic):
        if claim.costs_ms is not None:
            for row in np.flatnonzero(claim.costs_ms >= MIN_GAIN_MS).tolist():
                claims[row].append((cause.name, claim, float(claim.costs_ms[row])))
    found = {}
    for at in traffic.servers:
        rules = at.server.cache_rules(at.table.labels("model").commonest() or "", {})
        columns = _columns(at)
        for number, (row, own_row) in enumerate(zip(at.rows, at.table.rows, strict=True)):
            found[int(own_row)] = Booked(
                server_ms=columns["server_ms"][number],
                load_ms=columns["load_ms"][number],
                opening_ms=columns["opening_ms"][number],
                cached=columns["cached"][number],
                is_known=columns["is_known"][number],
                is_judged=at.cache.is_judged,
                missed=columns["missed"][number],
                miss=Miss(columns["miss"][number]),
                was_cut=columns["was_cut"][number],
                is_priced=at.prompts.is_priced,
                is_shared=at.visits.is_shared,
                rules=rules,
                changed_options=columns["changed_options"][number],
                other_model=columns["other_model"][number],
                claims=claims[int(row)],
            )
    return found


def _misses(at: AtServer) -> NDArray[np.int8]:
    """The books pass over a loss of a few turns' tokens. Among replicas, it is one more miss."""
    why = at.prompts.why_missed
    if (why == Miss.SCATTERED).sum() > (why == Miss.EVICTED).sum():
        return np.where(why == Miss.NONE, Miss.SCATTERED, why).astype(np.int8)
    return why


def _columns(at: AtServer) -> dict[str, list[Any]]:
    return {
        "server_ms": at.visits.total_ms.tolist(),
        "load_ms": reported_loading_ms(at.table).tolist(),
        "opening_ms": at.opening_ms.tolist(),
        "cached": at.cache.cached.tolist(),
        "is_known": at.cache.is_known.tolist(),
        "missed": at.cache.missed.tolist(),
        "miss": _misses(at).tolist(),
        "was_cut": at.was_cut.tolist(),
        "changed_options": at.neighbours.changed_options.tolist(),
        "other_model": at.neighbours.other_model.tolist(),
    }
