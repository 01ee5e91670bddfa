"""The hardware is slow for the model. What another would save depends on which."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ttft.diagnose.causes import cpu_offload, gateway, long_prompt
from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.fleet import Fleet
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.thresholds import (
    SLOW_TOKENS_PER_S,
)
from ttft.diagnose.traffic.at_server import AtServer
from ttft.diagnose.traffic.books import Traffic
from ttft.record.run import ServerFacts
from ttft.record.stats import Floats
from ttft.servers.remedy import Lever, Remedy
from ttft.servers.server import Server
from ttft.units import duration


def _remedies(server: Server, facts: ServerFacts | None = None) -> list[Remedy]:
    return remedies_for(
        server,
        Lever.FASTER_PREFILL,
        own="Use a smaller model or faster hardware.",
        hosted="Choose a smaller or faster model.",
        facts=facts,
    )


def _in_probes(price: Price) -> Iterator[Claim]:
    seen = price.seen
    rate, _ = seen.prefill_rate() or (None, None)
    if rate and rate < SLOW_TOKENS_PER_S and price.prefill_ms > seen.reference.target_ms / 2:
        device = ", all on the CPU" if seen.facts.gpu_share == 0 else ""
        text = (
            f"The server reads a new prompt of {seen.rate_tokens:,} tokens at {rate:,.0f} tokens a "
            f"second{device}."
        )
        unless = [cpu_offload.CAUSE.name]
        if seen.hop and seen.hop.grows_with_length:  # Some of that slope is not the model's.
            unless.append(gateway.CAUSE.name)
        yield replace(
            price.by_alternatives(text, _remedies(seen.server, seen.facts)), unless=unless
        )


def _is_slow(at: AtServer) -> bool:
    """By its rate; or, where no tokens are counted, by nothing but its own report."""
    if not at.visits.tokens.any():
        return at.visits.tells_prefill
    return at.prompts.is_priced and at.prompts.usual_token_ms > 1000 / SLOW_TOKENS_PER_S


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    allowed_ms, remedies = traffic.target_ms / 2, _remedies(traffic.server)

    def excess_ms(at: AtServer) -> Floats | float:
        """A faster server speeds all prompts alike, until the typical one is quick enough."""
        prompts = at.prompts
        if at.visits.tells_prefill and prompts.is_priced:
            others = prompts.missed + prompts.stranded + prompts.attached
            needed_ms = at.time.prefill_ms - others * prompts.token_ms
        elif _is_slow(at):
            needed_ms = prompts.new * prompts.token_ms
        else:
            return 0.0
        return needed_ms * max(1 - allowed_ms / max(float(np.median(needed_ms)), 1e-9), 0)

    if traffic.hides_decoding:
        return
    token_ms = traffic.busiest.prompts.usual_token_ms
    rate = f"The server reads about {1000 / token_ms:,.0f} tokens a second." if token_ms else ""
    if met := traffic.affected_by(traffic.gathered(excess_ms)):
        typical_ms = float(np.median(met.costs_ms)) + allowed_ms
        text = (
            f"{rate} A typical request's new tokens take {duration(typical_ms)}. The saving "
            f"assumes a server {typical_ms / allowed_ms:,.1f} times as fast."
        )
        yield replace(met.claim(text.strip(), remedies), contest=long_prompt.CONTEST)
    if rate and _is_slow(traffic.busiest):
        yield Claim(rate, remedies, needs=long_prompt.CAUSE.name)


def _in_metrics(fleet: Fleet) -> Iterator[Claim]:
    if fleet.shows_slow_hardware:
        usual = fleet.usual
        text = (
            f"Prefill takes {duration(usual.prefill_ms or 0.0)} for {usual.uncached_tokens:,} "
            "uncached tokens, by the server's own figures, with little else running. The gain is "
            "that of a prefill in half the target."
        )
        gain_ms = fleet.usual_share * ((usual.prefill_ms or 0.0) - fleet.target_ms / 2)
        yield Claim(text, _remedies(fleet.server), gain_ms=gain_ms)


CAUSE = Cause(
    "slow-prefill",
    _in_probes,
    _in_traffic,
    _in_metrics,
    summary="The server is slow at reading prompts",
)
