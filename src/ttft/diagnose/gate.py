"""Judging requests against an SLO."""

import math
from dataclasses import dataclass

import numpy as np

from ttft.diagnose.figures import COLUMNS, duration_s, finite, series_of, times_ms, warm
from ttft.record.percentiles import Series
from ttft.record.slo import Objective, Slo
from ttft.record.table import Mask, Table
from ttft.units import counted, duration

_GAP_METRICS = ("itl", "tpot")


@dataclass(frozen=True, slots=True)
class Gate:
    met: bool
    violations: list[str]
    goodput_per_s: float | None  # Requests a second that each met every limit.
    good_share: float | None


def judge(table: Table, slo: Slo) -> Gate:
    violations, is_good = [], table.ok
    failed = int((~table.ok).sum())
    lost, allowed = failed + int(_was_empty(table).sum()), slo.failed_share * len(table)
    if failed > allowed or failed == len(table):
        violations.append(f"{failed:,} of {len(table):,} requests failed")
    elif 0 < allowed < lost:
        violations.append(f"{lost:,} of {len(table):,} requests failed or were empty")
    for objective in slo.objectives:
        measured_ms = series_of(warm(table), objective.metric).quantile(objective.share)
        if math.isnan(measured_ms):
            violations.append(f"{objective.text}: nothing was measured")
        elif measured_ms > objective.limit_ms:
            measured = duration(measured_ms) if math.isfinite(measured_ms) else "unbounded"
            violations.append(f"{objective.text}: it is {measured}")
        elif untimed := _untimed_that_could_miss(warm(table), objective):
            violations.append(
                f"{objective.text}: not shown, with no such time for {counted(untimed, 'request')}"
            )
        elif stalled := _stalled_that_could_miss(warm(table), objective):
            violations.append(
                f"{objective.text}: not shown, with {counted(stalled, 'answer')} left midway "
                "in what may be a longer silence"
            )
        is_good = is_good & ~_may_have_stalled(table, objective)
        values_ms = table[COLUMNS[objective.metric]]
        # An answer of one token has no gap to be too long.
        has_no_gap = (
            np.isnan(values_ms) & (objective.metric in _GAP_METRICS) & ~table.flag("buffered")
        )
        is_good = is_good & ((values_ms <= objective.limit_ms) | has_no_gap)
    seconds, good = duration_s(table), int(is_good.sum())
    return Gate(
        met=not violations,
        violations=violations,
        goodput_per_s=finite(good / seconds) if seconds else None,
        good_share=finite(good / len(table), 4) if len(table) else None,
    )


def _was_empty(table: Table) -> Mask:
    """Answers known to have held no token, as against those that a file merely does not time."""
    was_watched = ~np.isnan(table["headers_ms"]) | (table["output_tokens"] == 0)
    is_empty: Mask = table.ok & np.isnan(table["ttft_ms"]) & was_watched
    return is_empty


def _may_have_stalled(table: Table, objective: Objective) -> Mask:
    """Answers whose client left in a gap that is not known to have been within the limit."""
    if objective.metric not in _GAP_METRICS:
        return np.zeros(len(table), np.bool_)
    longest_ms = np.fmin(table["silence_ms"], table["waited_ms"] - table["ttft_ms"])
    is_within: Mask = longest_ms <= objective.limit_ms
    return table.ok & table.flag("hung_up") & ~is_within


def _stalled_that_could_miss(table: Table, objective: Objective) -> int:
    """How many may have stalled, if the objective is missed when each counts as a failure."""
    if not (is_stalled := _may_have_stalled(table, objective)).any():
        return 0
    others = table.where(~is_stalled)
    # Each stands for as many endless gaps as the others had, so the percentile moves up among them.
    share = objective.share / (1 - is_stalled.mean()) if len(others) else math.inf
    is_met = (
        share <= 1 and series_of(others, objective.metric).quantile(share) <= objective.limit_ms
    )
    return 0 if is_met else int(is_stalled.sum())


def _untimed_that_could_miss(table: Table, objective: Objective) -> int:
    """How many have no time, if the objective is missed when each waited to its end, or forever."""
    if objective.metric in _GAP_METRICS:
        return 0
    values_ms = times_ms(table, objective.metric)
    if not (is_untimed := np.isnan(values_ms)).any():
        return 0
    ends_ms = np.where(_was_empty(table), np.inf, table["e2e_ms"])
    values_ms[is_untimed] = np.nan_to_num(ends_ms[is_untimed], nan=np.inf, posinf=np.inf)
    could_miss = Series(values_ms).quantile(objective.share) > objective.limit_ms
    return int(is_untimed.sum()) if could_miss else 0
