"""Probes that send one request at a time: the floor, a longer answer, and prompt length."""

import contextlib
import random

from ttft.diagnose.fit import Fitted, fit_with_uncertainty
from ttft.diagnose.probes.cache import is_hit
from ttft.diagnose.probes.evidence import prefill_rate
from ttft.diagnose.probes.floor import is_material
from ttft.diagnose.probes.route import read_route
from ttft.diagnose.probes.samples import CLUMP_TOKENS, Timing, came_at_once, first_clump_tokens
from ttft.net.dial import FailureError
from ttft.net.exchange import Until
from ttft.record.record import Record
from ttft.record.run import Step
from ttft.runs.doctor.budget import (
    OUT_OF_TIME,
    ProbeStoppedError,
    shortened,
)
from ttft.runs.doctor.lab import ANSWER_TOKENS, LEAST_PROMPT_TOKENS, THINKING_TOKENS, Lab
from ttft.servers.known import server_named
from ttft.servers.prometheus import read_page

_FLOOR_TURNS = 13
_NEEDED_FLOOR_TURNS = 2  # One on a new connection and one on an open one, whatever they cost.
_FRESH_EVERY = 3
_MORE_PAIRS = 20  # Of a new and an open connection, while noise may hide a difference.
_SPARE_SHARE = 0.2
_ROUND_TRIPS = 5
_BUSY_STATUSES = (429, 503)

_SHORT_ANSWER_TOKENS = 12
_TOKENS_A_TINY_PROMPT = 4  # Before any is timed: how many are decoded in the time of one, at least.
_LEAST_PATIENCE_S = 2
_OVERRUN = 3  # An answer may take this many times the probe's share, as a cut one tells nothing.
_HELD_ANSWER_SHARE = 0.4

_PILOT_TOKENS = 160
_PILOT_GROWTH = 4
_LEAST_TOP_TOKENS = 4000  # Long enough for the cost of attention to show.
# A prefill stands clear of the floor once it is this long, and this many times the noise.
_CLEAR_MS = 100
_CLEAR_NOISES = 5
_RUNGS = (0.06, 0.125, 0.25, 0.4, 0.6, 1.0)  # As shares of the longest.
_MAX_LADDER_ROUNDS = 8
_ROUGH_RESAMPLES = 50  # While probes run, the fit's own time comes out of the budget.
_ENOUGH_PRECISION = 0.03
_ENOUGH_PRECISION_MS = 2


async def probe_connection(lab: Lab) -> None:
    lab.budget.require(0)
    await lab.send(Step.FLOOR, lab.prompts.tiny())
    if idle := lab.client.idle.still_open():
        lab.examination.detour = idle[-1].connection.detour
    await _time_round_trips(lab)
    metrics_before = await _count_others(lab)
    sent_before = len(lab.records)
    for turn in range(_FLOOR_TURNS):
        # The later half give way to the two requests below.
        requests = 1 if turn < _FLOOR_TURNS // 2 else 3
        if not lab.budget.affords(requests * lab.cost_s()):
            if turn >= _NEEDED_FLOOR_TURNS:
                break
            lab.budget.require(lab.cost_s())
        await lab.send(
            Step.FLOOR if turn % _FRESH_EVERY else Step.FRESH_CONNECTION, lab.prompts.tiny()
        )
    if metrics_before:
        await _time_the_engine(lab, metrics_before, len(lab.records) - sent_before)
    if _may_differ(lab):  # That could be the whole finding, so it is worth more than the share.
        lab.budget.probe_deadline += _SPARE_SHARE * lab.budget.total_left_s
    for _ in range(_MORE_PAIRS):
        if not (_may_differ(lab) and lab.budget.affords(2 * lab.cost_s())):
            break
        await lab.send(Step.FRESH_CONNECTION, lab.prompts.tiny())
        await lab.send(Step.FLOOR, lab.prompts.tiny())
    # A template may fill in a system prompt of its own, which the second of these finds cached,
    # and so costs half as much.
    if lab.samples.tiny[-1].cached_tokens is not None and lab.budget.affords(1.5 * lab.cost_s()):
        for _ in range(2):
            await lab.send(Step.NO_SYSTEM_PROMPT, lab.prompts.without_system_prompt())


def _may_differ(lab: Lab) -> bool:
    """Whether new and open connections look apart, though noise may explain it."""
    if lab.is_crawling:
        return False
    route = read_route(lab.samples, lab.examination)
    gap = max(route.fresh_extra, route.reused_extra)
    return not gap.is_decided and is_material(Timing(gap.ms), lab.reference.target_ms)


