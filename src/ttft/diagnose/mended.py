"""What the mends did for recorded traffic."""

import numpy as np

from ttft.inputs.sources import Loaded
from ttft.mend.names import Mend
from ttft.mend.totals import MendTotal, MendTotals
from ttft.record.record import WARMING, Mending
from ttft.record.table import SPARED, Column, Table


def totals_of(loaded: Loaded) -> MendTotals:
    table, totals = loaded.table, MendTotals.empty()
    for name in table.names_after(SPARED):
        tokens = table[SPARED + name].astype(float)
        if requests := int((~np.isnan(tokens)).sum()):
            totals.mends.append(MendTotal(name, requests, round(np.nansum(tokens))))
    for call in loaded.side_calls:
        totals.warming.add(call)
    return totals


def mendings_of(table: Table) -> list[list[Mending]]:
    """Those of each request."""
    mendings: list[list[Mending]] = [[] for _ in range(len(table))]
    for name in table.names_after(SPARED):
        tokens = table[SPARED + name]
        for row in np.flatnonzero(~np.isnan(tokens)):
            mendings[row].append(Mending(name, round(float(tokens[row]))))
    return mendings


def mends_that_were_on(table: Table) -> set[str]:
    """A mend may be on and change nothing. Older records name only those that acted."""
    chosen = filter(None, table.labels("mends_on").names)
    return {*table.names_after(SPARED), *(name for each in chosen for name in each.split(","))}


def mark_warming(loaded: Loaded) -> None:
    """Each warming request's tokens go to the next request to its host, which may wait for it."""
    calls = [call for call in loaded.side_calls if call.kind == WARMING]
    for host in {call.host for call in calls}:
        table = loaded.table.where(loaded.table.labels("host").among([host]))
        own = [call for call in calls if call.host == host]
        nexts = np.searchsorted(table.due_at, [call.due_at for call in own])
        tokens = np.bincount(nexts, [call.computed_tokens for call in own], len(table) + 1)
        rows = np.unique(nexts[nexts < len(table)])
        table.where(rows).set("warming_tokens", tokens[rows])
        ended_at = np.full(len(table) + 1, -np.inf)
        np.maximum.at(ended_at, nexts, [call.due_at + call.e2e_ms / 1000 for call in own])
        left_ms = 1000 * (ended_at[:-1] - table.due_at)
        table.set("behind_warming_ms", np.clip(left_ms, 0, table.known("admission_ms")))


def put_off_ms(table: Table) -> Column:
    """Of the time in the proxy's queue, what a side request was made to wait on purpose."""
    is_held = table[SPARED + Mend.SIDE_REQUESTS] == 0
    waited_ms = table.known("admission_ms") - table.known("behind_warming_ms")
    return np.where(is_held, waited_ms, 0)
