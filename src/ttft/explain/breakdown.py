"""Splitting a wait into phases that sum to it."""

import statistics
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from ttft.record.record import Record, ServerTimings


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


def _claims(record: Record) -> list[tuple[str, float | None, Source]]:
    server = record.server or ServerTimings()
    return [
        ("client lag", (record.send_lag_ms or 0.0) - record.handshake_ms, Source.MEASURED),
        ("DNS", record.dns_ms, Source.MEASURED),
        ("connect", record.connect_ms, Source.MEASURED),
        ("TLS", record.tls_ms, Source.MEASURED),
        ("send", record.send_ms, Source.MEASURED),
        ("model load", server.load_ms, Source.REPORTED),
        ("tokenise", server.tokenize_ms, Source.REPORTED),
        ("queue", server.queue_ms, Source.REPORTED),
        ("prefill", server.prefill_ms, Source.REPORTED),
    ]


def request_phases(record: Record) -> list[Phase]:
    return [] if record.ttft_ms is None else balance(record.ttft_ms, _claims(record))


def mean_phases(records: Sequence[Record]) -> list[Phase]:
    """Means, because medians of phases don't add up."""
    if not records:
        return []
    totals_ms: dict[str, float] = {}
    for record in records:
        for phase in request_phases(record):
            totals_ms[phase.name] = totals_ms.get(phase.name, 0.0) + phase.ms
    claims = [
        (name, totals_ms[name] / len(records), source)
        for name, _, source in _claims(records[0])
        if name in totals_ms
    ]
    return balance(statistics.fmean(record.ttft_ms or 0.0 for record in records), claims)
