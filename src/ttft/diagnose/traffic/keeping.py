"""Keeping the books of recorded traffic: each wait is split, the surest phases first."""

from dataclasses import dataclass
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from ttft.diagnose.ledger import HANDSHAKES, Ledger, Origin, claim_gateway, phases_before_the_server
from ttft.diagnose.thresholds import DEFAULT_TARGET_MS, MIN_GAIN_MS
from ttft.diagnose.traffic.at_server import examine_server
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.neighbours import neighbours_of
from ttft.diagnose.traffic.server_time import UNSPLIT
from ttft.diagnose.traffic.timeline import Timeline
from ttft.diagnose.traffic.unseen import unseen_decoding
from ttft.inputs.sources import Loaded
from ttft.record.profile import Profile
from ttft.record.stats import Floats
from ttft.record.table import Table

_MAX_SERVERS = 200
_STARVED_SHARE = 0.25  # Of the median wait. A load tester that stalls for longer mistimes it.
# A waterfall shows them in the order in which they happen.
_LATER_PHASES = [
    "client lag",
    "network",
    "gateway retries",
    "gateway",
    "queue in front",
    "server overhead",
    "model load",
    "cold start",
    "tokenise",
    "request feature",
    "queue",
    "other load",
    "prefill",
    UNSPLIT,
    "thinking",
    "held back",
    "to the screen",
]


@dataclass(frozen=True, slots=True)
class Assumptions:
    target_ms: float = DEFAULT_TARGET_MS
    profile: Profile | None = None
    is_shared: bool = False
    is_live: bool = False  # A running proxy asks, so the flags of `diagnose` are no advice.


def keep_books(table: Table, loaded: Loaded, assumptions: Assumptions) -> Traffic:
    """`table` holds those of the loaded requests that have a first token."""
    if loaded.info and "://" in loaded.info.url and "host" not in table.columns.labels:
        table.set_label("host", urlsplit(loaded.info.url).netloc)
    ledger = Ledger.of(np.fmax(table["ttfv_ms"], table["ttft_ms"]))
    for name, claimed_ms in phases_before_the_server(table):
        ledger.claim("connection" if name in HANDSHAKES else name, Origin.MEASURED, claimed_ms)
    earlier_phases = list(ledger.phases)
    reported_ms = table.known("queue_ms") + table.known("prefill_ms")
    claim_gateway(ledger, table)
    before_ms = ledger.wait_ms - ledger.left_ms

    ledger.claim("network", Origin.MEASURED, table["network_ms"])
    ledger.claim("model load", Origin.REPORTED, table["load_ms"])
    ledger.claim("tokenise", Origin.REPORTED, table["tokenize_ms"])
    ledger.claim("thinking", Origin.MEASURED, table["ttfv_ms"] - table["ttft_ms"])
    ledger.claim("held back", Origin.MEASURED, table["held_ms"])
    ledger.claim("to the screen", Origin.MEASURED, table["paint_ms"])
    delivery_ms = ledger.spent_ms("held back", "to the screen")
    if stall_ms := _client_stall_ms(loaded, ledger):
        # Tokens that it reads late look slow, and look as if they had come together.
        slower_ms = ledger.left_ms - np.maximum(np.quantile(ledger.left_ms, 0.1), reported_ms)
        ledger.claim("client lag", Origin.INFERRED, np.minimum(slower_ms, stall_ms))
    else:
        for name, decoding_ms in unseen_decoding(table, assumptions.profile, ledger.left_ms):
            ledger.claim(
                name, Origin.INFERRED, np.minimum(decoding_ms, ledger.left_ms - reported_ms)
            )

    start_ms = (table.due_at - table.due_at[0]) * 1000
    arrival_ms = start_ms + before_ms + table.known("network_ms") / 2
    first_ms = arrival_ms + ledger.left_ms + table.known("load_ms")
    end_ms = np.fmax(start_ms + table["e2e_ms"] - delivery_ms, first_ms)
    neighbours, servers = neighbours_of(table, loaded.side_calls), []
    for rows in _by_server(table, arrival_ms):
        timeline = Timeline(arrival_ms[rows], first_ms[rows], end_ms[rows])
        at_server = examine_server(
            table.where(rows),
            rows,
            ledger,
            timeline=None if np.isnan(timeline.arrival_ms).any() else timeline,
            neighbours=neighbours.where(rows),
            profile=assumptions.profile.prefill_fit if assumptions.profile else None,
            is_shared=assumptions.is_shared,
        )
        servers.append(at_server)

    later = ledger.phases.keys() - earlier_phases
    in_order = sorted(later, key=lambda key: (_LATER_PHASES.index(key[0]), key[1]))
    ledger.phases = {key: ledger.phases[key] for key in earlier_phases + in_order}
    everything = np.ones(len(table), np.bool_)
    return Traffic(table, ledger, neighbours, assumptions.target_ms, servers, everything, stall_ms)


def _client_stall_ms(loaded: Loaded, ledger: Ledger) -> float:
    steps = loaded.info.steps if loaded.info else []
    stall_ms = max((step.client.loop_lag_p99_ms for step in steps if step.client), default=0.0)
    least_ms = max(MIN_GAIN_MS, _STARVED_SHARE * float(np.median(ledger.wait_ms)))
    return stall_ms if stall_ms > least_ms else 0.0


def _by_server(table: Table, arrival_ms: Floats) -> list[NDArray[np.intp]]:
    """Rows by server and by what it reported, the most first, each in order of arrival."""
    key = np.zeros(len(table), np.int64)
    for values in (arrival_ms, table["prefill_ms"], table["queue_ms"]):
        key = 2 * key + np.isnan(values)
    for name in ("host", "model"):
        codes, names = table.labels(name)
        if len(names) <= _MAX_SERVERS:
            key = key * len(names) + codes
    order = np.lexsort((arrival_ms, key))
    return sorted(np.split(order, np.flatnonzero(np.diff(key[order])) + 1), key=len, reverse=True)
