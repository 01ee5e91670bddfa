"""Judging a change by pairs of waits: the same requests with it and without, close in time."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ttft.diagnose.gate import judge
from ttft.diagnose.thresholds import READING_PACE_MS
from ttft.record.percentiles import t_quantile
from ttft.record.record import Record
from ttft.record.slo import Slo
from ttft.record.stats import Interval
from ttft.record.table import Table
from ttft.record.tabulate import tabulate
from ttft.units import duration

LEAST_PAIRS = 3
# A search looks at the pairs again and again, so it asks for more than the usual 95%.
SEARCH_CONFIDENCE = 0.99
_HOPE_CONFIDENCE = 0.8
# Two starts of one server differ by a few percent, which no number of requests would show.
_LEAST_GAIN_SHARE = 0.05
_LEAST_GAIN_MS = 3.0
_LITTLE_GAP_SHARE = 0.25
_LITTLE_GAP_MS = 2.0
_SURE_GAP_PAIRS = 6  # So many slower answers in a row are seldom chance.
_CUT_PROMPT_SHARE = 0.9


class Pair(NamedTuple):
    """Sums over the requests of one wave."""

    before_ms: float
    after_ms: float
    requests: int
    turn: int  # Pairs that were measured in one turn of each side share that turn's drift.


@dataclass
class Duel:
    answer_tokens: float  # Of a typical answer, for weighing the gap between tokens.
    counts_thinking: bool = False
    pairs: list[Pair] = field(default_factory=list)
    before: list[Record] = field(default_factory=list)
    after: list[Record] = field(default_factory=list)

    def wait_ms(self, record: Record) -> float | None:
        if not record.ok:
            return None
        return record.ttfv_ms if self.counts_thinking else record.ttft_ms

    def add(self, before: list[Record], after: list[Record], turn: int) -> None:
        self.before += before
        self.after += after
        waits_ms = [
            (before_ms, after_ms)
            for one, other in zip(before, after, strict=True)
            if not one.warmup
            and (before_ms := self.wait_ms(one)) is not None
            and (after_ms := self.wait_ms(other)) is not None
        ]
        if waits_ms:
            before_ms, after_ms = map(sum, zip(*waits_ms, strict=True))
            self.pairs.append(Pair(before_ms, after_ms, len(waits_ms), turn))

    @property
    def requests(self) -> int:
        return sum(pair.requests for pair in self.pairs)

    @property
    def turns(self) -> int:
        return len({pair.turn for pair in self.pairs})

    @property
    def before_ms(self) -> float:
        return sum(pair.before_ms for pair in self.pairs) / self.requests

    @property
    def after_ms(self) -> float:
        return sum(pair.after_ms for pair in self.pairs) / self.requests

    @property
    def gain_ms(self) -> float:
        return self.before_ms - self.after_ms

    def interval_ms(self, confidence: float) -> Interval | None:
        """Of the gain."""
        if len(self.pairs) < 2:
            return None
        by_pair = [p.before_ms - p.after_ms - p.requests * self.gain_ms for p in self.pairs]
        by_turn: defaultdict[int, float] = defaultdict(float)
        for pair, residual_ms in zip(self.pairs, by_pair, strict=True):
            by_turn[pair.turn] += residual_ms
        error_ms = max(_error(by_pair), _error(list(by_turn.values()))) / self.requests
        half_ms = t_quantile((1 + confidence) / 2, len(self.pairs) - 1) * error_ms
        return self.gain_ms - half_ms, self.gain_ms + half_ms

    def shows_gain(self, confidence: float) -> bool:
        interval_ms = self.interval_ms(confidence)
        if interval_ms is None or len(self.pairs) < LEAST_PAIRS:
            return False
        # Drift can't be told from a change in one turn each, unless it is too large for drift.
        is_alternated = self.turns > 1 or self.after_ms < self.before_ms / 2
        return is_alternated and interval_ms[0] > 0 and self.gain_ms >= self._least_gain_ms

    @property
    def is_hopeless(self) -> bool:
        if len(self.pairs) >= 2 and all(p.after_ms > 1.5 * p.before_ms for p in self.pairs):
            return True
        interval_ms = self.interval_ms(_HOPE_CONFIDENCE)
        is_enough = len(self.pairs) >= LEAST_PAIRS
        return bool(is_enough and interval_ms and interval_ms[1] < self._least_gain_ms)

    @property
    def _least_gain_ms(self) -> float:
        return max(_LEAST_GAIN_SHARE * self.before_ms, _LEAST_GAIN_MS)

    def breakage(self, slo: Slo | None) -> str | None:
        """How requests went wrong with the change that went right without it."""
        both = list(zip(self.before, self.after, strict=True))
        lost = [new for old, new in both if _has_token(old) and not _has_token(new)]
        if len(lost) > (slo.failed_share if slo else 0) * len(both):
            message = lost[0].failure.message if lost[0].failure else "Its answer was empty."
            return f"A request failed. {message}"
        return None

    def cuts_prompts(self) -> bool:
        counts = zip(self.before, self.after, strict=True)
        return any(
            old.input_tokens and new.input_tokens
            and new.input_tokens < _CUT_PROMPT_SHARE * old.input_tokens
            for old, new in counts
        )  # fmt: skip

    def gaps_ms(self) -> tuple[float, float] | None:
        """The median gap between tokens, before and after."""
        before, after = (
            [gap_ms for each in side if (gap_ms := each.itl_ms) is not None and not each.warmup]
            for side in (self.before, self.after)
        )
        return (statistics.median(before), statistics.median(after)) if before and after else None

    def is_price_in_doubt(self, slo: Slo | None) -> bool:
        """It seems too much, but the gaps vary so that more requests may show otherwise."""
        if not self.price(slo):
            return False
        growths_ms = [
            new.itl_ms - (1 + _LITTLE_GAP_SHARE) * old.itl_ms
            for old, new in zip(self.before, self.after, strict=True)
            if old.itl_ms is not None and new.itl_ms is not None
        ]
        return len(growths_ms) < _SURE_GAP_PAIRS or min(growths_ms[-_SURE_GAP_PAIRS:]) <= 0

    def price(self, slo: Slo | None) -> str | None:
        """What it costs in the answer's pace, if that is too much."""
        terms = tuple(o for o in slo.objectives if not o.metric.startswith("ttf")) if slo else ()
        if slo and terms:
            before, after = (
                judge(table_of(side), replace(slo, objectives=terms, failed_share=1.0))
                for side in (self.before, self.after)
            )
            if after.met or before.met:
                return None if after.met else f"It misses {after.violations[0]}."
        if (gaps_ms := self.gaps_ms()) is None:
            return None
        before_ms, after_ms = gaps_ms
        is_little = after_ms - before_ms <= max(_LITTLE_GAP_SHARE * before_ms, _LITTLE_GAP_MS)
        ends_no_later = (after_ms - before_ms) * self.answer_tokens <= self.gain_ms
        if is_little or (ends_no_later and after_ms <= READING_PACE_MS and not terms):
            return None
        return f"The gap between tokens grows from {duration(before_ms)} to {duration(after_ms)}."


def table_of(records: list[Record]) -> Table:
    """Of those that count."""
    return Table.of(tabulate(each for each in records if not each.warmup))


def _has_token(record: Record) -> bool:
    return record.ok and record.ttft_ms is not None


def _error(residuals: list[float]) -> float:
    """The standard error of their sum."""
    count = len(residuals)
    return math.sqrt(count / (count - 1) * sum(r * r for r in residuals)) if count > 1 else 0.0
