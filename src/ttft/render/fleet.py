"""What replicas' metrics showed, in a terminal or as a page."""

from pathlib import Path

from ttft.diagnose.traffic.replicas import FleetDiagnosis
from ttft.record.run import ReplicaMetrics
from ttft.render.terminal import (
    hanging,
    heading,
    new_console,
    print_ending,
    print_findings,
    waterfall,
)
from ttft.units import duration


def describe_replica(replica: ReplicaMetrics) -> str:
    parts = []
    if replica.mean_ttft_ms is not None:
        parts.append(f"{replica.requests:,.0f} requests at {duration(replica.mean_ttft_ms)}")
    if replica.mean_waiting is not None:
        parts.append(f"{replica.mean_waiting:g} waiting (at most {replica.max_waiting:g})")
    if replica.mean_running is not None:
        parts.append(f"{replica.mean_running:g} running")
    if replica.mean_queue_ms is not None:
        parts.append(f"{duration(replica.mean_queue_ms)} in the queue")
    if replica.prefill_tokens_per_s:
        parts.append(f"prefill at {replica.prefill_tokens_per_s:,.0f} tokens a second")
    if replica.cache_hit_share is not None:
        parts.append(f"{replica.cache_hit_share:.0%} of prompt tokens cached")
    return ", ".join(parts) or "no answer"


def print_fleet(diagnosis: FleetDiagnosis, page: Path | None) -> None:
    console = new_console()
    heading(console, diagnosis.verdict)
    if diagnosis.waterfall:
        heading(console, "The mean request")
        console.print(waterfall(diagnosis.waterfall))
    print_findings(console, diagnosis.findings)
    heading(console, "Replicas")
    for replica in diagnosis.replicas:
        hanging(console, "  ", f"{replica.url}: {describe_replica(replica)}")
    print_ending(console, diagnosis.warnings, page)


def fleet_page(diagnosis: FleetDiagnosis) -> str:
    from ttft.render.page import render_page

    return render_page(
        "fleet.html",
        title="ttft diagnose",
        subject="server metrics",
        headline=diagnosis.verdict,
        warnings=diagnosis.warnings,
        charts=[],
        diagnosis=diagnosis,
        describe_replica=describe_replica,
    )
