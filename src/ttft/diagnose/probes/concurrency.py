"""What bursts of simultaneous requests show: slots, parallel prefills and batching."""

import math
import statistics
from dataclasses import dataclass, field

from ttft.diagnose.probes.gap import gap_between
from ttft.diagnose.probes.samples import Samples, Timing, prompt_tokens
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.record.profile import PrefillFit
from ttft.record.record import Record
from ttft.record.run import Step

Burst = list[Record]

# Tiny prompts take turns by a setting if a turn is this long, and this many times their prefill.
_SETTING_TURN_MS = 20
_SETTING_TURN_PREFILLS = 4
# A turn in the queue lasts most of a prefill, stands clear of the noise, and is little longer
# than a whole request.
_LEAST_TURN_PREFILL_SHARE = 0.6
_LEAST_TURN_NOISES = 3
_LEAST_TURN_MS = 2.0
_LONGEST_TURN_SHARE = 1.1
_HIGHEST_LIMIT_SHARE = 0.75  # Of the largest burst, so that enough requests are seen to wait.
# A limit above one must show as a rise of this share of a turn, and leave little unexplained.
_STEP_RISE_SHARE = 1 / 3
_STEP_ERROR_SHARE = 0.2
_LEAST_BATCH_WAIT_SHARE = 0.25  # Of a tiny prompt's wait.
_BATCH_WAIT_SIGHTINGS = 2


@dataclass(slots=True)
class Concurrency:
    # Requests served at once, each from its prefill to its last token.
    slots: int | None = None
    parallel_prefills: int | None = None
    # Of the prefill bursts: their prompts, the wait that each turn in the queue adds, and by
    # burst size the mean wait beyond that of a request on its own.
    burst_tokens: int = 0
    turn_ms: float = 0.0
    extra_wait: dict[int, Timing] = field(default_factory=dict)
    # Tiny prompts need next to no compute, so if they take turns, a setting makes them.
    tiny_prompts_queue: bool = False
    itl_ms_by_batch: dict[int, float] = field(default_factory=dict)
    batch_wait: Timing = field(default_factory=Timing)
    batch_wait_size: int = 0

    @property
    def largest_burst(self) -> int:
        return max([*self.extra_wait, *self.itl_ms_by_batch], default=0)


