"""One line on what each probe showed, or on why it showed nothing."""

import statistics
from collections.abc import Callable
from enum import StrEnum

from msgspec import Struct

from ttft.diagnose.probes.evidence import Evidence
from ttft.record.run import Probe, Step
from ttft.units import counted, duration


class Status(StrEnum):
    DONE = "done"
    PARTIAL = "partial"
    UNDECIDED = "undecided"
    SKIPPED = "skipped"


class ProbeResult(Struct):
    probe: Probe
    status: Status
    summary: str


_UNDECIDED = "noise left it undecided"


def probe_results(seen: Evidence) -> list[ProbeResult]:
    results = []
    for probe, describe in _DESCRIBERS.items():
        parts, reason = describe(seen), seen.examination.cut_short.get(probe)
        if not parts:
            status, parts = Status.SKIPPED, [f"not run: {reason or 'the run ended first'}"]
        elif _UNDECIDED in parts[0]:
            status = Status.UNDECIDED
        else:
            status = Status.PARTIAL if reason else Status.DONE
        if reason and status is not Status.SKIPPED:
            parts.append(f"cut short: {reason}")
        results.append(ProbeResult(probe, status, "; ".join(parts)))
    return results


def _cold_start(seen: Evidence) -> list[str]:
    if seen.cold_start is None:
        return []
    if seen.cold_start.is_significant:
        return [f"{duration(seen.cold_start.ms)} on the first request, kept out of all else"]
    parts = [
        f"the first request was slower, but {_UNDECIDED}" if seen.cold_start.ms >= 50 else "none"
    ]
    if (idle_s := seen.info.server.unloads_after_s) is not None:
        parts.append(f"the model unloads after {idle_s / 60:.3g} idle minutes")
    return parts


def _connection(seen: Evidence) -> list[str]:
    parts = []
    if seen.samples.of(Step.FLOOR):
        parts.append(f"a tiny prompt takes {duration(seen.samples.tiny_wait_ms)}")
    if seen.round_trip:
        parts.append(f"round trip {duration(seen.round_trip_ms)}")
    fresh = seen.samples.of(Step.FRESH_CONNECTION)
    for name, field in (("DNS", "dns_ms"), ("TCP", "connect_ms"), ("TLS", "tls_ms")):
        if times_ms := [ms for record in fresh if (ms := getattr(record, field)) is not None]:
            parts.append(f"{name} {duration(statistics.median(times_ms))}")
    return parts


def _answer(seen: Evidence) -> list[str]:
    if not seen.samples.of(Step.ANSWER):
        return []
    if seen.samples.itl_ms is None:
        return [f"the answers were too short, and {_UNDECIDED}"]
    thinking = seen.thinking
    return [
        "held back" if seen.buffering.held.is_significant else "streams live",
        f"{duration(seen.samples.itl_ms)} a token",
        f"thinks for {counted(thinking.tokens, 'token')}" if thinking.tokens else "no thinking",
    ]


def _prompt_length(seen: Evidence) -> list[str]:
    if not seen.samples.of(Step.LADDER):
        return []
    reach = f"measured up to {seen.fit.longest_prompt_tokens:,} tokens"
    if (known := seen.prefill_rate()) is None:
        return [f"length costs so little that {_UNDECIDED}", reach]
    rate, (low, high) = known
    return [f"{rate:,.0f} tokens/s at {seen.rate_tokens:,} (95% CI {low:,.0f}–{high:,.0f})", reach]


def _cache(seen: Evidence) -> list[str]:
    cache = seen.cache
    if cache.exists is None:
        ran = seen.samples.of(Step.CACHE_REPEAT)
        return [f"no cached count is reported, and {_UNDECIDED}"] if ran else []
    if not cache.exists:
        return [f"no hit in {counted(len(cache.misses_ms), 'repeat')}"]
    repeats = len(cache.hits_ms) + len(cache.misses_ms)
    parts = [f"{len(cache.hits_ms)} of {repeats} repeats hit"]
    if cache.never_seen_ms is not None:
        parts[0] += (
            ": "
            f"{duration(statistics.median(cache.hits_ms))} against {duration(cache.never_seen_ms)}"
        )
    if cache.too_short_tokens:
        parts.append(
            f"a prefix of {cache.too_short_tokens:,} tokens is too short, "
            f"{cache.prefix_tokens:,} is not"
        )
    if cache.early_change_misses is not None:
        parts.append(f"one early change {'loses' if cache.early_change_misses else 'keeps'} it")
    if cache.shared_in_flight is not None:
        parts.append(f"a burst {'shares' if cache.shared_in_flight else 'repeats'} a cold prefix")
    return parts


def _concurrency(seen: Evidence) -> list[str]:
    load = seen.concurrency
    if load.largest_burst < 2:
        return []
    parts = []
    if load.parallel_prefills:
        parts.append(f"prefills queue beyond {load.parallel_prefills} at once")
    elif load.extra_wait:
        largest = max(load.extra_wait)
        slower = load.extra_wait[largest].is_significant
        parts.append(
            f"{largest} at once are slower, but {_UNDECIDED}"
            if slower
            else f"no queue at {largest} at once"
        )
    if load.slots:
        parts.append(counted(load.slots, "slot"))
    if len(load.itl_ms_by_batch) > 1:
        size = max(load.itl_ms_by_batch)
        parts.append(f"{duration(load.itl_ms_by_batch[size])} a token with {size} streams")
    if load.batch_wait.is_significant:
        parts.append(f"a lone request waits {duration(load.batch_wait.ms)} for a batch")
    return parts


def _interference(seen: Evidence) -> list[str]:
    result, parts = seen.interference, []
    if result.blocked_share is not None:
        behind = (
            f"behind {result.long_tokens:,} tokens a short prompt waits "
            f"{duration(result.short_delay.ms)} more"
        )
        is_unclear = result.short_delay.ms >= 50 and not result.short_delay.is_significant
        parts.append(f"{behind}, but {_UNDECIDED}" if is_unclear else behind)
    if result.longest_gap_ms is not None:
        stall = f"a running stream stalls for {duration(result.longest_gap_ms)}"
        parts.append(stall if result.stalls_streams else "a running stream goes on")
    return parts


_DESCRIBERS: dict[Probe, Callable[[Evidence], list[str]]] = {
    Probe.COLD_START: _cold_start,
    Probe.CONNECTION: _connection,
    Probe.ANSWER: _answer,
    Probe.PROMPT_LENGTH: _prompt_length,
    Probe.CACHE: _cache,
    Probe.CONCURRENCY: _concurrency,
    Probe.INTERFERENCE: _interference,
}
