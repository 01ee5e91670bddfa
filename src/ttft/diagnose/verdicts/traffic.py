"""The conclusions about a body of traffic, as a function of its requests."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import asdict

from ttft.diagnose.calls import as_calls
from ttft.diagnose.causes import CAUSES, cold_start, unexplained
from ttft.diagnose.diagnosis import Diagnosis, claims_on, finding_of, ranked, standing
from ttft.diagnose.doubts import describe_untimed, warm_cache_doubt
from ttft.diagnose.figures import showed_nothing, visible_series, without_first_token
from ttft.diagnose.finding import Claim, Finding
from ttft.diagnose.ledger import Origin, Phase
from ttft.diagnose.mended import mends_that_were_on, totals_of
from ttft.diagnose.reading import caveats
from ttft.diagnose.thresholds import READING_PACE_MS
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.groups import groups_of
from ttft.diagnose.traffic.keeping import Assumptions, keep_books
from ttft.diagnose.traffic.patterns import (
    Shift,
    Slice,
    SlowRequest,
    find_shift,
    find_slices,
    slowest,
)
from ttft.diagnose.traffic.scale import JUDGED, Gain, Scale, misses_target
from ttft.diagnose.traffic.server_time import UNSPLIT
from ttft.diagnose.turns.explain import explain_turns
from ttft.diagnose.turns.turn import ExplainedTurn
from ttft.errors import EndpointError, InputError
from ttft.inputs.sources import Loaded
from ttft.mend.totals import MendTotals
from ttft.record.record import FailureKind
from ttft.record.table import Table
from ttft.units import counted, duration

_RANKING_SHARE = 0.25  # Findings are ranked at the first percentile that one cuts by this much.
_EXPLAINED_TURNS = 10_000  # Explaining more, unasked, would take seconds.
_HIDDEN_SHARE = 0.0005  # A smaller phase would only lengthen the waterfall.


class Group(Diagnosis, kw_only=True):
    """Requests that are diagnosed together. Waits are to the first visible token."""

    name: str | None
    requests: int
    percentile: str
    wait_ms: dict[str, float]  # Infinite, and null in JSON, where it falls among failures.
    itl_ms: float | None
    tail_waterfall: list[Phase]
    slices: list[Slice]
    change: Shift | None
    slowest: list[SlowRequest]

    @property
    def is_healthy(self) -> bool:
        return bool(self.meets_target) and not self.findings


@dataclass(slots=True)
class TrafficDiagnosis:
    requests: int
    failed: int
    without_first_token: int
    skipped: dict[str, int]
    target_ms: float
    warnings: list[str]
    groups: list[Group]  # The largest first.
    traffics: list[Traffic]  # One for each group.
    tables: list[Table]  # Each group's requests, with those that failed.
    mend_totals: MendTotals
    was_mended: bool  # Some mend was on, whether or not it acted.

    def to_json(self) -> dict[str, object]:
        """The top level describes the largest group, but holds the findings of all."""
        largest = asdict(self.groups[0])
        is_grouped = largest.pop("name") is not None
        return largest | {
            "requests": self.requests,
            "failed": self.failed,
            "without_first_token": self.without_first_token,
            "skipped": self.skipped,
            "findings": ranked(finding for group in self.groups for finding in group.findings),
            "groups": self.groups if is_grouped else [],
            "mends": self.mend_totals.mends,
            "warming": self.mend_totals.warming,
            "warnings": self.warnings,
        }


def diagnose_traffic(
    loaded: Loaded,
    assumptions: Assumptions,
    percentile: str | None = None,
    by: str | None = None,
    turns: Sequence[ExplainedTurn] | None = None,
) -> TrafficDiagnosis:
    """`turns` are those of these requests, if the caller has them already."""
    as_calls(loaded)
    # A warm-up is no user's request, but it did occupy the server, and shows it unloaded.
    everything = loaded.table
    is_counted = ~everything.flag("warmup")
    is_timed = everything.ok & ~np.isnan(everything["ttft_ms"])
    table = everything.where(is_counted)
    failed = int((~table.ok).sum())
    if not (is_timed & is_counted).any():
        if failed:
            raise EndpointError(
                f"No request has a first token: {failed:,} of {len(table):,} failed."
            )
        raise InputError(
            "No request has a first token. Trace the model's client with ttft.instrument, or call "
            "ttft.mark('first_token_received_at')."
        )
    traffic = keep_books(everything.where(is_timed), loaded, assumptions)
    warnings = list(loaded.warnings)
    groups, traffics, tables = [], [], []
    for name, rows in groups_of(everything, is_counted & is_timed, by, warnings):
        rows = rows & is_counted
        traffics.append(traffic.where(rows[is_timed]))
        tables.append(everything.where(rows))
        groups.append(_diagnose_group(name, tables[-1], traffics[-1], percentile))
    for group in groups:
        group.verdict = " ".join([group.verdict, *caveats(loaded)])
    if turns is None:
        is_worth = (everything["turn"] > 1).any() and len(everything) <= _EXPLAINED_TURNS
        turns = explain_turns(loaded, assumptions) if is_worth else []
    if (everything["turn"] > 1).any():
        _name_slowest(groups, turns)
        warnings += _rare_causes(groups, turns)
    warnings += _doubts(table, traffic, groups, assumptions.is_live)
    return TrafficDiagnosis(
        requests=len(table),
        failed=failed,
        without_first_token=without_first_token(table),
        skipped=loaded.skipped,
        target_ms=assumptions.target_ms,
        warnings=warnings,
        groups=groups,
        traffics=traffics,
        tables=tables,
        mend_totals=totals_of(loaded),
        was_mended=bool(mends_that_were_on(everything)),
    )


def _rare_causes(groups: list[Group], turns: Sequence[ExplainedTurn]) -> list[str]:
    """Faults that the table of turns names, and that the findings would seem to deny."""
    told = {cold_start.CAUSE.name} | {each.cause for group in groups for each in group.findings}
    untold = {cause.name for cause in CAUSES if cause.is_waste} - told
    counts = Counter(turn.cause for turn in turns if turn.cause in untold)
    return [
        f"{counted(count, 'request')} met {cause}, which costs too little at any percentile to be "
        "a finding."
        for cause, count in counts.items()
    ]


def _name_slowest(groups: list[Group], turns: Sequence[ExplainedTurn]) -> None:
    by_request = {(turn.id, turn.due_at): turn for turn in turns}  # A client may repeat an id.
    for request in (each for group in groups for each in group.slowest):
        if (turn := by_request.get((request.id, request.due_at))) and turn.turn:
            request.turn, request.why = turn.name, turn.why


def _diagnose_group(
    name: str | None, table: Table, traffic: Traffic, percentile: str | None
) -> Group:
    """`table` also holds the requests that failed."""
    series = visible_series(table)
    wait_ms = {name: round(series.quantile(each.share), 1) for name, each in JUDGED.items()}
    # However few the requests, a tail of failures is no matter of chance.
    meets_target = math.isfinite(wait_ms["p95"]) and not any(
        misses_target(name, ms, len(series), traffic.target_ms) for name, ms in wait_ms.items()
    )
    untimed = without_first_token(table)
    blank = int((table.ok & showed_nothing(table) & ~table.flag("reasoning_events")).sum())
    could_be_slow = untimed + blank > (1 - JUDGED["p95"].share) * len(table)
    percentile, findings = _weighed(traffic, percentile, name)
    gaps_ms = traffic.table["itl_ms"]
    itl_ms = None if np.isnan(gaps_ms).all() else round(float(np.nanmedian(gaps_ms)), 2)
    waits_ms = traffic.wait_ms
    is_typical = waits_ms >= np.quantile(waits_ms, 0.4, method="lower")
    is_typical &= waits_ms <= np.quantile(waits_ms, 0.6, method="higher")
    group = Group(
        verdict="",
        meets_target=None if meets_target and could_be_slow else meets_target,
        waterfall=traffic.ledger.waterfall(is_typical, _HIDDEN_SHARE),
        findings=findings,
        name=name,
        requests=len(table),
        percentile=percentile,
        wait_ms=wait_ms,
        itl_ms=itl_ms,
        tail_waterfall=traffic.ledger.waterfall(
            waits_ms >= np.quantile(waits_ms, 0.95), _HIDDEN_SHARE
        ),
        slices=find_slices(traffic),
        change=find_shift(traffic),
        slowest=slowest(traffic, _HIDDEN_SHARE),
    )
    group.verdict = _verdict(group, table.failures(), traffic)
    if blank and could_be_slow:
        group.verdict = (
            f"{blank:,} of {counted(len(table), 'answer')} held only blank space, and the waits "
            f"are to that. {group.verdict}"
        )
    if untimed:
        group.verdict = f"{describe_untimed(untimed, len(table))} {group.verdict}"
    if doubt := warm_cache_doubt(traffic.table):
        group.verdict += f" {doubt}"
    return group


def _weighed(
    traffic: Traffic, percentile: str | None, group: str | None
) -> tuple[str, list[Finding]]:
    """With the percentile that ranks them."""
    scale = Scale(traffic.wait_ms, traffic.target_ms)
    claims, gains, shown_at = [], {}, {}
    has_turns = traffic.table.flag("turn").any()
    is_recomputed = traffic.gathered(lambda at: at.prompts.missed + at.prompts.stranded) > 0
    for cause, claim in claims_on(traffic):
        if claim.costs_ms is not None:
            own = scale.gains(claim.costs_ms)
            names = {name for name in own if scale.counts(name, own[name], cause.is_waste)}
            if cause.is_waste and scale.recurs(claim.costs_ms):
                names.add("p95")
            may_spoil = cause.is_waste and has_turns and not names
            if may_spoil and scale.spoils_a_turn(claim.costs_ms, is_recomputed):
                names.add("p95")
            if not names:
                continue
            gains[claim], shown_at[claim] = own, names
        claims.append((cause, claim))
    percentile = percentile or _ranking_percentile(scale, gains, shown_at)
    for claim, own in gains.items():
        claim.gain_ms = own[percentile].ms
    findings = []
    for cause, claim in standing(claims):
        findings.append(finding := finding_of(cause, claim))
        finding.group = group
        if claim in gains:
            finding.gains_ms = {name: gain.ms for name, gain in gains[claim].items()}
            finding.intervals_ms = {name: gain.interval_ms for name, gain in gains[claim].items()}
    return percentile, ranked(findings)


def _ranking_percentile(
    scale: Scale, gains: dict[Claim, dict[str, Gain]], shown_at: dict[Claim, set[str]]
) -> str:
    """The first that the costliest fault cuts by much, and by more than any other fault does."""
    claims = sorted(gains, key=lambda claim: -claim.total_cost_ms)
    faults = [claim for claim in claims if not claim.contest]  # Prefill is much of any wait.

    def led_by(claim: Claim, rivals: list[Claim], least_share: float) -> list[str]:
        return [
            name
            for name in sorted(shown_at[claim])
            if gains[claim][name].ms >= max(gains[other][name].ms for other in rivals)
            and gains[claim][name].ms > least_share * scale.wait_ms[name]
        ]

    # Where half the requests are slow, a lesser cause can tip the median and seem the greater.
    for least_share in (_RANKING_SHARE, 0):
        if faults and faults[0] is claims[0] and (names := led_by(faults[0], claims, least_share)):
            return names[0]
    # Among a few requests, a fault that met just one can move no percentile by much.
    for claim in faults:
        if names := led_by(claim, faults, 0 if scale.is_of_few else _RANKING_SHARE):
            return names[0]
    return min(set[str]().union(*shown_at.values()) or JUDGED)


def _what_first(group: Group, traffic: Traffic) -> str:
    first = group.findings[0] if group.findings else None
    if math.isinf(group.wait_ms["p95"]) or (not first and math.isinf(group.wait_ms["p99"])):
        others = f" The answered requests show another problem. {first.summary}." if first else ""
        return f"Stop the failures first.{others}"
    if first is None:
        without_ms = traffic.wait_ms - traffic.gathered(lambda at: at.opening_ms)
        if np.median(without_ms) <= traffic.target_ms < np.median(traffic.wait_ms):
            return "That is the reading of a first turn, for which nothing could be cached."
        return "These records show no single cause for that."
    cost = f"{duration(first.gain_ms)} at {group.percentile}" if first.gain_ms else None
    if first.cause == unexplained.CAUSE.name:
        return f"These records can't explain {cost or 'all of that'}."
    return f"{first.summary}. That costs {cost}." if cost else f"{first.summary}."


def _verdict(group: Group, failures: dict[FailureKind, int], traffic: Traffic) -> str:
    target_ms = traffic.target_ms
    p50_ms, p95_ms = group.wait_ms["p50"], group.wait_ms["p95"]
    text = ""
    if failures:
        text = f"{sum(failures.values()):,} of {counted(group.requests, 'request')} failed"
        if abandoned := failures.get(FailureKind.ABANDONED):
            text += f" ({abandoned:,} because the client gave up waiting)"
        text += ". "
    if math.isinf(p50_ms):
        text += "The typical request never gets a first token."
    elif math.isinf(p95_ms):
        text += (
            f"The first visible token takes {duration(p50_ms)} at p50, and more than 5% of "
            "requests never get one."
        )
    else:
        text += (
            f"The first visible token takes {duration(p50_ms)} at p50 and {duration(p95_ms)} at p95"
        )
        if group.meets_target and not group.findings:
            if p95_ms > target_ms:
                return f"{text}. The typical request is within the {duration(target_ms)} target."
            return f"{text}, within the {duration(target_ms)} target."
        text += "."
        if group.meets_target is None and not group.findings:
            return text
    text += f" {_what_first(group, traffic)}"
    if math.isinf(p95_ms):
        return text
    if group.itl_ms is None:
        return text
    if group.itl_ms <= READING_PACE_MS:
        return (
            f"{text} Decoding is not the problem: tokens then come every {duration(group.itl_ms)}."
        )
    return f"{text} Decoding is slow too: {duration(group.itl_ms)} a token."


def _doubts(table: Table, traffic: Traffic, groups: list[Group], is_live: bool) -> list[str]:
    doubts = [
        f"{count:,} of {counted(len(table), 'request')} failed ({kind}). They count as infinitely "
        "slow in the percentiles, and are not in the waterfalls or the gains."
        for kind, count in table.failures().items()
    ]
    if untimed := without_first_token(table):
        doubts.append(f"{counted(untimed, 'request')} ended with no first token and no error.")
    if (timed := int((~traffic.table.flag("warmup")).sum())) < JUDGED["p99"].least_requests:
        what = "request" if timed == len(table) else "answered request"
        doubts.append(f"With only {counted(timed, what)}, the tail is uncertain.")
    shown = {(phase.name, phase.source) for phase in groups[0].waterfall}
    if (UNSPLIT, Origin.MEASURED) in shown:
        if traffic.busiest.visits.is_shared:
            doubts.append(
                "Others use this server too, so its time is not split into queue and prefill."
            )
        elif np.isnan(traffic.table.due_at).any():
            doubts.append(
                "The queue can't be told from prefill without each request's start time "
                "(request_received_at or timestamp; start_times in vLLM's results)."
            )
    elif ("prefill", Origin.INFERRED) in shown:
        doubts.append(
            "Queue and prefill are inferred, which assumes that these are all of the server's "
            f"requests.{'' if is_live else ' If they are not, add `--shared`.'}"
        )
    cold_ms = cold_start.costs_ms(traffic)
    found = {finding.cause for group in groups for finding in group.findings}
    if cold_ms.any() and cold_start.CAUSE.name not in found:
        doubts.append(
            f"{counted(int((cold_ms > 0).sum()), 'request')} met a cold server, for up to "
            f"{duration(float(cold_ms.max()))}: too few to move a percentile."
        )
    return doubts
