"""Judging requests against an SLO."""

import math
from dataclasses import dataclass

import numpy as np

from ttft.diagnose.figures import COLUMNS, duration_s, finite, series_of, warm
from ttft.record.slo import Slo
from ttft.record.table import Table
from ttft.units import duration


@dataclass(frozen=True, slots=True)
class Gate:
    met: bool
    violations: list[str]
    goodput_per_s: float | None  # Requests a second that each met every limit.
    good_share: float | None


def judge(table: Table, slo: Slo) -> Gate:
    violations, is_good = [], table.ok
    failed = int((~table.ok).sum())
    if failed > slo.failed_share * len(table) or failed == len(table):
        violations.append(f"{failed:,} of {len(table):,} requests failed")
    for objective in slo.objectives:
        measured_ms = series_of(warm(table), objective.metric).quantile(objective.share)
        if math.isnan(measured_ms):
            violations.append(f"{objective.text}: nothing was measured")
        elif measured_ms > objective.limit_ms:
            measured = duration(measured_ms) if math.isfinite(measured_ms) else "unbounded"
            violations.append(f"{objective.text}: it is {measured}")
        values_ms = table[COLUMNS[objective.metric]]
        # An answer of one token has no gap to be too long.
        has_no_gap = (
            np.isnan(values_ms) & (objective.metric in ("itl", "tpot")) & ~table.flag("buffered")
        )
        is_good = is_good & ((values_ms <= objective.limit_ms) | has_no_gap)
    seconds, good = duration_s(table), int(is_good.sum())
    return Gate(
        met=not violations,
        violations=violations,
        goodput_per_s=finite(good / seconds) if seconds else None,
        good_share=finite(good / len(table), 4) if len(table) else None,
    )
