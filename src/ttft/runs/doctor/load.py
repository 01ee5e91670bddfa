"""Probes that send several requests at once: concurrency, and a long prompt among others."""

import asyncio
import math

from ttft.diagnose.probes.concurrency import Concurrency, quicker_in_company, read_concurrency
from ttft.record.run import Step
from ttft.runs.doctor.budget import (
    OUT_OF_TIME,
    ProbeStoppedError,
    shortened,
)
from ttft.runs.doctor.lab import LEAST_PROMPT_TOKENS, Lab

_LARGEST_USUAL_BURST = 16
_REPEATS = 3
_USUAL_ITL_MS = 20.0  # Until one is measured. Too quick, so that answers err on the long side.
_LEAST_ITL_MS = 0.1
_TINY_PROMPT_TOKENS = 48  # At most, with its template.

# An answer in a burst lasts this many times its wait, within these lengths.
_HOLDING_WAITS = 3
_HOLDING_TOKENS = range(12, 49)
_QUEUE_MARGIN = 1.2  # On the last burst's queue, scaled to the next one's size.

# A prefill stands clear once it is this long, and this many times the noise.
_CLEAR_MS = 100
_CLEAR_NOISES = 8
_NOISY_SHARE = 0.02  # Of the wait.
_LONG_TOKENS = 2000

_LEAST_LONG_TOKENS = 128
_MAX_HEAD_START_MS = 100
_SPARE_TOKENS = 128  # For a tiny prompt and two short answers.
_SENDING_S = 0.005
# A stream lasts this long, for a prompt to arrive in the middle of it, within these lengths.
_STREAM_MS = 200
_STREAM_TOKENS = range(16, 129)


async def probe_concurrency(lab: Lab) -> None:
    """Each size is tried only after the one below it was served without a 429 or a 503."""
    _require_company(lab)
    concurrency = lab.reference.concurrency
    largest = min(max(_LARGEST_USUAL_BURST, concurrency), lab.max_in_flight)
    doublings = {1 << power for power in range(1, largest.bit_length())}
    sizes = sorted(size for size in {*doublings, concurrency, largest} if 1 < size <= largest)
    half_way_s = lab.budget.time_left_s / 2
    for size in sizes:
        if not await _decode_burst(lab, size, keep_s=half_way_s if size > 2 else 0.0):
            break
        slots = _known(lab).slots
        if slots and size >= 2 * slots:
            break
    if quicker := quicker_in_company(lab.samples):
        # The lone requests that it is held against came earlier, and the host may have sped up.
        for size in (1, len(quicker[0]), 1, 1):
            await _decode_burst(lab, size, keep_s=0.0)
    await _prefill_bursts(lab, sizes)


def _require_company(lab: Lab) -> None:
    if lab.max_in_flight < 2:
        raise ProbeStoppedError("only one request may be in flight")
    lab.budget.require(4 * lab.cost_s())  # Two pairs, if they are served in turn.


def _known(lab: Lab) -> Concurrency:
    return read_concurrency(lab.samples, lab.fit, min(lab.examination.round_trips_ms, default=0.0))


def _tokens_lasting(lab: Lab, duration_ms: float, within: range) -> int:
    tokens = round(duration_ms / max(lab.samples.itl_ms or _USUAL_ITL_MS, _LEAST_ITL_MS))
    return min(max(tokens, within[0]), within[-1])


async def _decode_burst(lab: Lab, size: int, keep_s: float) -> bool:
    """Tiny prompts whose answers outlast their wait, so that a slot held by one shows."""
    samples = lab.samples
    output_tokens = 1
    if not samples.holds_whole_stream:
        output_tokens = _tokens_lasting(lab, _HOLDING_WAITS * samples.tiny_wait_ms, _HOLDING_TOKENS)
    earlier = samples.groups(Step.DECODE_BURST)
    cost_s = lab.cost_s(output_tokens=output_tokens)
    if earlier:
        last_s = max(record.e2e_ms or 0.0 for record in earlier[-1]) / 1000
        cost_s += max(last_s - cost_s, 0.0) * _QUEUE_MARGIN * size / len(earlier[-1])
    if not lab.budget.affords(cost_s + keep_s, size * (output_tokens + _TINY_PROMPT_TOKENS)):
        return False
    group = next(lab.prompts.groups)
    await lab.burst(
        Step.DECODE_BURST, [lab.prompts.tiny(output_tokens, group) for _ in range(size)]
    )
    return True


