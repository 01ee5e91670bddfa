"""The conclusions about a body of traffic, as a function of its requests."""

from dataclasses import dataclass, field

import numpy as np
from msgspec import Struct

from ttft.diagnose.breakdown import Phase
from ttft.diagnose.finding import Cause, ranked
from ttft.diagnose.traffic.findings import ALLOWANCES, Pricing, TrafficFinding
from ttft.diagnose.traffic.ledger import Assumptions, Ledger, keep_books
from ttft.diagnose.traffic.patterns import (
    Change,
    Slice,
    column_of,
    dimensions_of,
    find_change,
    find_slices,
)
from ttft.diagnose.traffic.server_time import UNSPLIT
from ttft.errors import EndpointError, InputError
from ttft.inputs.sources import Loaded
from ttft.record.table import Mask, Table
from ttft.units import counted, duration

_SLOWEST_LISTED = 10
_MAX_GROUPS = 20
_THINKING_SHARE = 0.2
_READING_PACE_MS = 100.0  # Tokens that come faster than this outrun a reader.


class SlowRequest(Struct):
    id: str
    due_at: float | None
    wait_ms: float
    phases: list[Phase]
    dimensions: dict[str, str]


class Group(Struct):
    """Requests that are diagnosed together. Waits are to the first visible token."""

    name: str | None
    requests: int
    percentile: str
    wait_ms: dict[str, float]
    itl_ms: float | None
    meets_target: bool
    waterfall: list[Phase]
    tail_waterfall: list[Phase]
    findings: list[TrafficFinding]
    slices: list[Slice]
    change: Change | None
    slowest: list[SlowRequest]


@dataclass(slots=True)
class TrafficDiagnosis:
    requests: int
    failed: int
    skipped: dict[str, int]
    target_ms: float
    warnings: list[str]
    groups: list[Group] = field(default_factory=list)  # The largest first.
    ledgers: list[Ledger] = field(default_factory=list)

    @property
    def findings(self) -> list[TrafficFinding]:
        return ranked(finding for group in self.groups for finding in group.findings)

    def to_json(self) -> dict[str, object]:
        """The top level describes the largest group, but holds the findings of all."""
        largest = self.groups[0]
        return {
            "verdict": self.verdict(largest),
            **{name: getattr(largest, name) for name in Group.__struct_fields__[2:]},
            "requests": self.requests,
            "failed": self.failed,
            "skipped": self.skipped,
            "findings": self.findings,
            "groups": self.groups if largest.name else [],
            "warnings": self.warnings,
        }

    def verdict(self, group: Group) -> str:
        p50, p95 = (duration(group.wait_ms[name]) for name in ("p50", "p95"))
        text = f"The first visible token takes {p50} at p50 and {p95} at p95"
        first = next(iter(group.findings), None)
        if first:
            gain = (
                f": it costs {duration(first.gain_ms)} at {group.percentile}"
                if first.gain_ms
                else ""
            )
            text += f". Fix {first.cause} first{gain}."
        elif group.meets_target:
            text += f", within the {duration(self.target_ms)} target."
        else:
            text += ", and these records show no one cause for that."
        if group.itl_ms is None or (group.meets_target and not first):
            return text
        if group.itl_ms <= _READING_PACE_MS:
            return (
                f"{text} Decoding is not the problem: "
                f"tokens then come every {duration(group.itl_ms)}."
            )
        return f"{text} Decoding is slow too: {duration(group.itl_ms)} a token."


def diagnose(
    loaded: Loaded, assumptions: Assumptions, percentile: str | None, by: str | None
) -> TrafficDiagnosis:
    # A warm-up is no user's request, but it did occupy the server, and shows it unloaded.
    everything = loaded.table
    table = everything.where(~everything.flag("warmup"))
    timed = everything.where(everything.ok & ~np.isnan(everything["ttft_ms"]))
    failed = int((~table.ok).sum())
    result = TrafficDiagnosis(
        len(table), failed, loaded.skipped, assumptions.target_ms, loaded.warnings
    )
    if timed.flag("warmup").all():
        if failed:
            raise EndpointError(
                f"No request has a first token: {failed:,} of {len(table):,} failed."
            )
        raise InputError(
            "No request has a first token. Trace the model's client with ttft.instrument, or call "
            "ttft.mark('first_token_received_at')."
        )
    ledger = keep_books(timed, assumptions)
    for name, rows in _groups(timed, by, result.warnings):
        result.ledgers.append(own := ledger if rows.all() else ledger.where(rows))
        result.groups.append(_diagnose_group(name, own, assumptions.target_ms, percentile))
    result.warnings += _doubts(table, ledger, result)
    return result


