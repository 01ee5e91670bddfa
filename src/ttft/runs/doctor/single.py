"""Probes that send one request at a time: the floor, a longer answer, and prompt length."""

import contextlib
import random

from ttft.diagnose.fit import fit_with_uncertainty
from ttft.diagnose.probes.answer import first_clump_tokens
from ttft.net.dial import FailureError
from ttft.net.exchange import Until
from ttft.record.record import Record
from ttft.record.run import Step
from ttft.runs.doctor.lab import OUT_OF_TIME, Lab, ProbeStoppedError

_ANSWER_TOKENS = 32
_THINKING_TOKENS = 2048
_PILOT_TOKENS = 160
_RUNGS = (0.06, 0.125, 0.25, 0.4, 0.6, 1.0)  # As shares of the longest.
_MAX_LADDER_ROUNDS = 8
_ENOUGH_PRECISION = 0.03


async def probe_connection(lab: Lab) -> None:
    lab.require(0)
    await lab.send(Step.FLOOR, lab.tiny())
    await _time_round_trips(lab)
    for turn in range(13):
        # The last turns give way to the two requests below.
        if not lab.affords(lab.cost_s() * (3 if turn >= 6 else 1)):
            if turn >= 2:
                break
            lab.require(lab.cost_s())
        await lab.send(Step.FLOOR if turn % 3 else Step.FRESH_CONNECTION, lab.tiny())
    # A template may fill in a system prompt of its own, which the second of these finds cached.
    if lab.samples.tiny[-1].cached_tokens is not None and lab.affords(1.5 * lab.cost_s()):
        for _ in range(2):
            await lab.send(Step.NO_SYSTEM_PROMPT, lab.without_system_prompt())


async def _time_round_trips(lab: Lab) -> None:
    """Time a page that needs no model. A 404 does as well as a 200."""
    client = lab.client
    with contextlib.suppress(FailureError):
        for _ in range(5):
            await client.preconnect(1)
            page = await client.get(client.endpoint.address.root_path("/health"))
            lab.examination.round_trips_ms.append(round(page.round_trip_ms, 3))
            if page.status in (429, 503) or not lab.affords(3 * page.round_trip_ms / 1000):
                return


async def probe_answer(lab: Lab) -> None:
    lab.require(lab.cost_s(output_tokens=_ANSWER_TOKENS // 2))
    record = await lab.send(
        Step.ANSWER, lab.tiny(_ANSWER_TOKENS), within_s=3 * max(lab.time_left_s, 2)
    )
    if not record.ok:
        record = await lab.send(
            Step.ANSWER, lab.tiny(_ANSWER_TOKENS), within_s=max(lab.time_left_s, 2)
        )
    if (
        record.ok
        and record.ttfv_ms is None
        and (record.reasoning_events or record.reasoning_tokens)
    ):
        # It thought until the cap. Hidden thinking is counted only at the end of the answer.
        until = Until.FIRST_VISIBLE if record.reasoning_events else Until.END
        ask = lab.tiny(_THINKING_TOKENS)
        record = await lab.send(Step.ANSWER, ask, until=until, within_s=3 * max(lab.time_left_s, 2))
        if record.ttfv_ms is None:
            raise ProbeStoppedError("the model was still thinking when its time ran out")
    elif record.ok and first_clump_tokens(record) >= 3:
        await _follow_up_clump(lab, record)
    else:
        for _ in range(2):
            if lab.affords((record.e2e_ms or 0.0) / 1000):
                await lab.send(Step.ANSWER, lab.tiny(_ANSWER_TOKENS))


async def _follow_up_clump(lab: Lab, record: Record) -> None:
    """Try without compression, then with an answer long enough to fill a buffer."""
    if record.compressed:
        await lab.send(Step.ANSWER_UNCOMPRESSED, lab.tiny(_ANSWER_TOKENS), accept_gzip=False)
    tokens = min(lab.reference.output_tokens, _THINKING_TOKENS)
    while tokens > _ANSWER_TOKENS and not lab.affords(lab.cost_s(output_tokens=tokens), tokens):
        tokens = tokens * 3 // 4
    for _ in range(2):
        if lab.affords(lab.cost_s(output_tokens=max(tokens, _ANSWER_TOKENS))):
            await lab.send(Step.ANSWER, lab.tiny(max(tokens, _ANSWER_TOKENS)))


async def probe_prompt_length(lab: Lab) -> None:
    lab.require(lab.cost_s())
    wanted_tokens = max(2 * lab.examination.reference.input_tokens, 4000)
    # Feel the way up until the slope stands clear of the floor, then plan the ladder from it.
    tokens = min(_PILOT_TOKENS, lab.longest_prompt_tokens)
    while True:
        await lab.send(Step.LADDER, lab.never_seen(tokens))
        if lab.fit.prefill_ms(tokens) > max(5 * lab.samples.noise_ms, 100):
            break
        tokens *= 4
        if tokens > min(wanted_tokens, lab.longest_prompt_tokens) or not _affords(lab, [tokens]):
            break
    await _overflow_context(lab)

    for rounds in range(_MAX_LADDER_ROUNDS):
        top = min(wanted_tokens, lab.longest_prompt_tokens)
        while top > _PILOT_TOKENS and not _affords(lab, _rungs(top)):
            top = top * 9 // 10
        if rounds and top < lab.fit.longest_prompt_tokens / 2:
            return  # Short prompts would add little; later probes can use the time.
        for tokens in random.sample(_rungs(top), len(_RUNGS)):
            if tokens <= lab.longest_prompt_tokens and _affords(lab, [tokens * 3 // 4]):
                await lab.send(Step.LADDER, lab.never_seen(tokens))
        fitted = fit_with_uncertainty(lab.samples.uncached())
        tokens = lab.reference.input_tokens
        if fitted.prefill_error_ms(tokens) < max(
            _ENOUGH_PRECISION * fitted.fit.prefill_ms(tokens), 2
        ):
            return
        if top <= _PILOT_TOKENS and lab.longest_prompt_tokens > _PILOT_TOKENS:
            raise ProbeStoppedError(OUT_OF_TIME)


def _rungs(top: int) -> list[int]:
    return [max(round(share * top), 32) for share in _RUNGS]


def _affords(lab: Lab, lengths: list[int]) -> bool:
    return lab.affords(sum(map(lab.cost_s, lengths)), sum(lengths))


async def _overflow_context(lab: Lab) -> None:
    """Where the reference exceeds the stated context, see whether it is refused or silently cut."""
    context_tokens = lab.detected.facts.context_tokens
    asked_tokens = lab.examination.reference.input_tokens
    if context_tokens and asked_tokens > context_tokens:
        tokens = min(asked_tokens, 2 * context_tokens)
        if lab.affords(lab.cost_s(context_tokens), tokens):
            await lab.send(Step.LADDER, lab.never_seen(tokens))
