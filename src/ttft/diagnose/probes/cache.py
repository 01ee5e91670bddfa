"""What repeated prefixes show of a prefix cache."""

import statistics
from dataclasses import dataclass, field

from ttft.diagnose.probes.samples import Samples, prompt_tokens
from ttft.record.profile import PrefillFit
from ttft.record.record import Record
from ttft.record.run import Step

# A server may cache in blocks this large, so a shorter prefix that misses shows nothing.
LEAST_TELLING_PREFIX_TOKENS = 256
_INTERMITTENT_MISS_SHARE = 0.25
_MANY_HITS = 3
_MANY_REPEATS = 5
# The clock is never surer than this, however steady tiny prompts were.
_LEAST_NOISE_SHARE = 0.03
_LEAST_NOISE_MS = 1.0
# For the clock to tell a hit, the saving must be this many times the noise. To overrule a count
# of 0 it must be larger, and nearly all be seen.
_TELLING_NOISES = 4
_OVERRULING_NOISES = 10
_OVERRULING_SHARE = 0.75
_COMPUTED_ONCE = 1.5  # Half way to twice.


@dataclass(slots=True)
class Cache:
    exists: bool | None = None
    # Of the repeats at the prefix length that decided it.
    prefix_tokens: int = 0
    input_tokens: int = 0
    primes: list[Record] = field(default_factory=list)
    hits: list[Record] = field(default_factory=list)
    misses: list[Record] = field(default_factory=list)
    # Their waits, without any decoding before the first token showed.
    hits_ms: list[float] = field(default_factory=list)
    misses_ms: list[float] = field(default_factory=list)
    never_seen_ms: float | None = None
    miss_share: float = 1.0
    # The longest prefix that never hit, where a longer one did.
    too_short_tokens: int = 0
    early_change_misses: bool | None = None
    shared_in_flight: bool | None = None
    # Where no repeat hit: the wait of a conversation's next turn, if that did.
    next_turn_hit_ms: float | None = None

    @property
    def is_intermittent(self) -> bool:
        """One miss among many hits is an eviction or a slow write, not routing."""
        is_one_among_many = len(self.misses_ms) <= 1 and len(self.hits_ms) >= _MANY_HITS
        is_often = self.miss_share >= _INTERMITTENT_MISS_SHARE
        return bool(self.hits_ms) and is_often and not is_one_among_many


def is_hit(record: Record, samples: Samples, fit: PrefillFit) -> bool | None:
    """By the server's count where it gives one, else by the clock. None if neither can tell."""
    prefix_tokens = record.planned_cached_tokens or 0
    if record.cached_tokens is not None and record.cached_tokens >= prefix_tokens / 2:
        return True
    input_tokens = prompt_tokens(record)
    primes = [prime for prime in samples.of(Step.CACHE_PRIME) if prime.group == record.group]
    miss_ms = fit.ttft_ms(input_tokens)
    if primes:  # The prime is a miss of this very shape, but only one sample of it.
        miss_ms = min(miss_ms, (miss_ms + samples.wait_ms(primes[0])) / 2)
    saving_ms = fit.prefill_ms(prefix_tokens)
    saved_ms = miss_ms - samples.wait_ms(record)
    noise_ms = max(samples.noise_ms, _LEAST_NOISE_SHARE * miss_ms, _LEAST_NOISE_MS)
    if record.cached_tokens is not None:
        # Some gateways report 0 whatever happened; only a plain saving overrules that.
        is_plain = saving_ms > _OVERRULING_NOISES * noise_ms
        return is_plain and saved_ms > _OVERRULING_SHARE * saving_ms
    return saved_ms > saving_ms / 2 if saving_ms > _TELLING_NOISES * noise_ms else None


def read_cache(samples: Samples, fit: PrefillFit, parallel_prefills: int | None) -> Cache:
    by_length: dict[int, list[tuple[Record, bool]]] = {}
    for record in samples.of(Step.CACHE_REPEAT):
        if (hit := is_hit(record, samples, fit)) is not None:
            by_length.setdefault(record.planned_cached_tokens or 0, []).append((record, hit))
    if not by_length:
        return Cache()

    def has_hits(repeats: list[tuple[Record, bool]]) -> bool:
        hits = [record for record, hit in repeats if hit]
        # Among many repeats judged by the clock alone, one quick answer is luck.
        lucky = 1 if len(repeats) >= _MANY_REPEATS else 0
        return len(hits) > lucky or any(record.cached_tokens for record in hits)

    with_hits = [length for length, repeats in by_length.items() if has_hits(repeats)]
    telling = with_hits or [n for n in by_length if n >= LEAST_TELLING_PREFIX_TOKENS]
    if not telling:
        return Cache()
    prefix_tokens = min(telling)
    repeats = by_length[prefix_tokens]
    cache = Cache(bool(with_hits), prefix_tokens, prompt_tokens(repeats[0][0]))
    for record, hit in repeats:
        (cache.hits if hit and with_hits else cache.misses).append(record)
    cache.hits_ms = [samples.wait_ms(record) for record in cache.hits]
    cache.misses_ms = [samples.wait_ms(record) for record in cache.misses]
    groups = {record.group for record, _ in repeats}
    cache.primes = [prime for prime in samples.of(Step.CACHE_PRIME) if prime.group in groups]
    if cache.primes:
        cache.never_seen_ms = statistics.median(map(samples.wait_ms, cache.primes))
    if not with_hits:
        turns = samples.of(Step.CACHE_NEXT_TURN)
        if turns and all(is_hit(record, samples, fit) for record in turns):
            cache.next_turn_hit_ms = statistics.median(map(samples.wait_ms, turns))
        return cache

    # Every replica learns a prefix in the end, so a prefix's first repeat is the telling one.
    first_hits = list({record.group: hit for record, hit in reversed(repeats)}.values())
    first_miss_share = first_hits.count(False) / len(first_hits)
    cache.miss_share = max(first_miss_share, len(cache.misses_ms) / len(repeats))
    cache.too_short_tokens = max((n for n in by_length if n < prefix_tokens), default=0)
    for record in samples.of(Step.CACHE_EARLY_CHANGE):
        hit = is_hit(record, samples, fit)
        cache.early_change_misses = None if hit is None else not hit
    for burst in samples.groups(Step.CACHE_BURST):
        cache.shared_in_flight = _shared_in_flight(burst, samples, fit, parallel_prefills)
    return cache


def _shared_in_flight(
    burst: list[Record], samples: Samples, fit: PrefillFit, parallel_prefills: int | None
) -> bool | None:
    prefix_tokens = burst[0].planned_cached_tokens or 0
    if all(record.cached_tokens is not None for record in burst):
        # Counted in all, as requests that share a prefix may each compute a part of it.
        computed = sum(max(prefix_tokens - (record.cached_tokens or 0), 0) for record in burst)
        return computed < _COMPUTED_ONCE * prefix_tokens
    if parallel_prefills is None or parallel_prefills >= len(burst):
        return None  # Repeated work would have cost no time.
    # Sharing still pays for each request's own tokens; repeating also pays for the prefix again.
    rounds = -(-len(burst) // parallel_prefills)
    input_tokens = prompt_tokens(burst[0])
    shared_ms = fit.prefill_ms(prefix_tokens) + rounds * fit.ttft_ms(input_tokens, prefix_tokens)
    repeated_ms = rounds * fit.ttft_ms(input_tokens)
    return max(map(samples.wait_ms, burst)) < (shared_ms + repeated_ms) / 2