async def _time_round_trips(lab: Lab) -> None:
    for _ in range(_ROUND_TRIPS):
        await lab.client.preconnect(1)
        if (page := await lab.empty_page(lab.client)) is None:
            return
        lab.examination.round_trips_ms.append(round(page.round_trip_ms, 3))
        # One more must leave room for the turns that the floor needs.
        room_s = (1 + _NEEDED_FLOOR_TURNS) * page.round_trip_ms / 1000
        if page.status in _BUSY_STATUSES or not lab.budget.affords(room_s):
            return


async def _read_metrics(lab: Lab) -> dict[str, float]:
    if "running" in server_named(lab.detected.facts.kind).series:
        with contextlib.suppress(FailureError):
            page = await lab.client.get(lab.client.endpoint.address.root_path("/metrics"))
            return read_page(page.body) if page.status == 200 else {}
    return {}


async def _count_others(lab: Lab) -> dict[str, float]:
    """Read a known server's metrics while nothing of ours is in flight, and return them."""
    metrics = await _read_metrics(lab)
    if "running" in metrics:
        lab.examination.others_in_flight.append(metrics["running"] + metrics.get("waiting", 0))
    return metrics


async def _time_the_engine(lab: Lab, before: dict[str, float], sent: int) -> None:
    """Its means are those of our tiny prompts only if it counted no more than we sent."""
    after = await _read_metrics(lab)
    grown = {name: after[name] - before[name] for name in after.keys() & before.keys()}
    parts = ("queue", "prefill")
    if all(0 < grown.get(f"{part}_count", 0) <= sent and f"{part}_sum" in grown for part in parts):
        mean_s = sum(grown[f"{part}_sum"] / grown[f"{part}_count"] for part in parts)
        lab.examination.engine_ms = round(1000 * mean_s, 3)


