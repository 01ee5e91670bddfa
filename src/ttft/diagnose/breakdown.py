"""Splitting a wait into phases that sum to it."""

from collections.abc import Sequence
from enum import StrEnum

import numpy as np
from msgspec import Struct

from ttft.record.table import STAGE, Column, Table


class Source(StrEnum):
    MEASURED = "measured"
    REPORTED = "reported"
    INFERRED = "inferred"


class Phase(Struct):
    name: str
    ms: float
    source: Source


UNEXPLAINED = "unexplained"


def balance(total_ms: float, claims: Sequence[tuple[str, float | None, Source]]) -> list[Phase]:
    """Grant each claim in turn from what is left of the total; the rest is unexplained."""
    phases, left_ms = [], round(total_ms, 3)
    for name, claimed_ms, source in claims:
        if claimed_ms is not None:
            phases.append(Phase(name, round(min(max(claimed_ms, 0.0), left_ms), 3), source))
            left_ms = round(left_ms - phases[-1].ms, 3)
    return [*phases, Phase(UNEXPLAINED, left_ms, Source.INFERRED)]


_PHASE_COLUMNS = (
    ("application", "application_ms", Source.MEASURED),
    ("proxy queue", "admission_ms", Source.MEASURED),
    ("retries", "retry_ms", Source.MEASURED),
    ("DNS", "dns_ms", Source.MEASURED),
    ("connect", "connect_ms", Source.MEASURED),
    ("TLS", "tls_ms", Source.MEASURED),
    ("send", "send_ms", Source.MEASURED),
    ("model load", "load_ms", Source.REPORTED),
    ("tokenise", "tokenize_ms", Source.REPORTED),
    ("queue", "queue_ms", Source.REPORTED),
    ("prefill", "prefill_ms", Source.REPORTED),
    ("network", "network_ms", Source.MEASURED),
    ("held back", "held_ms", Source.MEASURED),
    ("to the screen", "paint_ms", Source.MEASURED),
)


def mean_phases(table: Table) -> list[Phase]:
    """Means over requests that have a TTFT, because medians of phases don't add up."""
    if not len(table):
        return []

    def mean_ms(values_ms: Column) -> float | None:
        return (
            None
            if np.isnan(values_ms).all()
            else float(np.nan_to_num(values_ms).mean(dtype=np.float64))
        )

    claims = [("client lag", mean_ms(table["send_lag_ms"] - table.handshake_ms), Source.MEASURED)]
    claims += [(n, mean_ms(table[STAGE + n]), Source.MEASURED) for n in table.names_after(STAGE)]
    claims += [(name, mean_ms(table[column]), source) for name, column, source in _PHASE_COLUMNS]
    return balance(mean_ms(table["ttft_ms"]) or 0.0, claims)
