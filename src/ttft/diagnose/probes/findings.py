"""From evidence to findings. Each rule yields at most one, priced on the reference workload."""

import statistics
from collections.abc import Callable

from ttft.diagnose.finding import Cause, Finding, ranked
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.probes.samples import MIN_GAIN_MS, Estimate
from ttft.diagnose.remedies import buffering_fix, capacity_fix, fix_for, reasoning_fix
from ttft.record.run import ServerKind, Step
from ttft.units import counted, duration

# What is left of a round trip within one region.
_NEARBY_ROUND_TRIP_MS = 2.0
# Below this, the hardware rather than the prompt is what stands out.
_SLOW_TOKENS_PER_S = 1500


def find(price: Price, meets_target: bool) -> list[Finding]:
    rules = _ALWAYS if meets_target else (*_ALWAYS, *_WHEN_SLOW)
    return ranked(filter(None, (rule(price) for rule in rules)))


def _priced(
    price: Price, cause: Cause, gain: Estimate, evidence: str, fix: str | None = None
) -> Finding | None:
    if not gain.is_significant:
        return None
    return Finding(cause, round(gain.ms, 1), evidence, fix or fix_for(cause, _kind(price)))


def _kind(price: Price) -> ServerKind:
    return price.evidence.info.server.kind


def _cold_start(price: Price) -> Finding | None:
    seen = price.evidence
    if seen.cold_start is None:
        return None
    warm_ms, facts = seen.samples.tiny_wait_ms, seen.info.server
    text = (
        f"The first request took {duration(warm_ms + seen.cold_start.ms)}, "
        f"later ones {duration(warm_ms)}."
    )
    if facts.was_loaded is False:
        text += " The model was not loaded."
    if facts.unloads_after_s is not None:
        text += f" It unloads again after {facts.unloads_after_s / 60:.3g} idle minutes."
    return _priced(price, Cause.COLD_START, seen.cold_start, text)


def _truncation(price: Price) -> Finding | None:
    seen = price.evidence
    asked, context_tokens = seen.examination.reference, seen.info.server.context_tokens
    needed_tokens = asked.input_tokens + asked.output_tokens
    if record := seen.truncated:
        sent_tokens = record.planned_input_tokens or 0
        needed_tokens = max(needed_tokens, sent_tokens)
        text = (
            f"Of a prompt of about {sent_tokens:,} tokens the server read {record.input_tokens:,}, "
            "and gave no error."
        )
    elif _kind(price) is ServerKind.OLLAMA and asked.input_tokens > (
        context_tokens or needed_tokens
    ):
        text = (
            f"Ollama cuts a prompt to its context of {context_tokens:,} tokens, without an error."
        )
    else:
        return None
    text += " The answer ignores the rest, and a cut that moves defeats the prefix cache."
    fix = fix_for(
        Cause.CONTEXT_TRUNCATED, _kind(price), context=1 << (needed_tokens - 1).bit_length()
    )
    return Finding(Cause.CONTEXT_TRUNCATED, None, text, fix)


def _network(price: Price) -> Finding | None:
    seen = price.evidence
    if seen.round_trip is None:
        return None
    # Each handshake is a round trip too, and shrinks with it.
    fresh = seen.samples.of(Step.FRESH_CONNECTION)
    handshakes = 1 + any(record.tls_ms for record in fresh)
    in_handshakes_ms = min(
        seen.handshake.ms if seen.handshake else 0.0, handshakes * seen.round_trip_ms
    )
    gain = Estimate(
        seen.round_trip_ms + in_handshakes_ms - _NEARBY_ROUND_TRIP_MS, seen.round_trip.error_ms
    )
    text = (
        f"A round trip to the server takes {duration(seen.round_trip_ms)} with no model involved."
    )
    if in_handshakes_ms > _NEARBY_ROUND_TRIP_MS:
        text += f" Distance adds {duration(in_handshakes_ms)} more to each new connection."
    return _priced(price, Cause.NETWORK, gain, text)


def _connection(price: Price) -> Finding | None:
    handshake = price.evidence.handshake
    if handshake is None:
        return None
    text = (
        f"A request on a new connection takes {duration(handshake.ms)} longer than on a reused one."
    )
    return _priced(price, Cause.CONNECTION, handshake, text)


