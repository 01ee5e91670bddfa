"""What the user's own requests show, sent whole and with one trait removed at a time."""

import statistics
from dataclasses import dataclass

from ttft.diagnose.probes.gap import gap_between
from ttft.diagnose.probes.samples import Samples, Timing, came_at_once
from ttft.diagnose.thresholds import WARM_LOAD_MS
from ttft.record.record import Record
from ttft.record.run import Step, Variant

THINKING = "thinking"  # The trait that is turned down rather than removed.


@dataclass(slots=True)
class Trait:
    name: str
    share: float  # Of the user's requests, those of the kind on which it was tried.
    with_ms: float
    without_ms: float
    cost: Timing
    is_in_headline: bool
    holds_answer: bool  # The answer came whole with it, and streamed without.


@dataclass(slots=True)
class OwnRequest:
    """The slowest kind of the user's requests."""

    records: list[Record]
    share: float
    wait_ms: float
    traits: list[Trait]  # Of every kind.
    hidden_thinking_ms: float
    # Where kinds differ in the options that a model is loaded with: which, and what a change costs.
    changing_options: list[str]
    reload_ms: float | None

    @property
    def is_lower_bound(self) -> bool:
        return any(record.ttfv_ms is None and record.reasoning_events for record in self.records)

    @property
    def reported_prefill_ms(self) -> float | None:
        times_ms = [r.server.prefill_ms for r in self.records if r.server and r.server.prefill_ms]
        return statistics.median(times_ms) if times_ms else None

    @property
    def features(self) -> list[Trait]:
        return [trait for trait in self.traits if trait.name != THINKING]

    @property
    def less_thinking(self) -> Trait | None:
        """Where turning it down was seen to help."""
        helped = (t for t in self.traits if t.name == THINKING and t.cost.is_significant)
        return next(helped, None)

    @property
    def thinking_ms(self) -> float:
        less = self.less_thinking
        saved_ms = less.cost.ms if less and less.is_in_headline else 0.0
        return max(self.open_thinking_ms, self.hidden_thinking_ms, saved_ms)

    @property
    def open_thinking_ms(self) -> float:
        return statistics.median(
            (record.ttfv_ms or 0.0) - (record.ttft_ms or 0.0)
            if record.reasoning_events and record.ttfv_ms
            else 0.0
            for record in self.records
        )


def visible_wait_ms(record: Record) -> float:
    """To the first visible token, or to the end of an answer that showed none."""
    last_token_ms = record.ttft_ms and record.ttft_ms + sum(record.token_gaps_ms)
    wait_ms = record.ttfv_ms or last_token_ms or record.e2e_ms or 0.0
    return wait_ms - (record.send_lag_ms or 0.0)


def _heard_out(samples: Samples, place: int) -> list[Record]:
    """Those with counts. A long answer is left at its first visible token, but no warm-up is."""
    return [
        record
        for record in samples.of(Step.WARM_UP, Step.OWN)
        if record.group == place and record.output_tokens
        if record.planned_input_tokens is None  # Otherwise its text was ours.
    ]


def _hidden_thinking_ms(samples: Samples, place: int, wait_ms: float) -> float:
    """From when the model began, as answers that counted their thinking show, to the first word."""
    thought = [record for record in _heard_out(samples, place) if record.hidden_reasoning_tokens]
    if not thought or samples.holds_whole_stream:
        return 0.0
    return max(wait_ms - statistics.median(map(samples.wait_ms, thought)), 0.0)


def _holds_answer(samples: Samples, whole: int, without: int) -> bool:
    streamed = [record for record in _heard_out(samples, without) if record.token_gaps_ms]
    is_live_without = bool(streamed) and not any(map(came_at_once, streamed))
    return is_live_without and any(map(came_at_once, _heard_out(samples, whole)))


def read_own(samples: Samples, variants: list[Variant]) -> OwnRequest | None:
    records = [
        [record for record in samples.of(Step.OWN) if record.group == place]
        for place in range(len(variants))
    ]
    waits_ms = [list(map(visible_wait_ms, each)) for each in records]
    measured = [(place, variant) for place, variant in enumerate(variants) if records[place]]
    wholes = {variant.kind: place for place, variant in measured if variant.without is None}
    if not wholes:
        return None
    slowest = max(wholes.values(), key=lambda place: statistics.median(waits_ms[place]))
    traits = [
        Trait(
            name=variant.without,
            share=variant.share,
            with_ms=statistics.median(waits_ms[wholes[variant.kind]]),
            without_ms=statistics.median(waits_ms[place]),
            cost=gap_between(waits_ms[wholes[variant.kind]], waits_ms[place]),
            is_in_headline=wholes[variant.kind] == slowest,
            holds_answer=_holds_answer(samples, wholes[variant.kind], place),
        )
        for place, variant in measured
        if variant.without and variant.kind in wholes
    ]
    options = [variants[place].options for place in wholes.values()]
    names = sorted({name for each in options for name in each})
    loads_ms = [
        record.server.load_ms
        for record in samples.of(Step.WARM_UP)
        if record.server and record.server.load_ms and record.server.load_ms > WARM_LOAD_MS
    ]
    wait_ms = statistics.median(waits_ms[slowest])
    return OwnRequest(
        records=records[slowest],
        share=variants[slowest].share,
        wait_ms=wait_ms,
        hidden_thinking_ms=_hidden_thinking_ms(samples, slowest, wait_ms),
        traits=sorted(traits, key=lambda trait: -trait.cost.ms),
        changing_options=[name for name in names if len({each.get(name) for each in options}) > 1],
        reload_ms=statistics.median(loads_ms) if loads_ms else None,
    )
