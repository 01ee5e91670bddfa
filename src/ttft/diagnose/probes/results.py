"""One line on what each probe showed, or on why it showed nothing."""

import statistics
from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from ttft.diagnose.probes.evidence import Probed
from ttft.diagnose.probes.floor import is_material
from ttft.diagnose.probes.samples import Timing
from ttft.diagnose.thresholds import MIN_GAIN_MS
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


class _Shown(NamedTuple):
    parts: list[str]  # Empty if the probe did not run.
    is_decided: bool = True


_ON_REQUEST = (Probe.OWN_REQUESTS, Probe.HOP)
_UNDECIDED = "it was too noisy to be sure"


def probe_results(seen: Probed) -> list[ProbeResult]:
    results = []
    examination = seen.examination
    for probe, describe in _DESCRIBERS.items():
        (parts, is_decided), reason = describe(seen), examination.cut_short.get(probe)
        if probe in _ON_REQUEST and not (parts or reason):
            continue
        if not parts:
            status, parts = Status.SKIPPED, [f"not run: {reason or 'the run ended first'}"]
        elif not is_decided:
            status = Status.UNDECIDED
        else:
            status = Status.PARTIAL if reason else Status.DONE
        if reason and status is not Status.SKIPPED:
            parts.append(f"cut short: {reason}")
        results.append(ProbeResult(probe, status, "; ".join(parts)))
    return results


def _cold_start(seen: Probed) -> _Shown:
    if seen.cold_start is None:
        return _Shown([])
    if seen.cold_start.is_significant:
        return _Shown(
            [f"{duration(seen.cold_start.ms)} on the first request, kept out of all else"]
        )
    is_decided = seen.cold_start.ms < MIN_GAIN_MS
    parts = ["none" if is_decided else f"the first request was slower, but {_UNDECIDED}"]
    if (idle_s := seen.info.server.unloads_after_s) is not None:
        parts.append(f"the model unloads after {idle_s / 60:.3g} idle minutes")
    return _Shown(parts, is_decided)


def _connection(seen: Probed) -> _Shown:
    parts = []
    if seen.samples.of(Step.FLOOR):
        parts.append(f"a tiny prompt takes {duration(seen.samples.tiny_wait_ms)}")
    if seen.route.round_trip:
        parts.append(f"round trip {duration(seen.round_trip_ms)}")
    fresh = seen.samples.of(Step.FRESH_CONNECTION)
    for name, field in (("DNS", "dns_ms"), ("TCP", "connect_ms"), ("TLS", "tls_ms")):
        if times_ms := [ms for record in fresh if (ms := getattr(record, field)) is not None]:
            parts.append(f"{name} {duration(statistics.median(times_ms))}")
    gap = max(seen.route.fresh_extra, seen.route.reused_extra)
    if gap.ms >= MIN_GAIN_MS and not gap.is_decided:
        parts.append(f"new and open connections may differ, but {_UNDECIDED}")
    return _Shown(parts)


def _answer(seen: Probed) -> _Shown:
    if not seen.samples.of(Step.ANSWER):
        return _Shown([])
    if seen.samples.itl_ms is None:
        return _Shown(["the answers were too short to tell"], is_decided=False)
    if _is_open(seen.buffering.held):
        return _Shown([f"tokens came in a clump, as if held, but {_UNDECIDED}"], is_decided=False)
    thinking = seen.thinking
    is_held = is_material(seen.buffering.held, seen.reference.target_ms)
    parts = [
        "held back" if is_held else "streams live",
        f"{duration(seen.samples.itl_ms)} a token",
        f"thinks for {counted(thinking.tokens, 'token')}"
        if thinking.tokens
        else "no thinking shown",
    ]
    return _Shown(parts)


def _prompt_length(seen: Probed) -> _Shown:
    if not seen.samples.of(Step.LADDER):
        return _Shown([])
    reach = f"measured up to {seen.fit.longest_prompt_tokens:,} tokens"
    if extras_ms := seen.samples.spikes.extras_ms.values():
        reach += f", without {counted(len(extras_ms), 'spike')} of up to {duration(max(extras_ms))}"
    if (known := seen.prefill_rate()) is None:
        return _Shown(["too noisy to tell what a longer prompt costs", reach], is_decided=False)
    rate, (low, high) = known
    pace = f"{rate:,.0f} tokens/s at {seen.rate_tokens:,} (95% CI {low:,.0f}–{high:,.0f})"
    return _Shown([pace, reach])


