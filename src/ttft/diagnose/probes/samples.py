"""The doctor's records as samples: grouped by step, and reduced to the wait that each shows."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.spikes import Sample, Spikes
from ttft.diagnose.thresholds import MIN_GAIN_MS, is_significant
from ttft.record.record import Record, ServerTimings
from ttft.record.run import Side, Step
from ttft.record.stats import spread
from ttft.servers.remedy import Remedy

_NEVER_SEEN_AND_ALONE = (Step.FLOOR, Step.LADDER, Step.CACHE_PRIME)
TO_EITHER_HOP = (Step.HOP_TINY, Step.HOP_LONG, Step.HOP_ANSWER, Step.HOP_REPEAT)
CLUMP_TOKENS = 3  # Two in one read may be chance.
_SAME_READ_MS = 1
# Of its wait. A slow link may deliver an answer that was held whole in pieces, over this long.
WHOLE_SPAN_SHARE = 0.05
# An answer this long, whose tokens came this close together, can't have been generated live.
_AT_ONCE_TOKENS = 8
_AT_ONCE_GAP_MS = 0.1
_TOKENS_TO_TELL_PACE = 4
# A prediction of a prompt's count errs by less than this share, and these tokens.
_WHOLE_PROMPT_SHARE = 0.94
_COUNT_SLACK_TOKENS = 16
_MEDIAN_ERRORS = 2.5  # 1.96 standard errors, of a median, which is 1.25 times as noisy as a mean.


class Timing(NamedTuple):
    """A duration, and half its 95% interval."""

    ms: float = 0.0
    error_ms: float = 0.0

    @property
    def is_significant(self) -> bool:
        return is_significant(self.ms, self.error_ms)

    @property
    def is_decided(self) -> bool:
        """Whether it is more than noise, however small."""
        return self.ms > self.error_ms

    def plus(self, other: "Timing") -> "Timing":
        return Timing(self.ms + other.ms, self.error_ms + other.error_ms)

    def scaled(self, factor: float) -> "Timing":
        return Timing(self.ms * factor, self.error_ms * factor)

    def claim(self, evidence: str, remedies: Sequence[Remedy], why: str | None = None) -> Claim:
        """With this as its gain."""
        return Claim(evidence, remedies, gain_ms=self.ms, error_ms=self.error_ms, why=why)


def was_truncated(record: Record) -> bool:
    """The server counted clearly fewer tokens than its own earlier counts predict."""
    if not record.input_tokens or not record.planned_input_tokens or record.planned_cached_tokens:
        return False
    least_tokens = _WHOLE_PROMPT_SHARE * record.planned_input_tokens - _COUNT_SLACK_TOKENS
    return record.input_tokens < least_tokens


def prompt_tokens(record: Record) -> int:
    # Some servers leave cached tokens out of their count.
    reported = None if record.planned_cached_tokens else record.input_tokens
    return reported or record.planned_input_tokens or 0


def raw_wait_ms(record: Record) -> float:
    """From sending to the first token, or to the end of an answer that showed none."""
    return (record.ttft_ms or record.e2e_ms or 0.0) - (record.send_lag_ms or 0.0)


def recorded_wait_ms(record: Record) -> float:
    """The record's own figure: to the first visible token, or else to what it did show."""
    return record.ttfv_ms or record.ttft_ms or record.e2e_ms or 0.0


