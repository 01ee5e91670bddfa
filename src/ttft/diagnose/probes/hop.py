"""What the same requests, sent to two hops in turn, show of the first."""

import statistics
from dataclasses import dataclass

from ttft.diagnose.probes.cache import is_hit
from ttft.diagnose.probes.gap import gap_between
from ttft.diagnose.probes.samples import (
    CLUMP_TOKENS,
    Samples,
    Timing,
    first_clump_tokens,
    shown_tokens,
)
from ttft.record.profile import PrefillFit
from ttft.record.record import Record
from ttft.record.run import NextHop, Side, Step


@dataclass(slots=True)
class Hop:
    behind: NextHop
    front_ms: float  # For a tiny prompt.
    behind_ms: float
    behind_outside_prefill_ms: float  # Of that, all but the prefill that it reports.
    on_tiny: Timing
    on_long: Timing
    long_tokens: int
    # Of the server behind. None if it was not tried, or did not show.
    streams_live: bool | None
    caches: bool | None

    @property
    def grows_with_length(self) -> bool:
        more = Timing(self.on_long.ms - self.on_tiny.ms, self.on_long.plus(self.on_tiny).error_ms)
        return more.is_significant

    @property
    def added(self) -> Timing:
        return self.on_long if self.grows_with_length else self.on_tiny


def read_hop(samples: Samples, fit: PrefillFit, behind: NextHop | None) -> Hop | None:
    def sent(step: Step, side: Side) -> list[Record]:
        return [record for record in samples.of(step) if record.group == side]

    front_ms, behind_ms = (list(map(samples.wait_ms, sent(Step.HOP_TINY, side))) for side in Side)
    if not (behind and front_ms and behind_ms):
        return None
    longs = samples.of(Step.HOP_LONG)
    # The model's own noise would drown the hop's part, so it is taken off where it is known.
    tells_prefill = all(record.server and record.server.prefill_ms for record in longs)

    def long_ms(record: Record) -> float:
        prefill_ms = record.server.prefill_ms if record.server and tells_prefill else None
        return samples.wait_ms(record) - (prefill_ms or 0.0)

    long_front_ms, long_behind_ms = (list(map(long_ms, sent(Step.HOP_LONG, side))) for side in Side)
    front_clump_tokens = max(map(first_clump_tokens, samples.of(Step.ANSWER)), default=0)

    def is_live(record: Record) -> bool:
        """A few tokens may come together by chance, but not as many as were held in front."""
        held_tokens = min(front_clump_tokens, shown_tokens(record))
        return first_clump_tokens(record) < max(CLUMP_TOKENS, held_tokens / 2)

    answers = samples.of(Step.HOP_ANSWER)
    outside_ms = map(samples.outside_prefill_ms, sent(Step.HOP_TINY, Side.BEHIND))
    hits = {is_hit(record, samples, fit) for record in samples.of(Step.HOP_REPEAT)}
    return Hop(
        behind=behind,
        front_ms=statistics.median(front_ms),
        behind_ms=statistics.median(behind_ms),
        behind_outside_prefill_ms=statistics.median(outside_ms),
        on_tiny=gap_between(front_ms, behind_ms),
        on_long=gap_between(long_front_ms, long_behind_ms),
        long_tokens=max((record.planned_input_tokens or 0 for record in longs), default=0),
        streams_live=any(map(is_live, answers)) if answers else None,
        caches=hits.pop() if len(hits) == 1 else None,
    )