def _cache(seen: Probed) -> _Shown:
    cache = seen.cache
    if cache.exists is None:
        ran = seen.samples.of(Step.CACHE_REPEAT)
        parts = [f"no hit was reported, and {_UNDECIDED}"] if ran else []
        return _Shown(parts, is_decided=False)
    if not cache.exists:
        parts = [f"no hit in {counted(len(cache.misses_ms), 'repeat')}"]
        if cache.next_turn_hit_ms is not None:
            parts.append("a conversation's next turn hits")
        return _Shown(parts)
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
        outcome = "misses" if cache.early_change_misses else "hits"
        parts.append(f"a prompt changed near its start {outcome}")
    if cache.shared_in_flight is not None:
        times = "only once" if cache.shared_in_flight else "once each"
        parts.append(f"requests sent together compute a new prefix {times}")
    return _Shown(parts)


def _concurrency(seen: Probed) -> _Shown:
    load = seen.concurrency
    if load.largest_burst < 2:
        return _Shown([])
    parts, is_slower = [], False
    if load.parallel_prefills:
        parts.append(
            f"reads {counted(load.parallel_prefills, 'prompt')} at a time, and others queue"
        )
    elif load.extra_wait:
        largest = max(load.extra_wait)
        is_slower = load.extra_wait[largest].is_significant
        parts.append(
            f"{largest} at once are slower, but {_UNDECIDED}"
            if is_slower
            else f"no queue at {largest} at once"
        )
    if load.slots:
        parts.append(counted(load.slots, "slot"))
    if len(load.itl_ms_by_batch) > 1:
        size = max(load.itl_ms_by_batch)
        parts.append(f"{duration(load.itl_ms_by_batch[size])} a token with {size} streams")
    if load.batch_wait.is_significant:
        parts.append(f"a lone request waits {duration(load.batch_wait.ms)} for a batch")
    return _Shown(parts, is_decided=not is_slower)


def _interference(seen: Probed) -> _Shown:
    result, parts = seen.interference, []
    is_unclear = result.is_undecided
    if result.blocked_share is not None:
        behind = (
            f"behind {result.long_tokens:,} tokens a short prompt waits "
            f"{duration(result.short_delay.ms)} more"
        )
        parts.append(f"{behind}, but {_UNDECIDED}" if is_unclear else behind)
    if result.longest_gap_ms is not None:
        stall = f"a running stream stalls for {duration(result.longest_gap_ms)}"
        parts.append(stall if result.stalls_streams else "a running stream goes on")
    return _Shown(parts, is_decided=not is_unclear)


def _is_open(cost: Timing) -> bool:
    return cost.ms >= MIN_GAIN_MS and not cost.is_decided


def _describe_cost(cost: Timing) -> str:
    if cost.is_decided:
        return duration(cost.ms)
    return (
        f"perhaps {duration(cost.ms)}, but {_UNDECIDED}" if _is_open(cost) else "no measurable time"
    )


def _own_requests(seen: Probed) -> _Shown:
    if (own := seen.own) is None:
        return _Shown([])
    parts = [f"{duration(own.wait_ms)} in {counted(len(own.records), 'sample')}"]
    parts += [f"{trait.name}: {_describe_cost(trait.cost)}" for trait in own.traits]
    return _Shown(parts, is_decided=not any(_is_open(trait.cost) for trait in own.traits))


def _hop(seen: Probed) -> _Shown:
    if (hop := seen.hop) is None:
        return _Shown([])
    parts = [
        f"a tiny prompt takes {duration(hop.behind_ms)} at {hop.behind.url}",
        f"this hop adds {_describe_cost(hop.on_tiny)}",
    ]
    if hop.long_tokens:
        parts.append(f"on {hop.long_tokens:,} tokens it adds {_describe_cost(hop.on_long)}")
    if hop.streams_live is not None:
        parts.append("it streams live there" if hop.streams_live else "it is held there too")
    if hop.caches is not None:
        parts.append(f"a repeated prefix {'hits there' if hop.caches else 'misses there too'}")
    return _Shown(parts, is_decided=not _is_open(hop.on_tiny))


_DESCRIBERS: dict[Probe, Callable[[Probed], _Shown]] = {
    Probe.COLD_START: _cold_start,
    Probe.CONNECTION: _connection,
    Probe.ANSWER: _answer,
    Probe.PROMPT_LENGTH: _prompt_length,
    Probe.OWN_REQUESTS: _own_requests,
    Probe.CACHE: _cache,
    Probe.HOP: _hop,
    Probe.CONCURRENCY: _concurrency,
    Probe.INTERFERENCE: _interference,
}
