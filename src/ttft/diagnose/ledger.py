"""The ledger: each request's wait as phases that sum to it, with what is left unexplained.

Traffic has a row for each request. The doctor's reference request, a fleet's mean request and the
lint's mean prompt are ledgers of one row.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ttft.record.table import STAGE, Column, Table

UNEXPLAINED = "unexplained"
HANDSHAKES = {"DNS": "dns_ms", "connect": "connect_ms", "TLS": "tls_ms"}
Rows = NDArray[Any] | slice
_ALL = slice(None)


class Origin(StrEnum):
    MEASURED = "measured"
    REPORTED = "reported"
    INFERRED = "inferred"


class Phase(Struct):
    name: str
    ms: float
    source: Origin


@dataclass(slots=True)
class Ledger:
    wait_ms: Column
    left_ms: Column  # What no phase has claimed yet.
    phases: dict[tuple[str, Origin], Column] = field(default_factory=dict)

    @classmethod
    def of(cls, wait_ms: Column | float) -> "Ledger":
        waits_ms: Column = np.atleast_1d(wait_ms)
        return cls(waits_ms, waits_ms.copy())

    def claim(
        self, name: str, source: Origin, claimed_ms: NDArray[Any] | float | None, rows: Rows = _ALL
    ) -> None:
        """Grant a phase as much as is left. One that is unknown for every row is no phase."""
        if claimed_ms is None or np.isnan(claimed_ms).all():
            return
        granted_ms = np.clip(np.nan_to_num(claimed_ms), 0, self.left_ms[rows])
        if (name, source) not in self.phases:
            self.phases[name, source] = np.zeros_like(self.wait_ms)
        self.phases[name, source][rows] += granted_ms
        self.left_ms[rows] -= granted_ms

    def extend(self, name: str, origin: Origin, more_ms: float) -> None:
        """Lengthen the wait by a phase that was measured apart from the rest."""
        if more_ms:
            self.wait_ms = self.wait_ms + more_ms
            self.phases[name, origin] = np.full_like(self.wait_ms, more_ms)

    def spent_ms(self, *names: str, origin: Origin | None = None) -> Column:
        """What each request spent in these phases."""
        total_ms = np.zeros_like(self.wait_ms)
        for (name, own_origin), values_ms in self.phases.items():
            if name in names and origin in (None, own_origin):
                total_ms += values_ms
        return total_ms

    def waterfall(self, rows: Rows = _ALL, hides_under_share: float | None = None) -> list[Phase]:
        """Means over these rows, because medians of phases don't add up."""

        def mean_ms(values_ms: Column) -> float:
            return round(float(values_ms[rows].mean(dtype=np.float64)), 3)

        total_ms = mean_ms(self.wait_ms)
        phases = [Phase(name, mean_ms(ms), source) for (name, source), ms in self.phases.items()]
        if hides_under_share is not None:
            phases = [phase for phase in phases if phase.ms > hides_under_share * total_ms]
        left_ms = round(max(total_ms - sum(phase.ms for phase in phases), 0.0), 3)
        return [*phases, Phase(UNEXPLAINED, left_ms, Origin.INFERRED)]

    def where(self, rows: Rows) -> "Ledger":
        phases = {key: values_ms[rows] for key, values_ms in self.phases.items()}
        return Ledger(self.wait_ms[rows], self.left_ms[rows], phases)


def phases_before_the_server(table: Table) -> Iterator[tuple[str, Column]]:
    """What the sender measured until its request had left."""
    yield "client lag", table["send_lag_ms"] - table.handshake_ms
    for name in table.names_after(STAGE):
        yield name, table[STAGE + name]
    yield "application", table["application_ms"]
    yield "proxy queue", table["admission_ms"]
    yield "retries", table["retry_ms"]
    for name, column in HANDSHAKES.items():
        yield name, table[column]
    yield "send", table["send_ms"]


def claim_gateway(ledger: Ledger, table: Table) -> None:
    told_ms, was_retried = table["gateway_ms"], table.flag("gateway_retries")
    if was_retried.any():
        ledger.claim("gateway retries", Origin.REPORTED, np.where(was_retried, told_ms, 0))
        told_ms = np.where(was_retried, 0, told_ms)
    ledger.claim("gateway", Origin.REPORTED, told_ms)


def recorded_ledger(table: Table) -> Ledger:
    """The wait for the first token, split only by what was measured or reported."""
    ledger = Ledger.of(table["ttft_ms"])
    for name, claimed_ms in phases_before_the_server(table):
        ledger.claim(name, Origin.MEASURED, claimed_ms)
    claim_gateway(ledger, table)
    ledger.claim("model load", Origin.REPORTED, table["load_ms"])
    ledger.claim("tokenise", Origin.REPORTED, table["tokenize_ms"])
    ledger.claim("queue", Origin.REPORTED, table["queue_ms"])
    ledger.claim("prefill", Origin.REPORTED, table["prefill_ms"])
    ledger.claim("network", Origin.MEASURED, table["network_ms"])
    ledger.claim("held back", Origin.MEASURED, table["held_ms"])
    ledger.claim("to the screen", Origin.MEASURED, table["paint_ms"])
    return ledger
