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
from ttft.diagnose.traffic.books import Traffic
from ttft.servers.remedy import Lever, Remedy
from ttft.servers.server import Server
from ttft.units import duration

_FAULTS = {
    Why.TOO_SHORT: Fault(
        "The shared prefix is under the provider's minimum of {minimum:,} tokens",
        "Move more that is stable, such as examples or tools, into the prefix.",
        least_share=0.4,
    ),
    Why.EXPIRED: Fault(
        "A prefix comes again after its {minutes:g} minutes of retention have passed",
        "{longer} Or refresh it with a small request before it expires.",
        least_share=0.1,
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


def _remedies(server: Server) -> list[Remedy]:
    return remedies_for(
        server,
        Lever.PREFIX_CACHE,
        own="Turn on the server's prefix cache, and keep what repeats at the start of the prompt.",
        hosted="Choose a model with prompt caching, and opt in if the provider asks.",
    )


def _in_probes(price: Price) -> Iterator[Claim]:
    cache = price.seen.cache
    if cache.exists is False:
        text = (
            f"A prompt that repeated a prefix of {cache.prefix_tokens:,} tokens took "
            f"{duration(statistics.median(cache.misses_ms))}"
        )
        text += f", a new one {duration(cache.never_seen_ms)}." if cache.never_seen_ms else "."
        yield price.missed_prefix.claim(text, _remedies(price.seen.server))


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    remedies = _remedies(traffic.server)
    costs_ms = traffic.gathered(lambda at: 0 if at.prompts.hit_share else at.prompts.missed_ms)
    if met := traffic.affected_by(costs_ms):
        yield met.claim(traffic.describe_misses(met), [*remedies, unstable_prefix.KEEP_STABLE])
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


CAUSE = Cause("no-prefix-cache", _in_probes, _in_traffic, _in_metrics, _in_prompts, is_waste=True)
