"""A prefix that was sent before is computed again, as nothing caches it."""

import statistics
from collections.abc import Iterator

from ttft.diagnose.causes import long_prompt, unstable_prefix
from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.fleet import Differs, Fleet
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.prompts.changes import Why
from ttft.diagnose.prompts.replay import Fault, Replay
from ttft.diagnose.traffic import mend_offers
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.effects import Distinction
from ttft.diagnose.traffic.misses import Miss
from ttft.servers.remedy import Advice, Lever, Remedy, RequestField
from ttft.servers.server import Server
from ttft.units import duration

_KEEP_THINKING = Advice(
    "Use a chat template that keeps old thinking, and have the client send it back; or turn "
    "thinking off."
)
RULE_OUT_OFF = Advice("To rule out a cache that is simply off, run `ttft doctor`.")
_WARM_IT = Advice(
    "The cache works, so send a prefix once before users need it, and keep it cached."
)
_OFFERS = {
    Miss.THINKING_DROPPED: mend_offers.for_dropped_thinking,
    Miss.NO_BREAKPOINT: mend_offers.for_no_breakpoint,
}
_FAULTS = {
    Why.TOO_SHORT: Fault(
        "The shared prefix is under the provider's minimum of {minimum:,} tokens",
        "Move more that is stable, such as examples or tools, into the prefix.",
        least_share=0.4,
    ),
    Why.NO_BREAKPOINT: Fault(
        "A prefix repeats, but no {marker} asks for it to be cached",
        "Put {marker} on this block, the last that repeats.",
        least_share=0.1,
    ),
    Why.MISPLACED_BREAKPOINT: Fault(
        "A prefix repeats, but {marker} is not at its end",
        "Put {marker} on the last block that repeats, and keep changing text out of that block.",
        least_share=0.3,
    ),
}


def _remedies(server: Server, model: str | None = None) -> list[Remedy]:
    return remedies_for(
        server,
        Lever.PREFIX_CACHE,
        own="Turn on the server's prefix cache, and keep what repeats at the start of the prompt.",
        hosted="Choose a model with prompt caching, and opt in if the provider asks.",
        model=model or "",
    )


def _in_probes(price: Price) -> Iterator[Claim]:
    seen, cache = price.seen, price.seen.cache
    if cache.exists is not False:
        return
    text = (
        f"A prompt that repeated a prefix of {cache.prefix_tokens:,} tokens took "
        f"{duration(statistics.median(cache.misses_ms))}"
    )
    text += (
        f", and an all-new one took {duration(cache.never_seen_ms)}."
        if cache.never_seen_ms
        else "."
    )
    if seen.hop and seen.hop.caches:
        text += " Sent straight to the next hop, such a prompt did hit the cache."
        advice = Advice(
            "In this hop, look for text that it puts before the prompt, cache fields that it "
            "drops, or requests that it spreads over replicas."
        )
        yield price.missed_prefix.claim(text, [advice], why="gateway")
    elif cache.next_turn_hit_ms is not None:
        text += (
            f" A growing conversation does hit ({duration(cache.next_turn_hit_ms)}), so the cache "
            "is on, but serves only a prompt that extends an earlier one. That is so of hybrid, "
            "recurrent and sliding-window models, whose state can't be wound back."
        )
        remedies = remedies_for(
            seen.server,
            Lever.CHECKPOINTS,
            facts=seen.facts,
            own="Have the server keep context checkpoints, or use a model with full attention.",
            hosted="Mark the end of the shared prefix for caching, or choose another model.",
        )
        yield price.missed_prefix.claim(text, remedies, why="no-rewind")
    else:
        yield price.missed_prefix.claim(
            text, _remedies(price.seen.server, price.seen.info.model), why="off"
        )


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    server = traffic.server
    model = traffic.table.labels("model").commonest() or ""
    remedies = _remedies(server, model)
    rules = server.cache_rules(model, {})
    advice = "Have the server keep checkpoints of its state, or use a model with full attention."
    checkpoints = remedies_for(server, Lever.CHECKPOINTS, own=advice)
    if not traffic.table.flag("extends").any():  # Nothing shows whether a growing prompt would hit.
        remedies = [*remedies, *server.remedies(Lever.CHECKPOINTS)]
    kinds: dict[Miss, tuple[str, str, list[Remedy]]] = {
        Miss.NO_CACHE: (
            "off",
            "No request hit the cache, so the prefix cache is off, or this model can't use it.",
            remedies,
        ),
        Miss.TURNED_OFF: (
            "off",
            "The requests themselves turn the cache off.",
            [RequestField("cache_prompt", None)],
        ),
        Miss.NO_REWIND: (
            "no-rewind",
            "The cache helps a prompt that continues an earlier one, but not one that only shares "
            "its opening: this model can't go back to the middle of a cached prompt.",
            checkpoints,
        ),
        Miss.THINKING_DROPPED: (
            "thinking-dropped",
            "The prompts don't change, but the model thinks. Most likely its chat template drops "
            "old thinking, so no turn continues what was cached, and this model can't reuse only a "
            "part of that.",
            [_KEEP_THINKING, *checkpoints, RULE_OUT_OFF],
        ),
        Miss.NO_BREAKPOINT: (
            Why.NO_BREAKPOINT,
            f"They set no {rules.marker}, and this provider caches only where asked.",
            [Advice(f"Put {rules.marker} on the last block that repeats.")],
        ),
        Miss.UNDER_MINIMUM: (
            Why.TOO_SHORT,
            f"That is under the provider's minimum of {rules.min_tokens:,} tokens.",
            [Advice(_FAULTS[Why.TOO_SHORT].advice)],
        ),
    }
    for kind, (why, reason, own_remedies) in kinds.items():
        if met := traffic.misses(kind):
            offers = _OFFERS[kind](traffic, met) if kind in _OFFERS else []
            yield met.claim(f"{met.sentence} {reason}", [*own_remedies, *offers], why=why)
    if met_cold := traffic.affected_by(
        traffic.gathered(lambda at: at.effect_ms(Distinction.UNCACHED))
    ):
        text = (
            f"The file marks {met_cold.who.lower()} as uncached. They typically take "
            f"{met_cold.usual} longer than cached ones of the same length."
        )
        yield met_cold.claim(
            text,
            [_WARM_IT, unstable_prefix.KEEP_STABLE],
            why="uncached",
            summary="Many requests miss the cache",
        )
    if traffic.idle_cache_tokens == 0:
        yield Claim(traffic.describe_idle_cache(), remedies, needs=long_prompt.CAUSE.name)


def _in_metrics(fleet: Fleet) -> Iterator[Claim]:
    outlier = fleet.outlier_in(Differs.CACHE)
    if outlier and not outlier.own.hit_share:
        yield outlier.claim(fleet.describe_outliers_cache(outlier), _remedies(fleet.server))
    if fleet.misses_cache and not fleet.usual.hit_share:
        yield Claim(fleet.describe_cache(), _remedies(fleet.server))


def _in_prompts(replay: Replay) -> Iterator[Claim]:
    for claim in replay.claims(_FAULTS):
        if claim.why == Why.TOO_SHORT:  # One that a change cuts short is not too short in itself.
            claim.unless = [unstable_prefix.CAUSE.name]
        yield claim


CAUSE = Cause(
    "no-prefix-cache",
    _in_probes,
    _in_traffic,
    _in_metrics,
    _in_prompts,
    is_waste=True,
    summary="The server reads repeated text again instead of caching it",
)
