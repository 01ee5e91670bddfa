"""The same requests, in turn, to the endpoint and to the server behind it."""

import os
import random
from dataclasses import dataclass, replace

from ttft.diagnose.probes.answer import read_buffering
from ttft.diagnose.probes.cache import read_cache
from ttft.diagnose.probes.hop import read_hop
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.errors import EndpointError, InputError
from ttft.net.client import Client
from ttft.net.contact import first_contact
from ttft.net.detect import Detected, detect, read_settings
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.net.exchange import Until
from ttft.record.run import NextHop, Side, Step
from ttft.runs.doctor.budget import (
    ProbeStoppedError,
    shortened,
)
from ttft.runs.doctor.cache import probe_cache
from ttft.runs.doctor.lab import Lab
from ttft.runs.doctor.prompts import Ask

_USUAL_ROUNDS = 4
_MAX_TINY_ROUNDS = 12
_NEEDED_ROUNDS = 3  # The fewest that can tell a cost from noise.
_LEAST_LONG_TOKENS = 256
_ANSWER_TOKENS = 16
_HINT = "For that hop, name a model with --behind-model, and a key with --behind-api-key-env."


@dataclass(frozen=True, slots=True)
class Behind:
    client: Client
    detected: Detected


def endpoint_behind(
    front: Endpoint, url: str, model: str | None, api_key_env: str | None
) -> Endpoint:
    """It gets none of the front's key, headers or secret fields."""
    options = front.options
    plain_fields = {
        name: value
        for name, value in options.extra_body.items()
        if front.redact(str(value)) == str(value)
    }
    behind = EndpointOptions(
        url,
        model=model,
        api_key_env=api_key_env,
        extra_body=plain_fields,
        ca_file=options.ca_file,
        timeouts=options.timeouts,
    )
    fronts_own = {"TTFT_API_KEY", options.api_key_env} - {api_key_env}
    return Endpoint(behind, {name: os.environ[name] for name in os.environ.keys() - fronts_own})


async def meet(client: Client, fronts_model: str) -> Behind:
    """Before any probe is sent, so that a wrong address costs no run."""
    try:
        try:
            return Behind(client, await detect(client))
        except InputError:  # It lists no model, or several.
            client.endpoint.options = replace(client.endpoint.options, model=fronts_model)
            return Behind(client, await detect(client))
    except EndpointError as error:
        raise EndpointError(f"--behind: {error} {_HINT}") from None


async def probe_hop(lab: Lab, behind: Behind) -> None:
    lab.budget.require(_NEEDED_ROUNDS * lab.cost_s())
    ask = lab.prompts.tiny()
    first = await first_contact(behind.client, behind.detected, ask.prompt)
    if first.failure:
        lab.warn(f"--behind: {first.failure.message} {_HINT}")
        raise ProbeStoppedError("the next hop refused its first request")
    await read_settings(behind.client, behind.detected)
    next_hop = lab.examination.next_hop = NextHop(
        url=behind.client.endpoint.address.public_url,
        model=behind.detected.dialect.model,
        server=behind.detected.facts,
        connect_ms=behind.client.quickest_connect_ms,
    )

    async def send_both(step: Step, tokens: int = 0) -> None:
        for side in random.sample(list(Side), len(Side)):
            await _send(
                lab,
                behind,
                step,
                side,
                lab.prompts.never_seen(tokens) if tokens else lab.prompts.tiny(),
            )

    for rounds in range(_MAX_TINY_ROUNDS):
        hop = read_hop(lab.samples, lab.fit, next_hop)
        is_settled = hop and (hop.on_tiny.is_decided or hop.on_tiny.error_ms < MIN_GAIN_MS / 2)
        if rounds >= _USUAL_ROUNDS and is_settled:
            break
        if rounds >= _NEEDED_ROUNDS and not lab.budget.affords(2 * lab.cost_s()):
            break
        await send_both(Step.HOP_TINY)
        if rounds == 0 and read_buffering(lab.samples, lab.reference).kind:
            await _send(lab, behind, Step.HOP_ANSWER, Side.BEHIND, lab.prompts.tiny(_ANSWER_TOKENS))

    tokens = shortened(
        lab.reference.input_tokens,
        until=lambda tokens: lab.affords_prompts(2 * _NEEDED_ROUNDS, tokens),
        floor=_LEAST_LONG_TOKENS,
    )
    for _ in range(_USUAL_ROUNDS):
        if lab.affords_prompts(2, tokens):
            await send_both(Step.HOP_LONG, tokens)


async def probe_cache_of_both(lab: Lab, behind: Behind) -> None:
    """Where repeats miss through the endpoint, see whether they hit behind it."""
    await probe_cache(lab)
    cache = read_cache(lab.samples, lab.fit, None)
    if lab.examination.next_hop and (cache.exists is False or cache.is_intermittent):
        lab.budget.require(2 * lab.cost_s(cache.input_tokens), 2 * cache.input_tokens)
        prefix = lab.prompts.new_prefix(cache.prefix_tokens)
        for step in (Step.WARM_UP, Step.HOP_REPEAT):
            ask = lab.prompts.on_prefix(
                prefix, cache.input_tokens, is_repeat=step is Step.HOP_REPEAT
            )
            await _send(lab, behind, step, Side.BEHIND, ask)


async def _send(lab: Lab, behind: Behind, step: Step, side: Side, ask: Ask) -> None:
    receiver = behind if side is Side.BEHIND else lab
    dialect = receiver.detected.dialect
    record = await lab.send_body(
        step,
        dialect,
        dialect.body(ask.prompt),
        tokens=lab.scale.tokens_of(ask.words) + ask.prompt.max_tokens,
        group=side,
        until=lab.until(ask) if step is Step.HOP_TINY else Until.END,
        client=receiver.client,
        planned=ask,
    )
    await lab.recover_from([record])
