"""What running replicas' own metrics say of the wait. They give means, and no percentiles."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ttft.diagnose.finding import Claim
from ttft.diagnose.thresholds import (
    CACHEABLE_TOKENS,
    LEAST_HIT_SHARE,
    MIN_GAIN_MS,
    SLOW_TOKENS_PER_S,
)
from ttft.record.run import ReplicaMetrics
from ttft.servers.known import server_named
from ttft.servers.remedy import Remedy
from ttft.servers.server import Server
from ttft.units import duration

_SLOWER_BY = 1.5
_LEAST_REQUESTS = 5
_FEWER_HITS_SHARE = 0.2
_BUSY_REQUESTS = 4  # So many running beside a prefill lengthen its steps.
# Of the wait. The histograms count a request at different moments, so their means never quite add.
_LEAST_OVERHEAD_SHARE = 0.25


@dataclass(frozen=True, slots=True)
class Means:
    """Over the requests of some replicas."""

    replicas: int
    ttft_ms: float | None
    queue_ms: float | None
    prefill_ms: float | None  # If it is not told, all that is not queue.
    tells_prefill: bool
    prompt_tokens: float  # 0 if unknown.
    hit_share: float | None
    running: float

    @classmethod
    def of(cls, replicas: Sequence[ReplicaMetrics]) -> "Means":
        def mean(read: Callable[[ReplicaMetrics], float | None]) -> float | None:
            told = [each for each in replicas if read(each) is not None]
            weights = [each.requests or 1 for each in told]
            return statistics.fmean([read(each) or 0 for each in told], weights) if told else None

        return cls(
            replicas=len(replicas),
            ttft_ms=mean(lambda each: each.mean_ttft_ms),
            queue_ms=mean(lambda each: each.mean_queue_ms),
            prefill_ms=mean(_prefill_ms),
            tells_prefill=any(each.mean_prefill_ms is not None for each in replicas),
            running=mean(lambda each: each.mean_running) or 0.0,
            prompt_tokens=mean(lambda each: each.mean_prompt_tokens) or 0.0,
            hit_share=mean(lambda each: each.cache_hit_share),
        )

    @property
    def uncached_tokens(self) -> int:
        return round(self.prompt_tokens * (1 - (self.hit_share or 0.0)))

    @property
    def knows_uncached_tokens(self) -> bool:
        return self.prompt_tokens > 0 and self.hit_share is not None

    @property
    def overhead_ms(self) -> float:
        """Outside both figures, where both are reported."""
        if self.queue_ms is None or not self.tells_prefill:
            return 0.0
        return max((self.ttft_ms or 0.0) - self.queue_ms - (self.prefill_ms or 0.0), 0.0)

    @property
    def is_busy(self) -> bool:
        return self.running >= _BUSY_REQUESTS


def _prefill_ms(replica: ReplicaMetrics) -> float | None:
    if replica.mean_prefill_ms is not None or replica.mean_ttft_ms is None:
        return replica.mean_prefill_ms
    return max(replica.mean_ttft_ms - (replica.mean_queue_ms or 0.0), 0.0)


class Differs(Enum):
    """In what a slow replica differs from the others."""

    QUEUE = auto()
    CACHE = auto()
    PROMPTS = auto()
    PACE = auto()
    OVERHEAD = auto()
    UNKNOWN = auto()


@dataclass(frozen=True, slots=True)
class Outlier:
    url: str
    own: Means
    differs: Differs
    gain_ms: float  # To the fleet's mean, were it like the others.
    others_ms: float

    def claim(self, difference: str, remedies: list[Remedy]) -> Claim:
        own, others = duration(self.own.ttft_ms or 0.0), duration(self.others_ms)
        text = f"{self.url} takes {own}, the others {others}. {difference}"
        return Claim(text, remedies, gain_ms=self.gain_ms, where=self.url)


@dataclass(frozen=True, slots=True)
class Fleet:
    replicas: Sequence[ReplicaMetrics]
    target_ms: float
    whole: Means
    outlier: Outlier | None
    usual: Means  # Without the outlier.
    usual_share: float  # Of all requests.

    @classmethod
    def of(cls, replicas: Sequence[ReplicaMetrics], target_ms: float) -> "Fleet":
        slow = _slow_replica(replicas, target_ms)
        others = [replica for replica in replicas if replica is not slow]
        whole, usual = Means.of(replicas), Means.of(others)
        if slow is None:
            return cls(replicas, target_ms, whole, None, usual, usual_share=1.0)
        own, usual_ms = Means.of([slow]), usual.ttft_ms or 0.0
        outlier = Outlier(
            url=slow.url,
            own=own,
            differs=_difference(own, usual),
            gain_ms=(whole.ttft_ms or 0.0) - usual_ms,
            others_ms=usual_ms,
        )
        slow_share = (slow.requests or 0) / sum(each.requests or 0 for each in replicas)
        return cls(replicas, target_ms, whole, outlier, usual, usual_share=1 - slow_share)

    @property
    def server(self) -> Server:
        return server_named(self.replicas[0].server)

    def outlier_in(self, differs: Differs) -> Outlier | None:
        return self.outlier if self.outlier and self.outlier.differs is differs else None

    @property
    def has_slow_prefill(self) -> bool:
        """The usual replica misses the target, and its prefill takes over half of that."""
        saving_ms = (self.usual.prefill_ms or 0.0) - self.target_ms / 2
        return (self.usual.ttft_ms or 0.0) > self.target_ms and saving_ms >= MIN_GAIN_MS

    @property
    def shows_long_prompts(self) -> bool:
        """A time that was not reported as prefill must be one that so many tokens could take."""
        usual = self.usual
        is_long = usual.knows_uncached_tokens and usual.uncached_tokens >= CACHEABLE_TOKENS
        longest_ms = 1000 * usual.uncached_tokens / SLOW_TOKENS_PER_S
        is_prefill = usual.tells_prefill or (usual.prefill_ms or 0.0) <= longest_ms
        return self.has_slow_prefill and is_long and is_prefill

    @property
    def shows_slow_hardware(self) -> bool:
        usual = self.usual
        is_short = usual.prompt_tokens > 0 and usual.uncached_tokens < CACHEABLE_TOKENS
        return self.has_slow_prefill and usual.tells_prefill and is_short and not usual.is_busy

    @property
    def shows_overhead(self) -> bool:
        ttft_ms = self.usual.ttft_ms or 0.0
        least_ms = max(MIN_GAIN_MS, _LEAST_OVERHEAD_SHARE * ttft_ms)
        return ttft_ms > self.target_ms and self.usual.overhead_ms >= least_ms

    @property
    def misses_cache(self) -> bool:
        hit_share = self.usual.hit_share
        has_few_hits = hit_share is not None and hit_share < LEAST_HIT_SHARE
        is_cacheable = self.usual.prompt_tokens >= CACHEABLE_TOKENS
        return self.has_slow_prefill and has_few_hits and is_cacheable

    def describe_outliers_cache(self, outlier: Outlier) -> str:
        own, others = outlier.own.hit_share, self.usual.hit_share
        return f"Its cache serves {own:.0%} of tokens, theirs {others:.0%}."

    def describe_cache(self) -> str:
        return (
            f"The cache serves {self.usual.hit_share:.0%} of prompt tokens. "
            "The gain depends on how many repeat."
        )


def _slow_replica(replicas: Sequence[ReplicaMetrics], target_ms: float) -> ReplicaMetrics | None:
    busy = [r for r in replicas if (r.requests or 0) >= _LEAST_REQUESTS and r.mean_ttft_ms]
    if len(busy) < 2:
        return None
    *_, next_slowest, slowest = sorted(busy, key=lambda each: each.mean_ttft_ms or 0.0)
    next_ms = next_slowest.mean_ttft_ms or 0.0
    least_ms = max(_SLOWER_BY * next_ms, next_ms + MIN_GAIN_MS, target_ms)
    return slowest if (slowest.mean_ttft_ms or 0.0) > least_ms else None


def _difference(own: Means, usual: Means) -> Differs:
    """The phase with the most excess; and of the prefill, what would explain it."""
    queue_ms = (own.queue_ms or 0.0) - (usual.queue_ms or 0.0)
    prefill_ms = (own.prefill_ms or 0.0) - (usual.prefill_ms or 0.0)
    overhead_ms = own.overhead_ms - usual.overhead_ms
    if overhead_ms > max(queue_ms, prefill_ms):
        return Differs.OVERHEAD
    # A slower prefill makes a queue, and is then the thing to mend.
    is_prefill_slower = (own.prefill_ms or 0.0) >= _SLOWER_BY * (usual.prefill_ms or 0.0)
    if not is_prefill_slower:
        return Differs.QUEUE if queue_ms > prefill_ms else Differs.UNKNOWN
    if own.hit_share is not None and own.hit_share < (usual.hit_share or 0.0) - _FEWER_HITS_SHARE:
        return Differs.CACHE
    if own.prompt_tokens > _SLOWER_BY * usual.prompt_tokens:
        return Differs.PROMPTS
    is_busier = own.is_busy and own.running > _SLOWER_BY * usual.running
    if own.tells_prefill and own.knows_uncached_tokens and not is_busier:
        return Differs.PACE
    return Differs.UNKNOWN
