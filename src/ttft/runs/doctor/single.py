"""Probes that send one request at a time: the floor, a longer answer, and prompt length."""

import contextlib
import random

from ttft.diagnose.fit import fit_with_uncertainty
from ttft.diagnose.probes.answer import first_clump_tokens
from ttft.net.dial import FailureError
from ttft.net.exchange import Until
from ttft.record.record import Record
from ttft.record.run import Step
from ttft.runs.doctor.lab import (
    LEAST_PROMPT_TOKENS,
    OUT_OF_TIME,
    Lab,
    ProbeStoppedError,
    shortened,
)

_FLOOR_TURNS = 13
_NEEDED_FLOOR_TURNS = 2  # One on a new connection and one on an open one, whatever they cost.
_FRESH_EVERY = 3
_ROUND_TRIPS = 5
_BUSY_STATUSES = (429, 503)

_ANSWER_TOKENS = 32
_THINKING_TOKENS = 2048
_LEAST_PATIENCE_S = 2
_OVERRUN = 3  # An answer may take this many times the probe's share, as a cut one tells nothing.
_CLUMP_TOKENS = 3  # Two in one read may be chance.

_PILOT_TOKENS = 160
_PILOT_GROWTH = 4
_LEAST_TOP_TOKENS = 4000  # Long enough for the cost of attention to show.
# A prefill stands clear of the floor once it is this long, and this many times the noise.
_CLEAR_MS = 100
_CLEAR_NOISES = 5
_RUNGS = (0.06, 0.125, 0.25, 0.4, 0.6, 1.0)  # As shares of the longest.
_MAX_LADDER_ROUNDS = 8
_ENOUGH_PRECISION = 0.03
_ENOUGH_PRECISION_MS = 2


async def probe_connection(lab: Lab) -> None:
    lab.require(0)
    await lab.send(Step.FLOOR, lab.tiny())
    await _time_round_trips(lab)
    for turn in range(_FLOOR_TURNS):
        # The later half give way to the two requests below.
        requests = 1 if turn < _FLOOR_TURNS // 2 else 3
        if not lab.affords(requests * lab.cost_s()):
            if turn >= _NEEDED_FLOOR_TURNS:
                break
            lab.require(lab.cost_s())
        await lab.send(Step.FLOOR if turn % _FRESH_EVERY else Step.FRESH_CONNECTION, lab.tiny())
    # A template may fill in a system prompt of its own, which the second of these finds cached,
    # and so costs half as much.
    if lab.samples.tiny[-1].cached_tokens is not None and lab.affords(1.5 * lab.cost_s()):
        for _ in range(2):
            await lab.send(Step.NO_SYSTEM_PROMPT, lab.without_system_prompt())


async def _time_round_trips(lab: Lab) -> None:
    """Time a page that needs no model. A 404 does as well as a 200."""
    client = lab.client
    with contextlib.suppress(FailureError):
        for _ in range(_ROUND_TRIPS):
            await client.preconnect(1)
            page = await client.get(client.endpoint.address.root_path("/health"))
            lab.examination.round_trips_ms.append(round(page.round_trip_ms, 3))
            # One more must leave room for the turns that the floor needs.
            room_s = (1 + _NEEDED_FLOOR_TURNS) * page.round_trip_ms / 1000
            if page.status in _BUSY_STATUSES or not lab.affords(room_s):
                return


