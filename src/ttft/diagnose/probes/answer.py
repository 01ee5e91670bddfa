"""What a longer answer shows: a stream held back, and thinking before visible output."""

import statistics
from dataclasses import dataclass, field
from enum import StrEnum

from ttft.diagnose.probes.samples import (
    CLUMP_TOKENS,
    WHOLE_SPAN_SHARE,
    Samples,
    Timing,
    clumps_of,
    first_clump_tokens,
    output_tokens,
    prompt_tokens,
    raw_wait_ms,
    shown_tokens,
)
from ttft.record.record import Record
from ttft.record.run import Reference, Step
from ttft.record.stats import spread

_LEAST_LATER_TOKENS = 3  # To tell a pace by.
_CLEAR_NOISES = 4
_ALL_CACHED_SHARE = 0.95
_ALIKE_SHARE = 0.8  # Of the longest answer's length.
# A timer shows as this many clumps at least, whose pauses vary by less than this share.
_TIMER_CLUMPS = 4
_TIMER_SPREAD_SHARE = 0.25


class Holding(StrEnum):
    WHOLE = "whole"
    BLOCKS = "blocks"  # So many tokens or bytes at a time.
    TIMER = "timer"


@dataclass(slots=True)
class Buffering:
    held: Timing = field(default_factory=Timing)  # On the reference's answer.
    kind: Holding | None = None
    first_clump_tokens: int = 0
    answer_tokens: int = 0
    by_compressor: bool = False
    # A timer holds even an answer of one token, so this part of `held` is within the floor.
    in_floor_ms: float = 0.0
    period_ms: float = 0.0


@dataclass(slots=True)
class Thinking:
    delay: Timing = field(default_factory=Timing)
    tokens: int = 0
    is_hidden: bool = False
    is_lower_bound: bool = False


def read_decode_slowdown(samples: Samples, reference: Reference) -> float:
    """How much slower tokens come after the reference's prompt than after a tiny one.

    Each must attend to the whole prompt, which on a CPU can cost several times the rest.
    """
    for record in samples.of(Step.DEEP_ANSWER):
        later_tokens = output_tokens(record) - 1
        if not samples.itl_ms or later_tokens < _LEAST_LATER_TOKENS:
            break
        if record.server and record.server.decode_ms:
            itl_ms = record.server.decode_ms / later_tokens
        elif not samples.holds_whole_stream and first_clump_tokens(record) < CLUMP_TOKENS:
            itl_ms = record.itl_ms or 0.0
        elif (record.cached_tokens or 0) > _ALL_CACHED_SHARE * prompt_tokens(record):
            total_ms = raw_wait_ms(record) + sum(record.token_gaps_ms)
            itl_ms = (total_ms - samples.tiny_wait_ms) / later_tokens
            if (itl_ms - samples.itl_ms) * later_tokens < _CLEAR_NOISES * samples.noise_ms:
                break
        else:
            break
        growth = max(itl_ms / samples.itl_ms - 1, 0.0)
        return 1 + growth * reference.input_tokens / prompt_tokens(record)
    return 1.0


def read_buffering(samples: Samples, reference: Reference) -> Buffering:
    """Tokens that arrive in a clump were held if the first is later than a lone one, or if the
    clumps keep time."""
    answers = [record for record in samples.of(Step.ANSWER) if record.ttft_ms is not None]
    if not answers:
        return Buffering()
    longest_tokens = max(map(output_tokens, answers))
    alike = [each for each in answers if output_tokens(each) >= _ALIKE_SHARE * longest_tokens]
    clump_tokens = round(statistics.median(map(first_clump_tokens, alike)))
    if clump_tokens < CLUMP_TOKENS:
        return Buffering()

    def held_ms(record: Record) -> float:
        thinking_ms = record.hidden_reasoning_tokens * (samples.itl_ms or 0.0)
        return raw_wait_ms(record) - thinking_ms - samples.tiny_wait_ms

    plain = samples.of(Step.ANSWER_UNCOMPRESSED)
    result = Buffering(
        held=samples.median(list(map(held_ms, alike))),
        kind=Holding.BLOCKS,
        first_clump_tokens=clump_tokens,
        answer_tokens=round(statistics.median(map(shown_tokens, alike))),
        by_compressor=any(first_clump_tokens(record) < CLUMP_TOKENS for record in plain),
    )
    if any(sum(record.token_gaps_ms) < WHOLE_SPAN_SHARE * held_ms(record) for record in alike):
        result.kind, result.first_clump_tokens = Holding.WHOLE, result.answer_tokens
    else:
        _look_for_timer(result, alike, samples)
    if result.kind is Holding.WHOLE or reference.output_tokens < clump_tokens:
        later_tokens = max(result.first_clump_tokens - 1, 1)
        result.held = result.held.scaled((reference.output_tokens - 1) / later_tokens)
    return result


