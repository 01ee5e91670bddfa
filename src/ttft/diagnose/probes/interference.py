"""What a long prompt does to the requests around it."""

import statistics
from dataclasses import dataclass, field

from ttft.diagnose.probes.samples import Samples, Timing, prompt_tokens
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.record.run import Step

_BLOCKED_SHARE = 0.5
# A stream stalls if its longest gap is this many times that of a lone one, and this much more.
_STALL_GAPS = 2
_STALL_MS = 10


@dataclass(slots=True)
class Interference:
    long_tokens: int = 0
    # A short prompt's extra wait, and that as a share of what was left of the long one's prefill.
    short_delay: Timing = field(default_factory=Timing)
    blocked_share: float | None = None
    longest_gap_ms: float | None = None
    stalls_streams: bool | None = None

    @property
    def is_undecided(self) -> bool:
        return self.short_delay.ms >= MIN_GAIN_MS and not self.short_delay.is_significant

    @property
    def blocks(self) -> bool:
        return self.short_delay.is_significant and (self.blocked_share or 0.0) > _BLOCKED_SHARE


def read_interference(samples: Samples) -> Interference:
    result = Interference()
    longs = {record.group: record for record in samples.of(Step.LONG_AHEAD)}
    delays_ms, shares = [], []
    for short in samples.of(Step.SHORT_BEHIND):
        if (long := longs.get(short.group)) is None:
            continue
        left_ms = samples.wait_ms(long) - (short.due_at - long.due_at) * 1000
        if left_ms > 0:
            result.long_tokens = prompt_tokens(long)
            delays_ms.append(max(samples.wait_ms(short) - samples.tiny_wait_ms, 0.0))
            shares.append(min(delays_ms[-1] / left_ms, 1.0))
    if shares:
        result.short_delay = samples.median(delays_ms)
        result.blocked_share = round(statistics.median(shares), 2)

    streams = [record for record in samples.of(Step.RUNNING_STREAM) if record.token_gaps_ms]
    if streams and samples.of(Step.LONG_INTO_STREAM) and not samples.holds_whole_stream:
        result.longest_gap_ms = statistics.median(max(record.token_gaps_ms) for record in streams)
        usual_ms = max(
            (max(r.token_gaps_ms, default=0) for r in samples.of(Step.ANSWER)), default=0
        )
        result.stalls_streams = result.longest_gap_ms > _STALL_GAPS * usual_ms + _STALL_MS
    return result
