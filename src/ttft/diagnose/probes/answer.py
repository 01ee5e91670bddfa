"""What a longer answer shows: a stream held back, and thinking before visible output."""

import statistics
from dataclasses import dataclass, field

from ttft.diagnose.probes.samples import (
    Samples,
    Timing,
    output_tokens,
    prompt_tokens,
    raw_wait_ms,
)
from ttft.record.record import Record
from ttft.record.run import Reference, Step

_WHOLE_SPAN_SHARE = 0.05


@dataclass(slots=True)
class Buffering:
    held: Timing = field(default_factory=Timing)  # On the reference's answer.
    first_clump_tokens: int = 0
    answer_tokens: int = 0
    by_compressor: bool = False


@dataclass(slots=True)
class Thinking:
    delay: Timing = field(default_factory=Timing)
    tokens: int = 0
    is_hidden: bool = False
    is_lower_bound: bool = False


def first_clump_tokens(record: Record) -> int:
    """Tokens that arrived together with the first."""
    gaps_ms = record.token_gaps_ms
    events = 1 + next((i for i, gap_ms in enumerate(gaps_ms) if gap_ms > 1), len(gaps_ms))
    return round(events * max(_shown_tokens(record) / (len(gaps_ms) + 1), 1))


def _shown_tokens(record: Record) -> int:
    return output_tokens(record) - record.hidden_reasoning_tokens


def read_decode_slowdown(samples: Samples, reference: Reference) -> float:
    """How much slower tokens come after the reference's prompt than after a tiny one.

    Each must attend to the whole prompt, which on a CPU can cost several times the rest.
    """
    for record in samples.of(Step.DEEP_ANSWER):
        later_tokens = output_tokens(record) - 1
        if not samples.itl_ms or later_tokens < 3:
            break
        if record.server and record.server.decode_ms:
            itl_ms = record.server.decode_ms / later_tokens
        elif not samples.holds_whole_stream and first_clump_tokens(record) < 3:
            itl_ms = record.itl_ms or 0.0
        elif (record.cached_tokens or 0) > 0.95 * prompt_tokens(record):
            total_ms = raw_wait_ms(record) + sum(record.token_gaps_ms)
            itl_ms = (total_ms - samples.tiny_wait_ms) / later_tokens
        else:
            break
        growth = max(itl_ms / samples.itl_ms - 1, 0.0)
        return 1 + growth * reference.input_tokens / prompt_tokens(record)
    return 1.0


def read_buffering(samples: Samples, reference: Reference) -> Buffering:
    """Tokens that arrive in a clump were held only if the first is also later than a lone one."""
    answers = [record for record in samples.of(Step.ANSWER) if record.ttft_ms is not None]
    if not answers:
        return Buffering()
    longest = max(answers, key=output_tokens)
    alike = [record for record in answers if output_tokens(record) >= 0.8 * output_tokens(longest)]
    clump_tokens = round(statistics.median(map(first_clump_tokens, alike)))
    if clump_tokens < 3:
        return Buffering()

    def held_ms(record: Record) -> float:
        thinking_ms = record.hidden_reasoning_tokens * (samples.itl_ms or 0.0)
        return raw_wait_ms(record) - thinking_ms - samples.tiny_wait_ms

    held, shown_tokens = samples.median(list(map(held_ms, alike))), _shown_tokens(longest)
    # Answers differ in length, and a slow link may deliver one that was held whole in pieces.
    if any(sum(record.token_gaps_ms) < _WHOLE_SPAN_SHARE * held_ms(record) for record in alike):
        clump_tokens = shown_tokens = round(statistics.median(map(_shown_tokens, alike)))
    if clump_tokens >= shown_tokens or reference.output_tokens < clump_tokens:
        held = held.scaled((reference.output_tokens - 1) / max(clump_tokens - 1, 1))
    plain = samples.of(Step.ANSWER_UNCOMPRESSED)
    by_compressor = any(first_clump_tokens(record) < 3 for record in plain)
    return Buffering(held, clump_tokens, shown_tokens, by_compressor)


def read_thinking(samples: Samples) -> Thinking:
    answers = samples.of(Step.ANSWER)
    complete = [record for record in answers if record.ttfv_ms is not None]
    # An answer cut off while it thought gives only a lower bound.
    answers = complete or sorted(answers, key=output_tokens)[-1:]
    if not answers:
        return Thinking()
    tokens = [record.reasoning_tokens or record.reasoning_events for record in answers]
    if not any(tokens):
        return Thinking()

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
