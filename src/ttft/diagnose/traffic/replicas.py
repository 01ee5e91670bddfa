"""What running replicas' own metrics say of the wait. They give means, and no percentiles."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ttft.diagnose.breakdown import Phase, Source, balance
from ttft.diagnose.finding import Cause, Finding, ranked
from ttft.diagnose.probes.samples import MIN_GAIN_MS
from ttft.diagnose.remedies import capacity_fix, fix_for
from ttft.record.run import ReplicaMetrics
from ttft.units import duration

_SLOWER_BY = 1.5
_LEAST_REQUESTS = 5
_LOW_HIT_SHARE = 0.1
_CACHEABLE_TOKENS = 512


@dataclass(frozen=True, slots=True)
class FleetDiagnosis:
    verdict: str
    mean_ttft_ms: float | None
    waterfall: list[Phase]
    findings: list[Finding]
    slow_replica: str | None
    replicas: Sequence[ReplicaMetrics]
    warnings: list[str]


def _mean(
    replicas: Sequence[ReplicaMetrics], read: Callable[[ReplicaMetrics], float | None]
) -> float | None:
    pairs = [(value, each.requests or 1) for each in replicas if (value := read(each)) is not None]
    return statistics.fmean(*zip(*pairs, strict=True)) if pairs else None


def _prefill_ms(replica: ReplicaMetrics) -> float | None:
    if replica.mean_prefill_ms is not None or replica.mean_ttft_ms is None:
        return replica.mean_prefill_ms
    return max(replica.mean_ttft_ms - (replica.mean_queue_ms or 0.0), 0.0)


def diagnose_fleet(replicas: Sequence[ReplicaMetrics], target_ms: float) -> FleetDiagnosis:
    ttft_ms = _mean(replicas, lambda each: each.mean_ttft_ms)
    if ttft_ms is None:
        return _without_times(replicas)
    queue_ms, prefill_ms = _mean(replicas, lambda r: r.mean_queue_ms), _mean(replicas, _prefill_ms)
    source = Source.REPORTED if any(r.mean_prefill_ms for r in replicas) else Source.INFERRED
    phases = balance(
        ttft_ms, [("queue", queue_ms, Source.REPORTED), ("prefill", prefill_ms, source)]
    )
    slow = _slow_replica(replicas, target_ms)
    others = [replica for replica in replicas if replica is not slow]
    findings = [_outlier_finding(slow, others, ttft_ms)] if slow else []
    share = sum(r.requests or 0 for r in others) / (sum(r.requests or 0 for r in replicas) or 1)
    findings = ranked([*findings, *_common_findings(others, share or 1.0, target_ms)])
    verdict = f"The mean first token takes {duration(ttft_ms)}"
    if slow and findings[0].evidence.startswith(slow.url):
        verdict += f", and one replica owns the wait: {slow.url}."
    elif findings:
        verdict += f". Fix {findings[0].cause} first."
    else:
        verdict += f", within the {duration(target_ms)} target." if ttft_ms <= target_ms else "."
    warnings = [f"{r.url} finished no request meanwhile." for r in replicas if not r.requests]
    return FleetDiagnosis(
        verdict, round(ttft_ms, 1), phases, findings, slow.url if slow else None, replicas, warnings
    )


def _slow_replica(replicas: Sequence[ReplicaMetrics], target_ms: float) -> ReplicaMetrics | None:
    busy = [
        each for each in replicas if (each.requests or 0) >= _LEAST_REQUESTS and each.mean_ttft_ms
    ]
    if len(busy) < 2:
        return None
    *others, slow = sorted(busy, key=lambda each: each.mean_ttft_ms or 0.0)
    next_ms = others[-1].mean_ttft_ms or 0.0
    is_slow = (slow.mean_ttft_ms or 0.0) > max(
        _SLOWER_BY * next_ms, next_ms + MIN_GAIN_MS, target_ms
    )
    return slow if is_slow else None


def _outlier_finding(
    slow: ReplicaMetrics, others: list[ReplicaMetrics], fleet_ms: float
) -> Finding:
    def usual(read: Callable[[ReplicaMetrics], float | None]) -> float:
        return _mean(others, read) or 0.0

    usual_ms, own_prefill_ms = usual(lambda each: each.mean_ttft_ms), _prefill_ms(slow) or 0.0
    text = (
        f"{slow.url} takes {duration(slow.mean_ttft_ms or 0.0)}, the others {duration(usual_ms)}."
    )
    hit_share = usual(lambda each: each.cache_hit_share)
    if own_prefill_ms < _SLOWER_BY * usual(_prefill_ms):
        cause, fix = Cause.QUEUEING, "Balance by load: send each request to the least busy replica."
        text += f" Its queue takes {duration(slow.mean_queue_ms or 0.0)}."
    elif slow.cache_hit_share is not None and slow.cache_hit_share < hit_share - 0.2:
        cause = Cause.CACHE_ROUTING if slow.cache_hit_share else Cause.NO_PREFIX_CACHE
        text += f" Its cache serves {slow.cache_hit_share:.0%} of tokens, theirs {hit_share:.0%}."
        fix = fix_for(cause, slow.server)
    elif (slow.mean_prompt_tokens or 0) > _SLOWER_BY * usual(lambda each: each.mean_prompt_tokens):
        cause, fix = (
            Cause.LONG_PROMPT,
            "Spread the long prompts over the replicas, or shorten them.",
        )
        text += f" Its prompts have {slow.mean_prompt_tokens:,.0f} tokens."
    else:
        cause, fix = Cause.CONTENTION, fix_for(Cause.CONTENTION, slow.server)
        text += f" Its prefill takes {duration(own_prefill_ms)}, which its prompts don't explain."
    return Finding(cause, round(fleet_ms - usual_ms, 1), text, fix)


def _common_findings(
    replicas: list[ReplicaMetrics], share: float, target_ms: float
) -> Iterator[Finding]:
    """`share` is these replicas' share of all requests."""
    server = replicas[0].server
    ttft_ms, queue_ms, prefill_ms, tokens = (
        _mean(replicas, read) or 0.0
        for read in (
            *(lambda each: each.mean_ttft_ms, lambda each: each.mean_queue_ms),
            *(_prefill_ms, lambda each: each.mean_prompt_tokens),
        )
    )
    if queue_ms >= MIN_GAIN_MS and queue_ms > ttft_ms * (0.1 if ttft_ms > target_ms else 0.5):
        text = f"The mean request waits {duration(queue_ms)} in the queue."
        yield Finding(Cause.QUEUEING, round(share * queue_ms, 1), text, capacity_fix(server, None))
    saving_ms = prefill_ms - target_ms / 2
    if ttft_ms <= target_ms or saving_ms < MIN_GAIN_MS:
        return
    hit_share, text = (
        _mean(replicas, lambda r: r.cache_hit_share),
        f"Prefill takes {duration(prefill_ms)}",
    )
    before = round(tokens * (1 - (hit_share or 0.0)))
    if hit_share is not None and hit_share < _LOW_HIT_SHARE and tokens >= _CACHEABLE_TOKENS:
        cause = Cause.UNSTABLE_PREFIX if len(replicas) == 1 else Cause.CACHE_ROUTING
        cause = cause if hit_share else Cause.NO_PREFIX_CACHE
        evidence = (
            f"The cache serves {hit_share:.0%} of prompt tokens. "
            "The gain depends on how many repeat."
        )
        yield Finding(cause, None, evidence, fix_for(cause, server))
    if before >= _CACHEABLE_TOKENS:
        fix = fix_for(Cause.LONG_PROMPT, server, before=before, after=before // 2)
        text += f" for {before:,} uncached tokens."
        yield Finding(Cause.LONG_PROMPT, round(share * prefill_ms / 2, 1), text, fix)
    else:
        yield Finding(Cause.SLOW_PREFILL, None, f"{text}.", fix_for(Cause.SLOW_PREFILL, server))


def _without_times(replicas: Sequence[ReplicaMetrics]) -> FleetDiagnosis:
    """llama-server publishes no times, and a jammed server finishes nothing. Queues still show."""
    queued = [each for each in replicas if (each.mean_waiting or 0) >= 0.5]
    findings = [
        Finding(
            *(Cause.QUEUEING, None),
            f"At {each.url}, "
            f"{each.mean_waiting:.1f} requests wait while {each.mean_running or 0:.1f} run.",
            capacity_fix(each.server, None),
        )
        for each in queued
    ]
    is_idle = not any(each.mean_running or each.prefill_tokens_per_s for each in replicas)
    verdict = "Requests are queueing." if queued else "No queue was seen."
    warning = (
        "No request came while watching. Raise --duration, or watch at a busier time."
        if is_idle and not queued
        else "These pages tell no first-token times. `ttft doctor` can measure them."
    )
    slow = queued[0].url if len(queued) == 1 < len(replicas) else None
    return FleetDiagnosis(verdict, None, [], findings, slow, replicas, [warning])