def _buffering(price: Price) -> Finding | None:
    seen, facts = price.evidence.buffering, price.evidence.info.server
    text = (
        f"{seen.first_clump_tokens} of an answer's {seen.answer_tokens} tokens arrived at once, so "
        "the first waits for later ones to be generated."
    )
    if seen.by_compressor:
        text += " Without gzip the same answer streamed."
    fix = buffering_fix(facts.kind, facts.server_header, seen.by_compressor)
    return _priced(price, Cause.BUFFERING, price.held_back, text, fix)


def _reasoning(price: Price) -> Finding | None:
    seen = price.evidence.thinking
    text = (
        f"The model thinks{' unseen' if seen.is_hidden else ''} for "
        f"{'at least' if seen.is_lower_bound else 'about'} {counted(seen.tokens, 'token')} before "
        "it answers a simple question; a hard one takes longer."
    )
    return _priced(price, Cause.REASONING, price.thinking, text, reasoning_fix(_kind(price)))


def _has_spare_compute(price: Price) -> bool:
    """Whether more requests at once would cost the running ones next to nothing."""
    seen = price.evidence
    itl_ms, by_batch = seen.samples.itl_ms, seen.concurrency.itl_ms_by_batch
    if _kind(price).is_hosted or not itl_ms or max(by_batch.values(), default=0) > 1.5 * itl_ms:
        return False
    if price.slots and price.slots < seen.reference.concurrency:
        # A decode step waits on memory; prefill shows what its tokens would cost in compute.
        return seen.reference.concurrency * seen.fit.b_ms_per_token < itl_ms
    return seen.concurrency.tiny_prompts_queue or seen.interference.stalls_streams is False