async def probe_answer(lab: Lab) -> None:
    def patience_s() -> float:
        return max(lab.time_left_s, _LEAST_PATIENCE_S)

    lab.require(lab.cost_s(output_tokens=_ANSWER_TOKENS // 2))
    record = await lab.send(Step.ANSWER, lab.tiny(_ANSWER_TOKENS), within_s=_OVERRUN * patience_s())
    if not record.ok:
        record = await lab.send(Step.ANSWER, lab.tiny(_ANSWER_TOKENS), within_s=patience_s())
    has_thought = record.reasoning_events or record.reasoning_tokens
    if record.ok and has_thought and record.ttfv_ms is None:
        # It thought until the cap. Hidden thinking is counted only at the end of the answer.
        until = Until.FIRST_VISIBLE if record.reasoning_events else Until.END
        ask = lab.tiny(_THINKING_TOKENS)
        record = await lab.send(Step.ANSWER, ask, until=until, within_s=_OVERRUN * patience_s())
        if record.ttfv_ms is None:
            raise ProbeStoppedError("the model was still thinking when its time ran out")
    elif record.ok and first_clump_tokens(record) >= _CLUMP_TOKENS:
        await _follow_up_clump(lab, record)
    else:
        for _ in range(2):
            if lab.affords((record.e2e_ms or 0.0) / 1000):
                await lab.send(Step.ANSWER, lab.tiny(_ANSWER_TOKENS))


async def _follow_up_clump(lab: Lab, record: Record) -> None:
    """Try without compression, then with an answer long enough to fill a buffer."""
    if record.compressed:
        await lab.send(Step.ANSWER_UNCOMPRESSED, lab.tiny(_ANSWER_TOKENS), accept_gzip=False)
    tokens = shortened(
        min(lab.reference.output_tokens, _THINKING_TOKENS),
        until=lambda tokens: lab.affords(lab.cost_s(output_tokens=tokens), tokens),
        floor=_ANSWER_TOKENS,
    )
    tokens = max(tokens, _ANSWER_TOKENS)
    for _ in range(2):
        if lab.affords(lab.cost_s(output_tokens=tokens)):
            await lab.send(Step.ANSWER, lab.tiny(tokens))


async def probe_prompt_length(lab: Lab) -> None:
    lab.require(lab.cost_s())
    wanted_tokens = max(2 * lab.examination.reference.input_tokens, _LEAST_TOP_TOKENS)
    await _find_the_slope(lab, wanted_tokens)
    await _overflow_context(lab)
    for rounds in range(_MAX_LADDER_ROUNDS):
        top = shortened(
            min(wanted_tokens, lab.longest_prompt_tokens),
            until=lambda tokens: _affords(lab, _rungs(tokens)),
            floor=_PILOT_TOKENS,
            percent=10,
        )
        if rounds and top < lab.fit.longest_prompt_tokens / 2:
            return  # Short prompts would add little; later probes can use the time.
        for tokens in random.sample(_rungs(top), len(_RUNGS)):
            # A rung that nearly fits is worth a little of the next probe's time.
            if tokens <= lab.longest_prompt_tokens and _affords(lab, [tokens * 3 // 4]):
                await lab.send(Step.LADDER, lab.never_seen(tokens))
        if _is_fitted_well(lab):
            return
        if top <= _PILOT_TOKENS < lab.longest_prompt_tokens:
            raise ProbeStoppedError(OUT_OF_TIME)


async def _find_the_slope(lab: Lab, at_most: int) -> None:
    """Feel the way up until the prefill stands clear of the floor. The ladder is planned by it."""
    tokens = min(_PILOT_TOKENS, lab.longest_prompt_tokens)
    while True:
        await lab.send(Step.LADDER, lab.never_seen(tokens))
        if lab.fit.prefill_ms(tokens) > max(_CLEAR_NOISES * lab.samples.noise_ms, _CLEAR_MS):
            return
        tokens *= _PILOT_GROWTH
        if tokens > min(at_most, lab.longest_prompt_tokens) or not _affords(lab, [tokens]):
            return


def _is_fitted_well(lab: Lab) -> bool:
    fitted = fit_with_uncertainty(lab.samples.uncached())
    tokens = lab.reference.input_tokens
    allowed_ms = max(_ENOUGH_PRECISION * fitted.fit.prefill_ms(tokens), _ENOUGH_PRECISION_MS)
    return fitted.prefill_error_ms(tokens) < allowed_ms


def _rungs(top: int) -> list[int]:
    return [max(round(share * top), LEAST_PROMPT_TOKENS) for share in _RUNGS]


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
