"""The report on what replicas' metrics showed."""

from ttft.diagnose.verdicts.fleet import FleetDiagnosis
from ttft.record.run import ReplicaMetrics
from ttft.render.blocks import Block, Headline, Report, Section, Text
from ttft.render.parts import findings_section, waterfall_of
from ttft.units import duration


def fleet_report(diagnosis: FleetDiagnosis) -> Report:
    blocks: list[Block] = [Headline(diagnosis.verdict)]
    if diagnosis.waterfall:
        blocks.append(Section("The mean request", [waterfall_of(diagnosis.waterfall)]))
    replicas = [Text(f"{each.url}: {describe_replica(each)}") for each in diagnosis.replicas]
    blocks += [findings_section(diagnosis.findings), Section("Replicas", replicas)]
    return Report("ttft diagnose --server-metrics", "", blocks, diagnosis.warnings)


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