def _queueing(price: Price) -> Finding | None:
    seen, queue = price.evidence, price.queue
    concurrency = seen.reference.concurrency
    out_of_slots = price.slots is not None and price.slots < concurrency
    text = (
        f"Of {concurrency} requests that arrive together, "
        f"the mean one waits {duration(queue.ms)} for its turn"
    )
    if out_of_slots:
        text += f": the server takes {price.slots} at once, each until its answer ends."
    elif limit := seen.concurrency.parallel_prefills:
        text += f": the server prefills the equal of {counted(limit, 'prompt')} at a time."
    else:
        text += "."
    if _has_spare_compute(price):
        # With slots for all, prefills may still take turns on the device.
        left_ms = (concurrency - 1) / 2 * price.prefill_ms if out_of_slots else 0.0
        fix = fix_for(Cause.QUEUEING, _kind(price), slots=concurrency)
        text += " It has compute to spare."
    else:
        half = -(-concurrency // 2)
        left_ms, fix = price.queue_wait(half, price.slots).ms, capacity_fix(_kind(price), half)
    return _priced(price, Cause.QUEUEING, Estimate(queue.ms - left_ms, queue.error_ms), text, fix)


def _head_of_line(price: Price) -> Finding | None:
    seen = price.evidence.interference
    short_of_slots = price.evidence.concurrency.tiny_prompts_queue or price.slots == 1
    if short_of_slots and _has_spare_compute(price) and _queueing(price):
        return None  # A symptom of the queue, which more slots cure.
    text = (
        f"A short prompt sent just after one of {seen.long_tokens:,} tokens waited "
        f"{duration(seen.short_delay.ms)} for it. The gain is that of a request just behind "
        "a reference prompt that missed the cache."
    )
    return _priced(price, Cause.HEAD_OF_LINE, price.behind_long_prompt, text)


def _batch_wait(price: Price) -> Finding | None:
    seen = price.evidence.concurrency
    if price.evidence.reference.concurrency >= seen.batch_wait_size:
        return None
    text = (
        f"{seen.batch_wait_size} requests sent together start {duration(seen.batch_wait.ms)} "
        "sooner than one alone, which waits for a batch to fill."
    )
    return _priced(price, Cause.BATCH_WAIT, seen.batch_wait, text)


def _contention(price: Price) -> Finding | None:
    samples = price.evidence.samples
    tiny = samples.of(Step.FLOOR, Step.FRESH_CONNECTION)
    queued_ms = [r.server.queue_ms for r in tiny if r.server and r.server.queue_ms is not None]
    if queued_ms and (queued := samples.median(queued_ms)).is_significant:
        text = (
            "With nothing else of ours in flight, "
            f"the server reports {duration(queued.ms)} in its queue."
        )
        return _priced(price, Cause.CONTENTION, queued, text)
    waits_ms = sorted(map(samples.wait_ms, samples.tiny))
    if len(waits_ms) < 6:
        return None
    text = (
        f"Tiny prompts, sent one at a time, took from {duration(waits_ms[0])} to "
        f"{duration(waits_ms[-1])}. Our own load can't explain that."
    )
    # Measured from the second quickest, and only if that is well under the usual.
    usual = samples.median(waits_ms)
    gain = Estimate(usual.ms - waits_ms[1], max(usual.error_ms, usual.ms / 3))
    return _priced(price, Cause.CONTENTION, gain, text)


def _cache(price: Price) -> Finding | None:
    cache, reference = price.evidence.cache, price.evidence.reference
    gain = price.prefill_saving(reference.shared_tokens, 0).scaled(price.miss_share)
    if cache.exists is False:
        text = (
            f"A prompt that repeated a prefix of {cache.prefix_tokens:,} tokens took "
            f"{duration(statistics.median(cache.misses_ms))}"
        )
        text += f", a new one {duration(cache.never_seen_ms)}." if cache.never_seen_ms else "."
        return _priced(price, Cause.NO_PREFIX_CACHE, gain, text)
    if cache.is_intermittent and reference.shared_tokens > cache.too_short_tokens:
        text = (
            f"A repeated prefix hit the cache {counted(len(cache.hits_ms), 'time')} and missed it "
            f"{counted(len(cache.misses_ms), 'time')}: "
            "requests reach replicas that don't share one."
        )
        return _priced(price, Cause.CACHE_ROUTING, gain, text)
    return None


def _long_prompt(price: Price) -> Finding | None:
    reference = price.evidence.reference
    before, after = reference.unshared_tokens, reference.unshared_tokens // 2
    gain = price.prefill_saving(reference.input_tokens, reference.shared_tokens + after)
    own_ms = price.prefill_saving(reference.input_tokens, reference.shared_tokens).ms
    text = f"The {before:,} tokens that no cache can serve take {duration(own_ms)} to prefill."
    fix = fix_for(Cause.LONG_PROMPT, _kind(price), before=before, after=after)
    return _priced(price, Cause.LONG_PROMPT, gain, text, fix)


def _slow_model(price: Price) -> Finding | None:
    """What other hardware or another model would save can't be told without naming the hardware."""
    seen = price.evidence
    gpu_share, target_ms = seen.info.server.gpu_share, seen.reference.target_ms
    rate = (seen.prefill_rate() or (None,))[0]
    in_server_ms = seen.fit.a_ms - seen.round_trip_ms - seen.concurrency.batch_wait.ms
    cause = Cause.SLOW_PREFILL
    if gpu_share is not None and 0 < gpu_share < 0.99:
        cause = Cause.CPU_OFFLOAD
        text = (
            f"Ollama keeps {1 - gpu_share:.0%} of the model on the CPU, "
            "which every token must pass."
        )
    elif rate and rate < _SLOW_TOKENS_PER_S and price.prefill_ms > target_ms / 2:
        text = (
            f"Prefill runs at {rate:,.0f} tokens a "
            f"second{', all on the CPU' if gpu_share == 0 else ''}."
        )
    elif in_server_ms > max(0.8 * target_ms, 50) and not _contention(price):
        text = (
            f"Even a tiny prompt spends {duration(in_server_ms)} in the server: a large model's "
            "first step, or a gateway or filter before it."
        )
    else:
        return None
    gains_ms = {
        each.text: price.prefill_ms - (each.prefill_ms or price.prefill_ms * (each.share or 0))
        for each in seen.examination.alternatives
    }
    if not (gains_ms := {name: ms for name, ms in gains_ms.items() if ms >= MIN_GAIN_MS}):
        return Finding(cause, None, text, fix_for(cause, _kind(price)))
    first, *others = (f"{name} (saves about {duration(ms)})" for name, ms in gains_ms.items())
    fix = f"Use {', or '.join([first, *others])}. {fix_for(cause, _kind(price))}"
    return Finding(cause, round(next(iter(gains_ms.values())), 1), text, fix)


_Rule = Callable[[Price], Finding | None]
_ALWAYS: tuple[_Rule, ...] = (_cold_start, _truncation)
_WHEN_SLOW: tuple[_Rule, ...] = (
    *(_network, _connection, _buffering, _reasoning, _queueing, _head_of_line, _batch_wait),
    *(_contention, _cache, _long_prompt, _slow_model),
)