class Samples:
    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self._by_step: defaultdict[str | None, list[Record]] = defaultdict(list)
        for record in records:
            if record.ok and (record.ttft_ms is not None or record.e2e_ms is not None):
                self._by_step[record.step].append(record)
        self.tiny = self.of(Step.FLOOR) or self.of(Step.FIRST)
        self.holds_whole_stream = any(map(came_at_once, self.of(Step.ANSWER)))
        self.itl_ms = self._itl_ms()
        tiny_waits_ms = [self.wait_ms(record) for record in self.tiny]
        self.tiny_wait_ms = statistics.median(tiny_waits_ms) if self.tiny else 0.0
        self.noise_ms = spread(tiny_waits_ms)

    def of(self, *steps: Step) -> list[Record]:
        return [record for step in steps for record in self._by_step[step]]

    def groups(self, step: Step) -> list[list[Record]]:
        """Requests that were sent together. A group in which one failed shows no true load."""
        groups: defaultdict[int | None, list[Record]] = defaultdict(list)
        for record in self.of(step):
            groups[record.group].append(record)
        sent = [record.group for record in self.records if record.step == step]
        return [group for number, group in groups.items() if len(group) == sent.count(number)]

    def wait_ms(self, record: Record) -> float:
        """The wait for the first token to be computed, without any decoding before it showed."""
        if record.ttft_ms is None or self._was_held_whole(record):
            unseen_tokens = max((record.output_tokens or 1) - 1, 0)
            if record.ttft_ms is not None and record.ttft_is_upper_bound:
                unseen_tokens = record.hidden_reasoning_tokens + first_clump_tokens(record) - 1
        else:
            unseen_tokens = record.hidden_reasoning_tokens
        return max(raw_wait_ms(record) - unseen_tokens * (self.itl_ms or 0.0), 0.0)

    @property
    def tiny_recorded_ms(self) -> float:
        return statistics.median(map(recorded_wait_ms, self.tiny))

    @property
    def hides_decoding(self) -> bool:
        """Whether even a tiny prompt's first token showed well after it was computed."""
        return self.tiny_recorded_ms - self.tiny_wait_ms >= MIN_GAIN_MS

    def _was_held_whole(self, record: Record) -> bool:
        """What holds the endpoint's streams may lie before the next hop."""
        if record.step in TO_EITHER_HOP and record.group == Side.BEHIND:
            return any(map(came_at_once, [record, *self.of(Step.HOP_ANSWER)]))
        return self.holds_whole_stream

    def outside_prefill_ms(self, record: Record) -> float:
        """The wait less any prefill that the server reports, and so less the model's noise."""
        return self.wait_ms(record) - ((record.server and record.server.prefill_ms) or 0.0)

    def uncached(self) -> list[Sample]:
        """Each prompt that the server had never seen and had to itself, but for spikes."""
        spikes = self.spikes.extras_ms
        return [sample for sample in self.spikes.samples if sample not in spikes]

    @cached_property
    def spikes(self) -> Spikes:
        records = self.of(*_NEVER_SEEN_AND_ALONE) or self.tiny
        samples = [
            Sample(
                tokens=max(prompt_tokens(record) - (record.cached_tokens or 0), 1),
                wait_ms=self.wait_ms(record),
            )
            for record in sorted(records, key=lambda record: record.due_at)
            if not was_truncated(record)
        ]
        return Spikes(samples, self.tiny_wait_ms, self.noise_ms)

    def hits(self) -> list[tuple[int, int, float]]:
        """(tokens, cached tokens, wait) on an engine that tells its timings, and so has no cache
        service of unknown cost."""
        return [
            (record.input_tokens, record.cached_tokens, self.wait_ms(record))
            for record in self.of(Step.CACHE_REPEAT)
            if record.server and record.server.prefill_ms
            if record.input_tokens and record.cached_tokens
            if record.input_tokens / 2 < record.cached_tokens < record.input_tokens
        ]

    def reported_ms(self, part: Callable[[ServerTimings], float | None]) -> list[float]:
        """What the server said of each tiny prompt, if it did."""
        timings = (record.server for record in self.of(Step.FLOOR, Step.FRESH_CONNECTION))
        return [ms for each in timings if each and (ms := part(each)) is not None]

    def median(self, values_ms: Sequence[float]) -> Timing:
        """Few values can't show their own noise, so the tiny prompts' is a floor under it."""
        noise_ms = max(spread(values_ms), self.noise_ms)
        error_ms = (
            _MEDIAN_ERRORS * noise_ms * math.sqrt(1 / len(values_ms) + 1 / max(len(self.tiny), 1))
        )
        return Timing(statistics.median(values_ms), error_ms)

    def _itl_ms(self) -> float | None:
        answers = self.of(Step.ANSWER, Step.ANSWER_UNCOMPRESSED)
        live = [pace_ms for record in answers if (pace_ms := _live_pace_ms(record)) is not None]
        if live:
            return statistics.median(live)
        if not answers or not self.tiny:
            return None
        # A stream that comes late or in clumps still shows its pace by ending later when longer.
        longest = max(answers, key=output_tokens)
        more_tokens = output_tokens(longest) - statistics.median(map(output_tokens, self.tiny))
        later_ms = _total_ms(longest) - statistics.median(map(_total_ms, self.tiny))
        return max(later_ms / more_tokens, 0.0) if more_tokens >= _TOKENS_TO_TELL_PACE else None


def output_tokens(record: Record) -> int:
    return record.output_tokens or len(record.token_gaps_ms) + 1


def _total_ms(record: Record) -> float:
    return raw_wait_ms(record) + sum(record.token_gaps_ms)


def shown_tokens(record: Record) -> int:
    return output_tokens(record) - record.hidden_reasoning_tokens


def came_at_once(record: Record) -> bool:
    tokens, span_ms = shown_tokens(record), sum(record.token_gaps_ms)
    is_long_enough = record.ttft_ms is not None and tokens >= _AT_ONCE_TOKENS
    return is_long_enough and span_ms < _AT_ONCE_GAP_MS * tokens


class Clump(NamedTuple):
    """Tokens that arrived together."""

    tokens: int
    after_ms: float  # Since the clump before.


def clumps_of(record: Record) -> list[Clump]:
    events, pauses_ms = [1], [0.0]
    for gap_ms in record.token_gaps_ms:
        if gap_ms > _SAME_READ_MS:
            events.append(0)
            pauses_ms.append(gap_ms)
        events[-1] += 1
    tokens_per_event = max(shown_tokens(record) / sum(events), 1)
    pairs = zip(events, pauses_ms, strict=True)
    return [Clump(round(count * tokens_per_event), pause_ms) for count, pause_ms in pairs]


def first_clump_tokens(record: Record) -> int:
    return clumps_of(record)[0].tokens


def _live_pace_ms(record: Record) -> float | None:
    """Of the tokens after the first clump, as only their making was seen."""
    if came_at_once(record):
        return None
    first, *later = clumps_of(record)
    if first.tokens < CLUMP_TOKENS:
        return record.itl_ms
    if sum(clump.tokens for clump in later[:-1]) >= first.tokens:
        later.pop()  # A timer sends the last one late, however little it holds.
    span_ms = sum(clump.after_ms for clump in later)
    if span_ms < WHOLE_SPAN_SHARE * raw_wait_ms(record):
        return None
    return span_ms / sum(clump.tokens for clump in later) if later else None
