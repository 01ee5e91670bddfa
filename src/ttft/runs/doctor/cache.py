"""The prefix-cache probe."""

from dataclasses import replace

from ttft.diagnose.fit import is_beyond
from ttft.diagnose.probes.answer import read_buffering, read_thinking
from ttft.diagnose.probes.cache import LEAST_TELLING_PREFIX_TOKENS, is_hit, read_cache
from ttft.diagnose.probes.samples import was_truncated
from ttft.net.exchange import Until
from ttft.record.record import FailureKind
from ttft.record.run import Step
from ttft.runs.doctor.budget import (
    OUT_OF_TIME,
    ProbeStoppedError,
    shortened,
)
from ttft.runs.doctor.lab import Lab
from ttft.runs.doctor.prompts import QUESTION, Ask, Prefix
from ttft.runs.doctor.single import repeat_spikes, settle_the_slope
from ttft.servers.known import UNKNOWN, server_named

_MIN_PREFIX_TOKENS = LEAST_TELLING_PREFIX_TOKENS
# Where prefill is so slow that no longer prompt fits, a hit shows on one this short.
_SLOW_PROMPT_TOKENS = 160
# Of the time left. The reference's own wait is the headline, so it may take the later probes'.
_REFERENCE_SHARE = 0.8
_LEAST_TELLING_PROMPT_TOKENS = 344  # Three quarters of it are the shortest telling prefix.
_NEXT_TURNS = 2
# Above the highest minimum that any provider sets for caching, which is 4,096.
_LONG_PREFIX_TOKENS = 4400
_OWN_TOKENS = 48
# A prefill this long shows whether it was spared. A prefix that costs more is not sent in bursts.
_TELLING_PROMPT_MS = 500
_TELLING_PREFIX_MS = 300
_COSTLY_PREFIX_S = 1.5
_MAX_MADE_PROMPT_TOKENS = 2000
_MAX_PREFIXES = 5
_CONVINCING_PREFIXES = 3
_CONVINCING_HITS = 2
# Enough for round-robin over this many replicas to come back to the first.
_MAX_REPEATS = 8
_BURST_SIZE = 4
_DEEP_ANSWER_TOKENS = 20
_MOST_SLOWING_AT_DEPTH = 4  # Of a token after a long prompt, against one after a tiny prompt.


async def probe_cache(lab: Lab) -> None:
    """Repeat prefixes of the reference's own shape where that fits, so that it is measured too."""
    while True:
        input_tokens, prefix_tokens = _shape(lab)
        limit_tokens = lab.longest_prompt_tokens
        has_hit = await _repeat_prefixes(lab, input_tokens, prefix_tokens)
        if lab.longest_prompt_tokens == limit_tokens:
            break  # Otherwise the prompt proved too long, and the next one is shorter.

    server = server_named(lab.detected.facts.kind)
    may_have_minimum = server.is_hosted or server is UNKNOWN
    long_tokens = _LONG_PREFIX_TOKENS + _OWN_TOKENS
    is_long_untried = prefix_tokens < _LONG_PREFIX_TOKENS and long_tokens <= limit_tokens
    is_hidden_by_noise = read_cache(lab.samples, lab.fit, None).exists is None
    if not has_hit and (may_have_minimum or is_hidden_by_noise) and is_long_untried:
        if server.is_hosted:
            lab.budget.require(2 * lab.cost_s(long_tokens), 2 * long_tokens)
        if server.is_hosted or lab.affords_prompts(2, long_tokens):
            prefix_tokens = _LONG_PREFIX_TOKENS
            has_hit = await _repeat_prefixes(lab, long_tokens, prefix_tokens)
    if not has_hit:
        await _grow_conversation(lab, input_tokens)
    await repeat_spikes(lab)
    await settle_the_slope(lab)
    await _measure_reference(lab, has_hit)
    if has_hit:
        if not may_have_minimum or lab.cost_s(prefix_tokens) > _COSTLY_PREFIX_S:
            telling_tokens = lab.tokens_costing(_TELLING_PREFIX_MS, prefix_tokens)
            prefix_tokens = min(max(telling_tokens, _MIN_PREFIX_TOKENS), prefix_tokens)
        await _burst_then_change(lab, prefix_tokens)


