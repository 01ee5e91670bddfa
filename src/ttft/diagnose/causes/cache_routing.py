"""Hits come and go, as requests reach replicas that don't share a cache."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes import unstable_prefix
from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.fleet import Differs, Fleet
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.diagnose.traffic.misses import Miss
from ttft.servers.remedy import Lever, Remedy
from ttft.servers.server import Server
from ttft.units import counted, percent


def _remedies(server: Server) -> list[Remedy]:
    return remedies_for(
        server,
        Lever.CACHE_AFFINITY,
        own="Make the load balancer send requests that share a prefix to one replica "
        "(`ttft proxy` does; in nginx: `hash $http_x_conversation_id consistent;`).",
        hosted="Pin one provider, region or deployment, and send a cache key if the API takes one.",
    )


def _in_probes(price: Price) -> Iterator[Claim]:
    cache = price.seen.cache
    if cache.is_intermittent and price.seen.reference.shared_tokens > cache.too_short_tokens:
        text = (
            f"A repeated prefix hit the cache {counted(len(cache.hits_ms), 'time')} and missed it "
            f"{counted(len(cache.misses_ms), 'time')}: "
            "requests reach replicas that don't share one."
        )
        yield price.missed_prefix.claim(text, _remedies(price.seen.server))


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if met := traffic.misses(Miss.ELSEWHERE):
        text = f"{met.sentence} That text had last gone to another host."
        yield met.claim(text, _remedies(traffic.server), why="another-host")
    if met := traffic.misses(Miss.SCATTERED):
        text = (
            f"{met.sentence} {percent(traffic.busiest.cache.hit_share or 0)} do hit "
            "the cache, with no pattern to it. Most likely several replicas each keep their own."
        )
        remedies = _remedies(traffic.server)
        if np.isnan(traffic.table["shared_share"]).all():  # Then a change can't be ruled out.
            remedies = [*remedies, unstable_prefix.KEEP_STABLE]
        yield met.claim(text, remedies, why="scattered")


def _in_metrics(fleet: Fleet) -> Iterator[Claim]:
    outlier = fleet.outlier_in(Differs.CACHE)
    if outlier and outlier.own.hit_share:
        yield outlier.claim(fleet.describe_outliers_cache(outlier), _remedies(fleet.server))
    if fleet.misses_cache and fleet.usual.hit_share and fleet.usual.replicas > 1:
        yield Claim(fleet.describe_cache(), _remedies(fleet.server))


CAUSE = Cause(
    "cache-routing",
    _in_probes,
    _in_traffic,
    _in_metrics,
    is_waste=True,
    summary="Requests reach replicas that don't have their prompt cached",
)