def _look_for_timer(result: Buffering, answers: list[Record], samples: Samples) -> None:
    """A full buffer does not delay an answer of one token. A timer does, or else sends clumps
    that differ in size at a steady beat."""
    middles = [clump for record in answers for clump in clumps_of(record)[1:-1]]
    if len(middles) < _TIMER_CLUMPS:
        return
    pauses_ms, sizes = [each.after_ms for each in middles], [each.tokens for each in middles]
    period_ms, size = statistics.median(pauses_ms), statistics.median(sizes)
    unsteadiness = spread(pauses_ms) / period_ms
    if size < CLUMP_TOKENS - 1 or unsteadiness > _TIMER_SPREAD_SHARE:
        return
    making_ms = (result.first_clump_tokens - 1) * (samples.itl_ms or 0.0)
    in_floor_ms = min(making_ms - result.held.ms, samples.tiny_wait_ms)
    if in_floor_ms > max(period_ms / 2, result.held.error_ms):
        result.kind, result.period_ms, result.in_floor_ms = Holding.TIMER, period_ms, in_floor_ms
        result.held = Timing(in_floor_ms + max(result.held.ms, 0.0), result.held.error_ms)
    elif spread(sizes) / size > 2 * unsteadiness:
        result.kind, result.period_ms = Holding.TIMER, period_ms


def read_thinking(samples: Samples) -> Thinking:
    answers = samples.of(Step.ANSWER)
    counted_tokens = max((record.hidden_reasoning_tokens for record in answers), default=0)
    complete = [record for record in answers if record.ttfv_ms is not None]
    # An answer cut off while it thought gives only a lower bound.
    answers = complete or sorted(answers, key=output_tokens)[-1:]
    if not answers:
        return Thinking()
    tokens = [record.reasoning_tokens or record.reasoning_events for record in answers]
    if not any(tokens):
        if not counted_tokens or any(record.output_tokens for record in answers):
            return Thinking()
        # A shorter answer was all thinking, and these were left before their counts came.
        unseen_ms = max(statistics.median(map(raw_wait_ms, answers)) - samples.tiny_wait_ms, 0.0)
        paced_tokens = round(unseen_ms / samples.itl_ms) if samples.itl_ms else 0
        return Thinking(Timing(unseen_ms), max(paced_tokens, counted_tokens), is_hidden=True)

    def delay_ms(record: Record) -> float:
        if samples.holds_whole_stream:
            return 0.0 if record.reasoning_events else _hidden_ms(record)
        if record.reasoning_events and record.ttft_ms is not None:
            return record.ttfv_ms - record.ttft_ms if record.ttfv_ms else sum(record.token_gaps_ms)
        return _hidden_ms(record)

    def _hidden_ms(record: Record) -> float:
        if samples.itl_ms is None:
            return raw_wait_ms(record) - samples.tiny_wait_ms
        return min(record.hidden_reasoning_tokens * samples.itl_ms, raw_wait_ms(record))

    # Thinking is counted, not inferred from noisy waits; its length varies but it is never nil.
    delays_ms = [delay_ms(record) for record in answers]
    delay = Timing(statistics.median(delays_ms))
    is_hidden = not any(record.reasoning_events for record in answers)
    return Thinking(delay, round(statistics.median(tokens)), is_hidden, not complete)