def _groups(table: Table, by: str | None, warnings: list[str]) -> list[tuple[str | None, Mask]]:
    models = table.labels("model")
    thinks = table.flag("reasoning_tokens") | table.flag("reasoning_events")
    thinks |= table["ttfv_ms"] > 1.5 * table["ttft_ms"] + 100
    shares = np.bincount(models.codes, thinks) / np.maximum(np.bincount(models.codes), 1)
    is_reasoning, is_counted = shares[models.codes] >= _THINKING_SHARE, ~table.flag("warmup")
    keys, names = is_reasoning.astype(np.int64), list[str | None]([None])
    if by is not None:
        if column_of(table, by) not in table.columns.labels:
            known = ", ".join(dimensions_of(table)) or "none"
            raise InputError(f"These requests have no {by!r} to group by. They have: {known}.")
        codes, names = table.labels(column_of(table, by))
        keys += 2 * codes
    counts = np.bincount(keys[is_counted], minlength=2 * len(names))
    present = [int(key) for key in np.argsort(-counts, kind="stable") if counts[key]]
    if present[_MAX_GROUPS:]:
        warnings.append(f"Only the {_MAX_GROUPS} largest of {len(present):,} groups are shown.")

    def name_of(key: int) -> str | None:
        parts = [f"{by} {names[key // 2] or 'unknown'}"] if by else []
        if counts[key ^ 1]:
            parts.append("reasoning models" if key % 2 else "other models")
        return ", ".join(parts) or None

    return [(name_of(key), is_counted & (keys == key)) for key in present[:_MAX_GROUPS]]


def _diagnose_group(
    name: str | None, ledger: Ledger, target_ms: float, percentile: str | None
) -> Group:
    pricing, wait_ms, gaps_ms = Pricing(ledger, target_ms), ledger.wait_ms, ledger.table["itl_ms"]
    percentile = percentile or pricing.percentile
    low_ms = np.quantile(wait_ms, 0.4, method="lower")
    high_ms = np.quantile(wait_ms, 0.6, method="higher")
    return Group(
        name=name,
        requests=len(wait_ms),
        percentile=percentile,
        wait_ms={name: round(ms, 1) for name, ms in pricing.wait_ms.items()},
        itl_ms=None if np.isnan(gaps_ms).all() else round(float(np.nanmedian(gaps_ms)), 2),
        meets_target=not any(map(pricing.misses_target, ALLOWANCES)),
        waterfall=ledger.waterfall((wait_ms >= low_ms) & (wait_ms <= high_ms)),
        tail_waterfall=ledger.waterfall(wait_ms >= np.quantile(wait_ms, 0.95)),
        findings=pricing.findings(percentile, name),
        slices=find_slices(ledger),
        change=find_change(ledger),
        slowest=_slowest(ledger),
    )


def _slowest(ledger: Ledger) -> list[SlowRequest]:
    rows = np.argpartition(-ledger.wait_ms, min(_SLOWEST_LISTED, len(ledger.wait_ms) - 1))
    found = []
    for row in sorted(rows[:_SLOWEST_LISTED], key=lambda row: -ledger.wait_ms[row]):
        one = Table(ledger.table.columns, ledger.table.rows[[row]])
        labels = {name: one.labels(column_of(one, name)).tolist()[0] for name in dimensions_of(one)}
        due_at = float(one.due_at[0])
        found.append(
            SlowRequest(
                str(one.columns.ids[one.rows[0]]),
                None if np.isnan(due_at) else due_at,
                round(float(ledger.wait_ms[row]), 1),
                ledger.waterfall(np.array([row])),
                {name: value for name, value in labels.items() if value},
            )
        )
    return found


def _doubts(table: Table, ledger: Ledger, result: TrafficDiagnosis) -> list[str]:
    doubts = [
        f"{count:,} of {counted(len(table), 'request')} failed ({kind}), "
        "and are not in the figures."
        for kind, count in table.failures().items()
    ]
    if untimed := int((table.ok & np.isnan(table["ttft_ms"])).sum()):
        doubts.append(f"{counted(untimed, 'request')} ended with no first token and no error.")
    if (timed := int((~ledger.table.flag("warmup")).sum())) < 100:
        doubts.append(f"With only {counted(timed, 'request')}, the tail is uncertain.")
    phases = result.groups[0].waterfall
    if any(phase.name == UNSPLIT for phase in phases):
        if ledger.is_shared:
            doubts.append(
                "Others use this server too, so its time is not split into queue and prefill."
            )
        elif np.isnan(ledger.table.due_at).any():
            doubts.append(
                "The queue can't be told from prefill without each request's start time "
                "(request_received_at or timestamp; start_times in vLLM's results)."
            )
    elif any(phase.name == "prefill" and phase.source == "inferred" for phase in phases):
        doubts.append(
            "Queue and prefill are inferred, which assumes that these are all of the server's "
            "requests. If they are not, add --shared."
        )
    cold_ms = ledger.causes.get(Cause.COLD_START)
    if cold_ms is not None and all(f.cause is not Cause.COLD_START for f in result.findings):
        doubts.append(
            f"{counted(int((cold_ms > 0).sum()), 'request')} met a cold server, for up to "
            f"{duration(float(cold_ms.max()))}: too few to move a percentile."
        )
    return doubts
