"""Probes that send several requests at once: concurrency, and a long prompt among others."""

import asyncio

from ttft.diagnose.probes.concurrency import Concurrency, read_concurrency
from ttft.record.run import Step
from ttft.runs.doctor.lab import OUT_OF_TIME, Lab, ProbeStoppedError

_LARGEST_USUAL_BURST = 16
_REPEATS = 3


async def probe_concurrency(lab: Lab) -> None:
    """Each size is tried only after the one below it was served without a 429 or a 503."""
    _require_company(lab)
    concurrency = lab.reference.concurrency
    largest = min(max(_LARGEST_USUAL_BURST, concurrency), lab.max_in_flight)
    doublings = {1 << power for power in range(1, largest.bit_length())}
    sizes = sorted(size for size in {*doublings, concurrency, largest} if 1 < size <= largest)
    half_way_s = lab.time_left_s / 2
    for size in sizes:
        if not await _decode_burst(lab, size, keep_s=half_way_s if size > 2 else 0.0):
            break
        slots = _known(lab).slots
        if slots and size >= 2 * slots:
            break
    if _known(lab).batch_wait.is_significant:
        # The lone requests that it is held against came earlier, and the host may have sped up.
        for _ in range(_REPEATS):
            await _decode_burst(lab, 1, keep_s=0.0)
    await _prefill_bursts(lab, sizes)


def _require_company(lab: Lab) -> None:
    if lab.max_in_flight < 2:
        raise ProbeStoppedError("only one request may be in flight")
    lab.require(4 * lab.cost_s())


def _known(lab: Lab) -> Concurrency:
    return read_concurrency(lab.samples, lab.fit, min(lab.examination.round_trips_ms, default=0.0))


async def _decode_burst(lab: Lab, size: int, keep_s: float) -> bool:
    """Tiny prompts whose answers outlast their wait, so that a slot held by one shows."""
    samples = lab.samples
    output_tokens = round(3 * samples.tiny_wait_ms / max(samples.itl_ms or 20.0, 0.1))
    output_tokens = 1 if samples.holds_whole_stream else min(max(output_tokens, 12), 48)
    earlier = samples.groups(Step.DECODE_BURST)
    cost_s = lab.cost_s(output_tokens=output_tokens)
    if earlier:
        last_s = max(record.e2e_ms or 0.0 for record in earlier[-1]) / 1000
        cost_s += max(last_s - cost_s, 0.0) * 1.2 * size / len(earlier[-1])
    if not lab.affords(cost_s + keep_s, size * (output_tokens + 48)):
        return False
    group = next(lab.groups)
    await lab.burst(Step.DECODE_BURST, [lab.tiny(output_tokens, group) for _ in range(size)])
    return True


async def _prefill_bursts(lab: Lab, sizes: list[int]) -> None:
    """Prompts long enough for their prefill to stand clear of the floor and the noise."""
    concurrency = lab.reference.concurrency
    wave = min(concurrency, _known(lab).slots or concurrency, sizes[-1])
    tokens = lab.tokens_costing(max(lab.fit.a_ms, 8 * lab.samples.noise_ms, 100), 2000)
    if concurrency > 1:  # Longer ones than the reference's may meet limits that it never would.
        tokens = min(tokens, max(lab.reference.unshared_tokens, lab.tokens_costing(50, 2000)))
    tokens = max(min(tokens, int(min(lab.probe_tokens_left, 1e9)) // (2 * sum(sizes))), 32)
    done: list[int] = []

    async def burst(size: int) -> bool:
        turns = -(-size // (_known(lab).parallel_prefills or max(done, default=1)))
        if not lab.affords(turns * lab.cost_s(tokens), size * tokens):
            return False
        group = next(lab.groups)
        await lab.burst(Step.PREFILL_BURST, [lab.never_seen(tokens, group) for _ in range(size)])
        done.append(size)
        return True

    for size in sorted({1, *sizes, wave}):
        limit = _known(lab).parallel_prefills
        if limit and done[-1] >= max(4 * limit, wave):
            break
        if not await burst(size):
            raise ProbeStoppedError(f"prefill bursts of {size}: {OUT_OF_TIME}")
    is_noisy = lab.samples.noise_ms > 0.02 * lab.fit.ttft_ms(tokens)
    # The reference's own burst prices the queue, which one pause of the host must not decide.
    repeated = {1, wave, done[-1]} if is_noisy else {wave} - {1}
    for size in sorted(repeated) * (_REPEATS - 1):
        await burst(size)


async def probe_interference(lab: Lab) -> None:
    _require_company(lab)
    tokens = min(max(lab.reference.input_tokens, 2000), lab.longest_prompt_tokens)
    while tokens > 128 and not lab.affords(
        2.4 * lab.cost_s(tokens) + lab.cost_s(output_tokens=16), 2 * tokens
    ):
        tokens = tokens * 4 // 5
    lab.require(2 * lab.cost_s(tokens), tokens)
    await _short_behind_long(lab, tokens)
    if not lab.samples.holds_whole_stream:
        lab.require(lab.cost_s(tokens, output_tokens=16), tokens)
        await _long_into_stream(lab, tokens)
    for _ in range(_REPEATS - 1):
        if lab.affords(2 * lab.cost_s(tokens), tokens):
            await _short_behind_long(lab, tokens)


async def _short_behind_long(lab: Lab, tokens: int) -> None:
    group = next(lab.groups)
    lab.require(0, tokens + tokens // 16 + 128)
    await lab.client.preconnect(2)
    async with asyncio.TaskGroup() as tasks:
        long = tasks.create_task(lab.start(Step.LONG_AHEAD, lab.never_seen(tokens, group)))
        # Long enough for the long one to be tokenised and under way.
        await asyncio.sleep(min(lab.fit.prefill_ms(tokens) / 10, 100) / 1000 + 0.005)
        short = tasks.create_task(lab.start(Step.SHORT_BEHIND, lab.tiny(group=group)))
    await lab.recover_from([long.result(), short.result()])


async def _long_into_stream(lab: Lab, tokens: int) -> None:
    group, streaming = next(lab.groups), asyncio.Event()
    output_tokens = min(max(round(200 / max(lab.samples.itl_ms or 20.0, 0.1)), 16), 128)
    lab.require(0, tokens + tokens // 16 + 256)
    await lab.client.preconnect(2)
    async with asyncio.TaskGroup() as tasks:
        ask = lab.tiny(output_tokens, group)
        stream = tasks.create_task(
            lab.start(Step.RUNNING_STREAM, ask, on_first_token=streaming.set)
        )
        stream.add_done_callback(lambda _: streaming.set())
        await streaming.wait()
        records = []
        if not stream.done():
            records.append(await lab.start(Step.LONG_INTO_STREAM, lab.never_seen(tokens, group)))
    await lab.recover_from([stream.result(), *records])
