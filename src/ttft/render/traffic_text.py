"""Sentences that the terminal and the page share about diagnosed traffic."""

from datetime import UTC, datetime

from ttft.diagnose.traffic.diagnosis import Group, SlowRequest
from ttft.diagnose.traffic.findings import TrafficFinding
from ttft.units import counted, duration

_UNIX_TIMES = (1e9, 1e10)  # Any other is on some machine's own clock.


def moment(at_s: float, start_s: float) -> str:
    if _UNIX_TIMES[0] < at_s < _UNIX_TIMES[1]:
        return f"{datetime.fromtimestamp(at_s, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return f"{at_s - start_s:,.0f} s into the records"


def title(group: Group) -> str:
    return f"{group.name}: " * bool(group.name) + counted(group.requests, "request")


def band_titles(group: Group) -> list[str]:
    bands = (("A typical request", group.waterfall), ("The slowest 5%", group.tail_waterfall))
    return [f"{name}: {duration(sum(phase.ms for phase in phases))}" for name, phases in bands]


def gains(finding: TrafficFinding, percentile: str) -> str:
    if finding.gains_ms is None or finding.intervals_ms is None:
        return ""
    low, high = map(duration, finding.intervals_ms[percentile])
    others = (
        f"{duration(ms)} at {name}" for name, ms in finding.gains_ms.items() if name != percentile
    )
    return f"95% CI {low} to {high}; {', '.join(others)}."


def patterns(group: Group, start_s: float) -> list[str]:
    lines = [
        f"{each.dimension} {each.value} has {each.share_of_requests:.0%} of the requests and "
        f"{each.share_of_tail:.0%} of the slowest. Its p95 is {duration(each.p95_ms)} against "
        f"{duration(each.others_p95_ms)}, mostly for {each.phase}."
        for each in group.slices
    ]
    if change := group.change:
        until = f" until {moment(change.until, start_s)}" if change.until else ""
        lines.append(
            f"From {moment(change.at, start_s)}{until}, {change.percentile} is "
            f"{duration(change.after_ms)} against {duration(change.before_ms)}, "
            f"mostly for {change.phase}."
        )
    return lines


def largest_phases(request: SlowRequest) -> str:
    phases = sorted(request.phases, key=lambda phase: -phase.ms)[:2]
    return ", ".join(f"{p.name} {duration(p.ms)}" for p in phases if p.ms > request.wait_ms / 10)
