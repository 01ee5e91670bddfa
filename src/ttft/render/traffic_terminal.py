"""Diagnosed traffic in a terminal."""

from functools import partial
from pathlib import Path

from ttft.diagnose.traffic.diagnosis import TrafficDiagnosis
from ttft.diagnose.traffic.findings import TrafficFinding
from ttft.render import traffic_text
from ttft.render.terminal import (
    hanging,
    heading,
    new_console,
    print_ending,
    print_findings,
    waterfall,
)
from ttft.units import duration

_SLOWEST_SHOWN = 5


def _details(percentile: str, finding: TrafficFinding) -> list[str]:
    return [traffic_text.gains(finding, percentile)]


def print_traffic(diagnosis: TrafficDiagnosis, page: Path | None) -> None:
    console = new_console()
    for group, ledger in zip(diagnosis.groups, diagnosis.ledgers, strict=True):
        console.print()
        hanging(console, "", traffic_text.title(group), style="dim")
        is_healthy = group.meets_target and not group.findings
        hanging(console, "", diagnosis.verdict(group), style="bold green" if is_healthy else "bold")
        bands = (group.waterfall, group.tail_waterfall)
        for title, phases in zip(traffic_text.band_titles(group), bands, strict=True):
            heading(console, title)
            console.print(waterfall(phases))
        details = partial(_details, group.percentile)
        print_findings(console, group.findings, f" at {group.percentile}", details)
        if lines := traffic_text.patterns(group, float(ledger.table.due_at[0])):
            heading(console, "Who and when")
            for line in lines:
                hanging(console, "  ", line)
        if not is_healthy:
            heading(console, "Slowest requests")
            for request in group.slowest[:_SLOWEST_SHOWN]:
                text = f"{request.id[:40]}: {traffic_text.largest_phases(request)}"
                hanging(console, f"{duration(request.wait_ms):>9}  ", text)
    print_ending(console, diagnosis.warnings, page)
