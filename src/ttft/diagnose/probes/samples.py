"""The doctor's records as samples: grouped by step, and reduced to the wait that each shows."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ttft.diagnose.finding import Claim
from ttft.diagnose.thresholds import is_significant
from ttft.record.record import Record
from ttft.record.run import Step
from ttft.record.stats import spread
from ttft.servers.remedy import Remedy

_NEVER_SEEN_AND_ALONE = (Step.FLOOR, Step.LADDER, Step.CACHE_PRIME)


class Timing(NamedTuple):
    """A duration, and half its 95% interval."""

    ms: float = 0.0
    error_ms: float = 0.0

    @property
    def is_significant(self) -> bool:
        return is_significant(self.ms, self.error_ms)

    def scaled(self, factor: float) -> "Timing":
        return Timing(self.ms * factor, self.error_ms * factor)

    def claim(self, evidence: str, remedies: Sequence[Remedy]) -> Claim:
        """With this as its gain."""
        return Claim(evidence, remedies, gain_ms=self.ms, error_ms=self.error_ms)


def was_truncated(record: Record) -> bool:
    """The server counted clearly fewer tokens than its own earlier counts predict."""
    if not record.input_tokens or not record.planned_input_tokens or record.planned_cached_tokens:
        return False
    return record.input_tokens < 0.94 * record.planned_input_tokens - 16


def prompt_tokens(record: Record) -> int:
    # Some servers leave cached tokens out of their count.
    reported = None if record.planned_cached_tokens else record.input_tokens
    return reported or record.planned_input_tokens or 0


def raw_wait_ms(record: Record) -> float:
    """From sending to the first token, or to the end of an answer that showed none."""
    return (record.ttft_ms or record.e2e_ms or 0.0) - (record.send_lag_ms or 0.0)


class Samples:
    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self._by_step: defaultdict[str | None, list[Record]] = defaultdict(list)
        for record in records:
            if record.ok and (record.ttft_ms is not None or record.e2e_ms is not None):
                self._by_step[record.step].append(record)
        self.tiny = self.of(Step.FLOOR) or self.of(Step.FIRST)
        self.holds_whole_stream = any(map(_came_at_once, self.of(Step.ANSWER)))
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
        if record.ttft_ms is None or self.holds_whole_stream:
            unseen_tokens = max((record.output_tokens or 1) - 1, 0)
        else:
            unseen_tokens = record.hidden_reasoning_tokens
        return max(raw_wait_ms(record) - unseen_tokens * (self.itl_ms or 0.0), 0.0)

    def uncached(self) -> list[tuple[int, float]]:
        """(tokens, wait) of each prompt that the server had never seen and had to itself."""
        records = self.of(*_NEVER_SEEN_AND_ALONE) or self.tiny
        return [
            (max(prompt_tokens(record) - (record.cached_tokens or 0), 1), self.wait_ms(record))
            for record in records
            if not was_truncated(record)
        ]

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

    def median(self, values_ms: Sequence[float]) -> Timing:
        """Few values can't show their own noise, so the tiny prompts' is a floor under it."""
        noise_ms = max(spread(values_ms), self.noise_ms)
        error_ms = 2.5 * noise_ms * math.sqrt(1 / len(values_ms) + 1 / max(len(self.tiny), 1))
        return Timing(statistics.median(values_ms), error_ms)

    def _itl_ms(self) -> float | None:
        answers = self.of(Step.ANSWER, Step.ANSWER_UNCOMPRESSED)
        live = [r.itl_ms for r in answers if r.itl_ms is not None and not _came_at_once(r)]
        if live:
            return statistics.median(live)
        if not answers or not self.tiny:
            return None
        # A stream that comes late or in clumps still shows its pace by ending later when longer.
        longest = max(answers, key=output_tokens)
        more_tokens = output_tokens(longest) - statistics.median(map(output_tokens, self.tiny))
        later_ms = _total_ms(longest) - statistics.median(map(_total_ms, self.tiny))
        return max(later_ms / more_tokens, 0.0) if more_tokens >= 4 else None


def output_tokens(record: Record) -> int:
    return record.output_tokens or len(record.token_gaps_ms) + 1


def _total_ms(record: Record) -> float:
    return raw_wait_ms(record) + sum(record.token_gaps_ms)


def _came_at_once(record: Record) -> bool:
    visible_tokens = output_tokens(record) - record.hidden_reasoning_tokens
    span_ms = sum(record.token_gaps_ms)
    return record.ttft_ms is not None and visible_tokens >= 8 and span_ms < 0.1 * visible_tokens