def _shape(lab: Lab) -> tuple[int, int]:
    """Input and prefix tokens."""
    reference = lab.reference
    wanted_tokens = reference.input_tokens
    # Where too little is shared for a hit to show, the prompt is made for the purpose.
    shares_enough = reference.shared_tokens >= max(_MIN_PREFIX_TOKENS, wanted_tokens // 4)
    if not shares_enough:
        telling_tokens = lab.tokens_costing(_TELLING_PROMPT_MS, _MAX_MADE_PROMPT_TOKENS)
        wanted_tokens = min(max(telling_tokens, 2 * _MIN_PREFIX_TOKENS), lab.longest_prompt_tokens)
    input_tokens = shortened(
        wanted_tokens,
        # Time for two misses, and tokens for two hits as well.
        until=lambda tokens: lab.budget.affords(2 * lab.cost_s(tokens), 4 * tokens),
        floor=2 * _MIN_PREFIX_TOKENS,
    )
    if input_tokens < wanted_tokens and _affords_reference(lab):
        input_tokens = min(input_tokens, _LEAST_TELLING_PROMPT_TOKENS)  # Leave the time to that.
    if not server_named(lab.detected.facts.kind).is_hosted:
        input_tokens = shortened(
            input_tokens,
            until=lambda tokens: (
                2 * lab.cost_s(tokens) < _REFERENCE_SHARE * lab.budget.total_left_s
            ),
            floor=_SLOW_PROMPT_TOKENS,
        )
    lab.budget.require(lab.cost_s(input_tokens) + lab.cost_s(input_tokens // 4), 2 * input_tokens)
    if shares_enough and input_tokens == wanted_tokens:
        return input_tokens, reference.shared_tokens
    return input_tokens, input_tokens * 3 // 4


def _affords_reference(lab: Lab, is_cached: bool = True) -> bool:
    """One miss, and then the request to time. Its user's own requests show more, if it has any."""
    reference = lab.reference
    miss_s = lab.cost_s(reference.input_tokens)
    repeat_s = lab.cost_s(reference.input_tokens, reference.shared_tokens) if is_cached else 0.0
    fits = miss_s + repeat_s < _REFERENCE_SHARE * lab.budget.total_left_s
    is_wanted = reference.concurrency == 1 and not lab.samples.of(Step.OWN)
    return is_wanted and fits and 2 * reference.input_tokens < lab.budget.tokens_left


async def _measure_reference(lab: Lab, has_hit: bool) -> None:
    """Where its wait would otherwise be extrapolated."""
    reference = lab.reference
    is_cached = has_hit and reference.shared_tokens >= _MIN_PREFIX_TOKENS
    if not is_beyond(lab.fit, reference.input_tokens) or not _affords_reference(lab, is_cached):
        return
    if not is_cached:
        await lab.send(Step.LADDER, lab.prompts.never_seen(reference.input_tokens))
        return
    prefix = lab.prompts.new_prefix(reference.shared_tokens)
    for step in (Step.CACHE_PRIME, Step.CACHE_REPEAT):
        is_repeat = step is Step.CACHE_REPEAT
        await lab.send(step, lab.prompts.on_prefix(prefix, reference.input_tokens, is_repeat))


async def _grow_conversation(lab: Lab, input_tokens: int) -> None:
    """A model whose state can't be wound back serves only a prompt that extends the last."""
    if read_cache(lab.samples, lab.fit, None).exists is not False:
        return
    input_tokens = shortened(
        min(input_tokens, lab.longest_prompt_tokens * 3 // 4),
        until=lambda tokens: lab.affords_prompts(2, tokens),
        floor=2 * _MIN_PREFIX_TOKENS,
    )
    if (
        2 * lab.cost_s(input_tokens) > lab.budget.total_left_s / 2
        or 3 * input_tokens > lab.budget.tokens_left
    ):
        return
    answer: list[str] = []
    prefix = lab.prompts.new_prefix(input_tokens * 3 // 4)
    ask = lab.prompts.on_prefix(prefix, input_tokens, is_repeat=False)
    record = await lab.send(Step.CACHE_PRIME, ask, until=Until.END, answer=answer)
    for _ in range(_NEXT_TURNS):
        if not record.ok:
            return
        history = (*ask.prompt.history, ask.prompt.user, "".join(answer) or "Yes.")
        prompt = replace(ask.prompt, history=history, user=QUESTION)
        ask, answer = replace(ask, prompt=prompt, cached_tokens=prefix.tokens), []
        record = await lab.send(Step.CACHE_NEXT_TURN, ask, until=Until.END, answer=answer)
        if not is_hit(record, lab.samples, lab.fit):
            return


async def _repeat_prefixes(lab: Lab, input_tokens: int, prefix_tokens: int) -> bool:
    """Whether any repeat hit. Mixed results earn more prefixes, to tell routing from luck."""
    outcomes: list[bool | None] = []
    for count in range(_MAX_PREFIXES):
        # Another prefix is three requests, of which one should be a quick hit.
        if count and not lab.budget.affords(2.5 * lab.cost_s(input_tokens), 3 * input_tokens):
            break
        prefix = lab.prompts.new_prefix(prefix_tokens)
        prime = await lab.send(
            Step.CACHE_PRIME, lab.prompts.on_prefix(prefix, input_tokens, is_repeat=False)
        )
        if was_truncated(prime) or (prime.failure and prime.failure.kind is FailureKind.TOO_LONG):
            break
        if prime.ok:
            outcomes += await _repeat(lab, prefix, input_tokens)
        always_hits = count + 1 >= _CONVINCING_PREFIXES and False not in outcomes
        if outcomes and (always_hits or True not in outcomes):
            break
    return True in outcomes


async def _repeat(lab: Lab, prefix: Prefix, input_tokens: int) -> list[bool | None]:
    outcomes: list[bool | None] = []
    cost_s = 0.0
    for count in range(_MAX_REPEATS):
        # Past a few misses, leave half of what remains for a longer prefix.
        reserve = 2 if count >= _MAX_REPEATS // 2 else 1
        if count and not lab.budget.affords(reserve * cost_s, 2 * reserve * input_tokens):
            break
        ask = lab.prompts.on_prefix(prefix, input_tokens, is_repeat=True)
        record = await lab.send(Step.CACHE_REPEAT, ask)
        if record.ok:
            outcomes.append(is_hit(record, lab.samples, lab.fit))
            cost_s = (record.e2e_ms or 0.0) / 1000
        if outcomes.count(True) >= _CONVINCING_HITS:
            break
    if outcomes and _wants_pace_at_depth(lab) and not lab.samples.of(Step.DEEP_ANSWER):
        await _answer_at_depth(lab, ask, 0.0 if outcomes[-1] else cost_s)
    return outcomes


def _wants_pace_at_depth(lab: Lab) -> bool:
    """A simulation needs it. Where tokens are billed, only findings that wait on decoding do."""
    if not server_named(lab.detected.facts.kind).is_hosted:
        return True
    samples, reference = lab.samples, lab.reference
    is_held = read_buffering(samples, reference).held.is_significant
    return is_held or read_thinking(samples).delay.is_significant or reference.concurrency > 1


async def _answer_at_depth(lab: Lab, ask: Ask, prefill_s: float) -> None:
    """The last prompt again, for the pace of tokens after a long prompt."""
    cost_s = prefill_s + lab.cost_s(output_tokens=_MOST_SLOWING_AT_DEPTH * _DEEP_ANSWER_TOKENS)
    if lab.budget.affords(cost_s / 2, lab.scale.tokens_of(ask.words)):
        ask = replace(ask, prompt=replace(ask.prompt, max_tokens=_DEEP_ANSWER_TOKENS))
        await lab.send(Step.DEEP_ANSWER, ask, within_s=2 * cost_s)


async def _burst_then_change(lab: Lab, prefix_tokens: int) -> None:
    input_tokens = min(prefix_tokens + _OWN_TOKENS, lab.longest_prompt_tokens)
    size = min(_BURST_SIZE, lab.max_in_flight)
    while size > 2 and not lab.affords_prompts(size + 1, input_tokens):
        size -= 1
    if not lab.budget.affords(2 * lab.cost_s(input_tokens), 3 * input_tokens):
        raise ProbeStoppedError(f"the burst and the early change: {OUT_OF_TIME}")
    prefix = lab.prompts.new_prefix(prefix_tokens)
    asks = [lab.prompts.on_prefix(prefix, input_tokens, is_repeat=size > 1) for _ in range(size)]
    await lab.burst(Step.CACHE_BURST if size > 1 else Step.CACHE_PRIME, asks)
    words = prefix.text.split(" ")
    words[2] = "today"
    changed = replace(prefix, text=" ".join(words))
    await lab.send(
        Step.CACHE_EARLY_CHANGE, lab.prompts.on_prefix(changed, input_tokens, is_repeat=True)
    )