async def probe_answer(lab: Lab) -> None:
    def patience_s() -> float:
        return max(lab.budget.time_left_s, _LEAST_PATIENCE_S)

    await _count_others(lab)
    tokens = ANSWER_TOKENS
    if lab.cost_s() * tokens / _TOKENS_A_TINY_PROMPT > _OVERRUN * patience_s():
        tokens = _SHORT_ANSWER_TOKENS
    lab.budget.require(lab.cost_s(output_tokens=tokens // 2))
    record = await lab.send(Step.ANSWER, lab.prompts.tiny(tokens), within_s=_OVERRUN * patience_s())
    if not record.ok:
        record = await lab.send(Step.ANSWER, lab.prompts.tiny(tokens), within_s=patience_s())
    has_thought = record.reasoning_events or record.reasoning_tokens
    if record.ok and has_thought and record.ttfv_ms is None:
        # It thought until the cap. Hidden thinking is counted only at the end of the answer.
        until = Until.FIRST_VISIBLE if record.reasoning_events else Until.END
        ask = lab.prompts.tiny(THINKING_TOKENS)
        record = await lab.send(Step.ANSWER, ask, until=until, within_s=_OVERRUN * patience_s())
        if record.ttfv_ms is None:
            raise ProbeStoppedError("the model was still thinking when its time ran out")
    elif record.ok and first_clump_tokens(record) >= CLUMP_TOKENS:
        await _follow_up_clump(lab, record)
    else:
        for _ in range(2):
            if lab.budget.affords((record.e2e_ms or 0.0) / 1000):
                await lab.send(Step.ANSWER, lab.prompts.tiny(tokens))


async def _follow_up_clump(lab: Lab, record: Record) -> None:
    """Try without compression, then with an answer long enough to fill a buffer."""
    if record.compressed:
        await lab.send(Step.ANSWER_UNCOMPRESSED, lab.prompts.tiny(ANSWER_TOKENS), accept_gzip=False)
    # If all came at once, only an answer of the reference's length shows what that will wait.
    # It is the headline, and worth a share of all the time that is left.
    spare_s = lab.budget.time_left_s
    if came_at_once(record):
        spare_s = max(spare_s, _HELD_ANSWER_SHARE * lab.budget.total_left_s)
    tokens = shortened(
        min(lab.reference.output_tokens, THINKING_TOKENS),
        until=lambda tokens: (
            lab.cost_s(output_tokens=tokens) <= spare_s and tokens < lab.budget.tokens_left
        ),
        floor=ANSWER_TOKENS,
        percent=10,
    )
    ask_tokens = max(tokens, ANSWER_TOKENS)
    await lab.send(
        Step.ANSWER, lab.prompts.tiny(ask_tokens), within_s=_OVERRUN * spare_s + _LEAST_PATIENCE_S
    )
    if lab.budget.affords(lab.cost_s(output_tokens=ask_tokens), ask_tokens):
        await lab.send(Step.ANSWER, lab.prompts.tiny(ask_tokens))


async def probe_prompt_length(lab: Lab) -> None:
    lab.budget.require(lab.cost_s())
    await _count_others(lab)
    wanted_tokens = max(2 * lab.examination.reference.input_tokens, _LEAST_TOP_TOKENS)
    if lab.is_crawling and await _hits_at_once(lab):
        # The cache is known. Prompts too short to show the slope would only waste the rest.
        await _find_the_slope(lab, wanted_tokens)
        await _overflow_context(lab)
        await settle_the_slope(lab)
        return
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
                await lab.send(Step.LADDER, lab.prompts.never_seen(tokens))
        await repeat_spikes(lab)
        if _is_fitted_well(lab):
            return
        if top <= _PILOT_TOKENS < lab.longest_prompt_tokens:
            raise ProbeStoppedError(OUT_OF_TIME)


async def repeat_spikes(lab: Lab) -> None:
    """The same length in fresh text tells a slow first time from a slow length."""
    for tokens, wait_ms in lab.samples.spikes.worth_repeating():
        if (
            wait_ms / 1000 < _SPARE_SHARE * lab.budget.total_left_s
            and tokens < lab.budget.probe_tokens_left
        ):
            await lab.send(Step.LADDER, lab.prompts.never_seen(tokens))


async def _hits_at_once(lab: Lab) -> bool:
    """One short prompt and its repeat, which show the slope and the cache for the price of one."""
    tokens = min(_PILOT_TOKENS, lab.longest_prompt_tokens)
    prefix = lab.prompts.new_prefix(tokens * 3 // 4)
    await lab.send(Step.CACHE_PRIME, lab.prompts.on_prefix(prefix, tokens, is_repeat=False))
    repeat = await lab.send(
        Step.CACHE_REPEAT, lab.prompts.on_prefix(prefix, tokens, is_repeat=True)
    )
    return repeat.ok and bool(is_hit(repeat, lab.samples, lab.fit))


async def settle_the_slope(lab: Lab) -> None:
    """If noise still hides a prefill that looks slow, that matters more than the later probes."""
    for _ in range(_MAX_LADDER_ROUNDS):
        tokens = min(lab.fit.longest_prompt_tokens, lab.reference.input_tokens)
        if lab.fit.prefill_ms(tokens) < lab.reference.target_ms / 2:
            return
        if prefill_rate(_rough_fit(lab), lab.reference):
            return
        tokens = shortened(
            tokens, lambda n: 2 * lab.cost_s(n) < lab.budget.total_left_s, _PILOT_TOKENS
        )
        if lab.cost_s(tokens) > lab.budget.total_left_s or tokens > lab.budget.tokens_left:
            return
        await lab.send(Step.LADDER, lab.prompts.never_seen(tokens))


async def _find_the_slope(lab: Lab, at_most: int) -> None:
    """Feel the way up until the prefill stands clear of the floor. The ladder is planned by it."""
    tokens = min(_PILOT_TOKENS, lab.longest_prompt_tokens)
    while True:
        await lab.send(Step.LADDER, lab.prompts.never_seen(tokens))
        await repeat_spikes(lab)
        if lab.fit.prefill_ms(tokens) > max(_CLEAR_NOISES * lab.samples.noise_ms, _CLEAR_MS):
            return
        tokens *= _PILOT_GROWTH
        if tokens > min(at_most, lab.longest_prompt_tokens) or not _affords(lab, [tokens]):
            return


def _rough_fit(lab: Lab) -> Fitted:
    return fit_with_uncertainty(lab.samples.uncached(), resamples=_ROUGH_RESAMPLES)


def _is_fitted_well(lab: Lab) -> bool:
    fitted = _rough_fit(lab)
    tokens = lab.reference.input_tokens
    allowed_ms = max(_ENOUGH_PRECISION * fitted.fit.prefill_ms(tokens), _ENOUGH_PRECISION_MS)
    return fitted.prefill_error_ms(tokens) < allowed_ms


def _rungs(top: int) -> list[int]:
    return [max(round(share * top), LEAST_PROMPT_TOKENS) for share in _RUNGS]


def _affords(lab: Lab, lengths: list[int]) -> bool:
    return lab.budget.affords(sum(map(lab.cost_s, lengths)), sum(lengths))


async def _overflow_context(lab: Lab) -> None:
    """Where the reference exceeds the stated context, see whether it is refused or silently cut."""
    context_tokens = lab.detected.facts.context_tokens
    asked_tokens = lab.examination.reference.input_tokens
    if context_tokens and asked_tokens > context_tokens:
        tokens = min(asked_tokens, 2 * context_tokens)
        if lab.budget.affords(lab.cost_s(context_tokens), tokens):
            await lab.send(Step.LADDER, lab.prompts.never_seen(tokens))
