"""The cache had the prefix and lost it: to other requests, or to time."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.causes.no_prefix_cache import RULE_OUT_OFF
from ttft.diagnose.finding import Claim
from ttft.diagnose.prompts.changes import Why
from ttft.diagnose.prompts.replay import Fault
from ttft.diagnose.traffic import mend_offers
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.misses import MOST_SLOTS, Miss
from ttft.servers.remedy import Advice, Lever
from ttft.units import counted, duration

_FAULTS = {
    Why.EXPIRED: Fault(
        "A prefix is sent again only after the cache has dropped it, in {minutes:g} minutes",
        "{longer} Or refresh it with a small request before it expires.",
        least_share=0.1,
    ),
}


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if met := traffic.misses(Miss.EVICTED):
        between = round(met.median_of(traffic.neighbours.others_between))
        text = (
            f"{met.sentence} Typically {counted(between, 'other request')} ran between two turns "
            "and pushed the prompt out of the cache. The usual culprits are side requests, as for "
            "titles, or another conversation."
        )
        remedies = remedies_for(
            traffic.server,
            Lever.CACHE_CAPACITY,
            min(between + 1, MOST_SLOTS),
            own="Give the server more slots or more memory for its cache, or send side requests to "
            "another model or server.",
            hosted="Send a cache key for each conversation, if the API takes one.",
            model=traffic.table.labels("model").commonest() or "",
        )
        if traffic.client:
            remedies = [*remedies, *traffic.client.side_request_remedies]
        shows_cache = traffic.gathered(lambda at: at.cache.cached).any()
        if not (shows_cache or traffic.server.caches_by_slot):
            text += " As none of them came straight after its last turn, the cache may also be off."
            remedies = [*remedies, RULE_OUT_OFF]
        yield met.claim(
            text,
            [*remedies, *mend_offers.for_eviction(traffic, met)],
            why="evicted",
            summary="Other requests push conversations out of the cache",
        )
    if met := traffic.misses(Miss.EXPIRED):
        text = (
            f"{met.sentence} They follow a pause of about "
            f"{duration(1000 * met.median('shared_age_s'))}, and by then the cache has expired."
        )
        rules = traffic.server.cache_rules(met.table.labels("model").commonest() or "", {})
        longer = rules.longer_retention or "Have the server keep its cache for longer."
        advice = Advice(f"{longer} Or refresh it with a small request before it expires.")
        yield met.claim(text, [advice], why=Why.EXPIRED, summary="The cache expires between turns")


CAUSE = Cause(
    "cache-eviction",
    in_traffic=_in_traffic,
    in_prompts=lambda replay: replay.claims(_FAULTS),
    is_waste=True,
    summary="The server drops prompts from its cache before they come again",
)