async def _prefill_bursts(lab: Lab, sizes: list[int]) -> None:
    """Prompts long enough for their prefill to stand clear of the floor and the noise."""
    concurrency = lab.reference.concurrency
    wave = min(concurrency, _known(lab).slots or concurrency, sizes[-1])
    clear_ms = max(lab.fit.a_ms, _CLEAR_NOISES * lab.samples.noise_ms, _CLEAR_MS)
    tokens = lab.tokens_costing(clear_ms, _LONG_TOKENS)
    if concurrency > 1:  # Longer ones than the reference's may meet limits that it never would.
        visible_tokens = lab.tokens_costing(_CLEAR_MS / 2, _LONG_TOKENS)
        tokens = min(tokens, max(lab.reference.unshared_tokens, visible_tokens))
    capped_tokens = lab.budget.probe_tokens_left / (2 * sum(sizes))  # Half is kept for the repeats.
    tokens = max(int(min(tokens, capped_tokens)), LEAST_PROMPT_TOKENS)
    done: list[int] = []

    async def burst(size: int) -> bool:
        turns = math.ceil(size / (_known(lab).parallel_prefills or max(done, default=1)))
        if not lab.budget.affords(turns * lab.cost_s(tokens), size * tokens):
            return False
        group = next(lab.prompts.groups)
        await lab.burst(
            Step.PREFILL_BURST, [lab.prompts.never_seen(tokens, group) for _ in range(size)]
        )
        done.append(size)
        return True

    for size in sorted({1, *sizes, wave}):
        limit = _known(lab).parallel_prefills
        if limit and done[-1] >= max(4 * limit, wave):
            break  # Four turns show the limit well enough.
        if not await burst(size):
            raise ProbeStoppedError(f"prefill bursts of {size}: {OUT_OF_TIME}")
    is_noisy = lab.samples.noise_ms > _NOISY_SHARE * lab.fit.ttft_ms(tokens)
    # The reference's own burst prices the queue, which one pause of the host must not decide.
    repeated = {1, wave, done[-1]} if is_noisy else {wave} - {1}
    for size in sorted(repeated) * (_REPEATS - 1):
        await burst(size)


async def probe_interference(lab: Lab) -> None:
    _require_company(lab)
    stream_s = lab.cost_s(output_tokens=_STREAM_TOKENS[0])
    tokens = shortened(
        min(max(lab.reference.input_tokens, _LONG_TOKENS), lab.longest_prompt_tokens),
        until=lambda n: lab.budget.affords(2 * _QUEUE_MARGIN * lab.cost_s(n) + stream_s, 2 * n),
        floor=_LEAST_LONG_TOKENS,
        percent=20,
    )
    lab.budget.require(2 * lab.cost_s(tokens), tokens)
    await _short_behind_long(lab, tokens)
    if not lab.samples.holds_whole_stream:
        lab.budget.require(lab.cost_s(tokens, output_tokens=_STREAM_TOKENS[0]), tokens)
        await _long_into_stream(lab, tokens)
    for _ in range(_REPEATS - 1):
        if lab.budget.affords(2 * lab.cost_s(tokens), tokens):
            await _short_behind_long(lab, tokens)


async def _prepare_pair(lab: Lab, long_tokens: int, output_tokens: int) -> None:
    """Neither may be refused for want of tokens once the other is under way."""
    lab.budget.require(0, long_tokens + long_tokens // 16 + _SPARE_TOKENS + output_tokens)
    await lab.connect(2)


async def _short_behind_long(lab: Lab, tokens: int) -> None:
    group = next(lab.prompts.groups)
    await _prepare_pair(lab, tokens, output_tokens=0)
    async with asyncio.TaskGroup() as tasks:
        long = tasks.create_task(lab.start(Step.LONG_AHEAD, lab.prompts.never_seen(tokens, group)))
        # Long enough for the long one to be tokenised and under way.
        head_start_ms = min(lab.fit.prefill_ms(tokens) / 10, _MAX_HEAD_START_MS)
        await asyncio.sleep(head_start_ms / 1000 + _SENDING_S)
        short = tasks.create_task(lab.start(Step.SHORT_BEHIND, lab.prompts.tiny(group=group)))
    await lab.recover_from([long.result(), short.result()])


async def _long_into_stream(lab: Lab, tokens: int) -> None:
    group, streaming = next(lab.prompts.groups), asyncio.Event()
    output_tokens = _tokens_lasting(lab, _STREAM_MS, _STREAM_TOKENS)
    await _prepare_pair(lab, tokens, output_tokens=_STREAM_TOKENS[-1])
    async with asyncio.TaskGroup() as tasks:
        ask = lab.prompts.tiny(output_tokens, group)
        stream = tasks.create_task(
            lab.start(Step.RUNNING_STREAM, ask, on_first_token=streaming.set)
        )
        stream.add_done_callback(lambda _: streaming.set())
        await streaming.wait()
        records = []
        if not stream.done():
            records.append(
                await lab.start(Step.LONG_INTO_STREAM, lab.prompts.never_seen(tokens, group))
            )
    await lab.recover_from([stream.result(), *records])