def read_concurrency(samples: Samples, fit: PrefillFit, round_trip_ms: float) -> Concurrency:
    result = Concurrency()
    decode_bursts = samples.groups(Step.DECODE_BURST)
    tiny_service_ms = max(samples.tiny_wait_ms - round_trip_ms, 0.0)
    result.slots = _slots(decode_bursts, tiny_service_ms)
    for size, bursts in _by_size(decode_bursts).items():
        gaps_ms = [r.itl_ms for burst in bursts for r in burst if r.itl_ms is not None]
        if gaps_ms and 1 < size <= (result.slots or size):
            # The quickest streams are the last, which no other request's prefill held up.
            result.itl_ms_by_batch[size] = round(sorted(gaps_ms)[len(gaps_ms) // 4], 3)
    result.batch_wait, result.batch_wait_size = _batch_wait(samples)
    if decode_bursts:
        tiny_prefill_ms = fit.prefill_ms(prompt_tokens(decode_bursts[0][0]))
        limit, turn_ms = _turns(decode_bursts, samples, samples.tiny_wait_ms, tiny_service_ms / 2)
        least_ms = max(_SETTING_TURN_PREFILLS * tiny_prefill_ms, _SETTING_TURN_MS)
        result.tiny_prompts_queue = limit is not None and turn_ms > least_ms

    if bursts := samples.groups(Step.PREFILL_BURST):
        result.burst_tokens = prompt_tokens(bursts[0][0])
        by_size = _by_size(bursts)
        alone_ms = [samples.wait_ms(burst[0]) for burst in by_size.pop(1, [])]
        solo_ms = statistics.median([*alone_ms, fit.ttft_ms(result.burst_tokens)])
        least_turn_ms = _LEAST_TURN_PREFILL_SHARE * fit.prefill_ms(result.burst_tokens)
        result.parallel_prefills, result.turn_ms = _turns(bursts, samples, solo_ms, least_turn_ms)
        for size, alike in by_size.items():
            means_ms = [statistics.fmean(map(samples.wait_ms, burst)) - solo_ms for burst in alike]
            result.extra_wait[size] = samples.median(means_ms)
    return result


def quicker_in_company(samples: Samples) -> list[Burst]:
    """Bursts that started well before any lone request did, as each of those would wait for a
    batch. A prefill that the server reports is work, not waiting."""
    bursts = samples.groups(Step.DECODE_BURST)
    lone = [*samples.tiny, *(burst[0] for burst in bursts if len(burst) == 1)]
    quickest_ms = min(map(samples.outside_prefill_ms, lone))
    least_ms = max(_LEAST_BATCH_WAIT_SHARE * samples.tiny_wait_ms, MIN_GAIN_MS)
    return [
        burst
        for burst in bursts
        if quickest_ms - statistics.median(map(samples.outside_prefill_ms, burst)) >= least_ms
    ]


def _batch_wait(samples: Samples) -> tuple[Timing, int]:
    """With the smallest burst that is spared it. It must show twice, and lone requests must still
    be slow after the bursts: the host may have sped up."""
    quicker = quicker_in_company(samples)
    later = [burst[0] for burst in samples.groups(Step.DECODE_BURST) if len(burst) == 1]
    if len(quicker) < _BATCH_WAIT_SIGHTINGS or not later:
        return Timing(), 0
    lone_ms = list(map(samples.outside_prefill_ms, [*samples.tiny, *later]))
    size = min(map(len, quicker))
    together_ms = [samples.outside_prefill_ms(record) for burst in quicker for record in burst]
    saved = gap_between(lone_ms, together_ms)
    return (saved, size) if saved.is_significant else (Timing(), 0)


def _by_size(bursts: list[Burst]) -> dict[int, list[Burst]]:
    sizes = sorted({len(burst) for burst in bursts})
    return {size: [burst for burst in bursts if len(burst) == size] for size in sizes}


def _slots(bursts: list[Burst], service_ms: float) -> int | None:
    """The count after which first tokens pause until an earlier answer ends, in every burst."""
    seen = [(len(burst), _first_pause(burst, service_ms)) for burst in bursts]
    for slots in sorted({pause for _, pause in seen if pause}):
        larger = [(size, pause) for size, pause in seen if size > slots]
        waited = sum(size - slots for size, _ in larger)
        if all(pause == slots for _, pause in larger) and (waited > 1 or slots == 1):
            return slots
    return None


def _first_pause(burst: Burst, service_ms: float) -> int | None:
    spans_ms = sorted((r.ttft_ms, r.ttft_ms + sum(r.token_gaps_ms)) for r in burst if r.ttft_ms)
    for count in range(1, len(spans_ms)):
        first_ms, (previous_ms, previous_end_ms) = spans_ms[count][0], spans_ms[count - 1]
        decode_ms = previous_end_ms - previous_ms
        after_an_end = first_ms > min(end_ms for _, end_ms in spans_ms[:count])
        if (
            decode_ms > service_ms
            and after_an_end
            and first_ms - previous_ms > service_ms + decode_ms / 2
        ):
            return count
    return None


def _turns(
    bursts: list[Burst], samples: Samples, solo_ms: float, least_turn_ms: float
) -> tuple[int | None, float]:
    """Fit a staircase: with P at once, the i-th first token waits ⌊i/P⌋ turns. Returns P and a
    turn.

    A server that prefills a whole burst in one batch ends it when a queue of one would, so it
    counts as one.
    """
    waits_ms = [sorted(map(samples.wait_ms, burst)) for burst in bursts]
    extras_ms = [(rank, ms - solo_ms) for waits in waits_ms for rank, ms in enumerate(waits)]
    largest = max(map(len, bursts))
    least_turn_ms = max(least_turn_ms, _LEAST_TURN_NOISES * samples.noise_ms, _LEAST_TURN_MS)
    best: tuple[int | None, float] = (None, 0.0)
    unlimited_error = sum(extra_ms**2 for _, extra_ms in extras_ms)
    best_error = unlimited_error / 2  # A limit must explain half.
    for limit in range(1, math.floor(_HIGHEST_LIMIT_SHARE * largest) + 1):
        steps = [(rank // limit, extra_ms) for rank, extra_ms in extras_ms]
        turn_ms = sum(n * extra_ms for n, extra_ms in steps) / sum(n * n for n, _ in steps)
        turn_ms = min(
            max(turn_ms, least_turn_ms), max(_LONGEST_TURN_SHARE * solo_ms, least_turn_ms)
        )
        error = sum((extra_ms - n * turn_ms) ** 2 for n, extra_ms in steps)
        # Jitter also spreads a burst out, but into a slope rather than a step.
        rises_ms = [waits[limit] - waits[limit - 1] for waits in waits_ms if len(waits) > limit]
        is_rise = min(rises_ms) > _STEP_RISE_SHARE * turn_ms
        is_step = is_rise and error < _STEP_ERROR_SHARE * unlimited_error
        if error < best_error and (limit == 1 or is_step):
            best, best_error = (limit, turn_ms), error
    return best
