"""All that the requests to one host and model show of it."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ttft.apis.traits import MEDIA
from ttft.diagnose.cold import reported_loading_ms
from ttft.diagnose.ledger import Ledger, Origin
from ttft.diagnose.thresholds import CACHEABLE_TOKENS, is_cache_hit
from ttft.diagnose.traffic.effects import Distinction, Effect, find_effects
from ttft.diagnose.traffic.misses import Outcomes, were_cut, why_missed
from ttft.diagnose.traffic.neighbours import Neighbours
from ttft.diagnose.traffic.openings import opening_ms
from ttft.diagnose.traffic.own_load import front_queue_ms
from ttft.diagnose.traffic.prompt_tokens import Cached, PromptTokens, cached_tokens, split_prompts
from ttft.diagnose.traffic.server_time import ServerTime, Visits, split_visits
from ttft.diagnose.traffic.timeline import Timeline
from ttft.net.address import is_loopback
from ttft.record.profile import PrefillFit
from ttft.record.stats import Floats
from ttft.record.table import Mask, Table
from ttft.servers.known import UNKNOWN, server_at, server_named, server_of_model
from ttft.servers.server import Server

_DECODING_ERROR_SHARE = 0.25  # Unseen tokens need not have come at the pace of later ones.
_EFFECT_PHASES = {
    Distinction.FEATURE: "request feature",
    Distinction.BESIDE: "request feature",
    Distinction.AFTER_OPTION: "model load",
    Distinction.AFTER_MODEL: "model load",
    Distinction.UNCACHED: "prefill",
}


@dataclass(frozen=True, slots=True)
class AtServer:
    """Its requests are in order of arrival."""

    rows: NDArray[np.intp]  # Among all the traffic.
    table: Table
    server: Server
    neighbours: Neighbours
    visits: Visits
    time: ServerTime
    cache: Cached
    prompts: PromptTokens
    effects: list[Effect]
    was_cut: Mask
    opening_ms: Floats  # What a cold first turn may have spent on its tokens.

    def effect_ms(self, trait: Distinction, name: str | None = None) -> Floats:
        costs = [e.costs_ms for e in self.effects if e.trait is trait and name in (None, e.name)]
        return sum(costs, np.zeros(len(self.rows)))


def examine_server(
    table: Table,
    rows: NDArray[np.intp],
    ledger: Ledger,
    timeline: Timeline | None,
    neighbours: Neighbours,
    profile: PrefillFit | None,
    is_shared: bool,
) -> AtServer:
    """Also enters its phases in the ledger, as each step leaves less for the next to explain."""
    server = _server_of(table)
    is_shared = is_shared or server.is_hosted
    pauses, timeline = timeline, None if is_shared else timeline
    queue_ms, prefill_ms = table["queue_ms"].astype(float), table["prefill_ms"].astype(float)
    reported_ms = np.nan_to_num(queue_ms) + np.nan_to_num(prefill_ms)
    round_trip_ms = _round_trip_ms(table)
    if round_trip_ms:
        outside_ms = np.minimum(round_trip_ms, ledger.left_ms[rows] - reported_ms)
        ledger.claim("network", Origin.INFERRED, outside_ms, rows)
    if timeline and not np.isnan(table["total_ms"] + table["decode_ms"]).any():
        # A server that tells its whole time shows what was spent before it saw the request.
        inside_ms = (table["total_ms"] - table["decode_ms"]).astype(float)
        before_ms = np.maximum(ledger.left_ms[rows] + table.known("load_ms") - inside_ms, 0)
        if (front_ms := front_queue_ms(timeline, inside_ms, before_ms)).any():
            ledger.claim("queue in front", Origin.INFERRED, front_ms, rows)

    total_ms = ledger.left_ms[rows].astype(float)
    took_ms = np.where(np.isnan(prefill_ms), total_ms - np.nan_to_num(queue_ms), prefill_ms)
    is_alone = np.ones(len(rows), np.bool_)
    if timeline and not reported_ms.any():
        is_alone = timeline.has_none_ahead
    was_cut = were_cut(table)
    cache = cached_tokens(table, took_ms, is_alone, was_cut)

    effects = find_effects(table, neighbours, timeline, total_ms, cache.tokens, cache.cached)
    was_loaded = reported_loading_ms(table) > 0
    for effect in effects:
        ledger.claim(_EFFECT_PHASES[effect.trait], Origin.INFERRED, effect.costs_ms, rows)
        if effect.trait in (Distinction.AFTER_OPTION, Distinction.AFTER_MODEL):
            was_loaded |= effect.costs_ms > 0
    total_ms = ledger.left_ms[rows].astype(float)
    has_conversations = not np.isnan(table["conversation"]).all()
    inferred_ms = ledger.spent_ms("thinking", "held back", origin=Origin.INFERRED)
    visits = Visits(
        total_ms=total_ms,
        # A server may book a feature's cost as queue, and that is not there twice.
        queue_ms=np.minimum(queue_ms, np.maximum(total_ms - np.nan_to_num(prefill_ms), 0))
        if effects
        else queue_ms,
        prefill_ms=prefill_ms,
        tokens=cache.tokens,
        cached=cache.cached,
        is_assumed=cache.is_assumed,
        error_ms=_DECODING_ERROR_SHARE * inferred_ms[rows].astype(float),
        regions=table.labels("region"),
        timeline=timeline,
        pauses=pauses,
        stated_load=np.fmax(table["concurrency"], table["queue_depth"]),
        is_shared=is_shared,
        is_lone=bool(np.all(table["concurrency"] == 1))
        or bool(has_conversations and timeline and timeline.has_none_ahead.all()),
        has_turns=has_conversations,
        knows_network=round_trip_ms is not None,
    )
    time = split_visits(visits, profile)
    while time.phases:  # The ledger keeps them from here on, in half the memory.
        name, origin, values_ms = time.phases.pop(0)
        if values_ms.any():
            ledger.claim(name, origin, values_ms, rows)

    is_miss = cache.missed > 0
    outcomes = Outcomes(
        table=table,
        server=server,
        neighbours=neighbours,
        shared=cache.shared,
        is_hit=cache.is_due & ~is_miss,
        is_miss=is_miss,
        had_some=is_cache_hit(cache.cached, cache.tokens),
        was_loaded=was_loaded,
        was_cut=was_cut,
        idle_ms=pauses.idle_ms if pauses else np.full(len(rows), np.nan),
        outside_ms=total_ms - prefill_ms - np.nan_to_num(queue_ms),
    )
    has_priced_media = any(name in MEDIA for each in effects for name in each.name.split(","))
    prompts = split_prompts(
        table, cache, why_missed(outcomes), time.prefill_ms, time.baseline, not has_priced_media
    )
    first_turn_ms = opening_ms(
        table, cache, np.fmin(prefill_ms, time.prefill_ms + time.unexplained_ms)
    )
    if visits.is_short_session and not visits.tells_prefill:
        _charge_to_tokens(time, prompts, first_turn_ms > 0, ledger, rows)
    return AtServer(
        rows=rows,
        table=table,
        server=server,
        neighbours=neighbours,
        visits=visits,
        time=time,
        cache=cache,
        prompts=prompts,
        effects=effects,
        was_cut=was_cut,
        opening_ms=first_turn_ms,
    )


def _charge_to_tokens(
    time: ServerTime,
    prompts: PromptTokens,
    is_opening: Mask,
    ledger: Ledger,
    rows: NDArray[np.intp],
) -> None:
    """A fit to a few short turns says little of a whole prompt, which may take longer to read."""
    again = prompts.missed + prompts.stranded
    is_whole = is_opening | (again > np.maximum(prompts.new, CACHEABLE_TOKENS))
    read_ms = np.where(is_whole, time.unexplained_ms, 0)
    if read_ms.any():
        ledger.claim("prefill", Origin.INFERRED, read_ms, rows)
        time.unexplained_ms -= read_ms
        time.prefill_ms += read_ms
        prompts.token_ms[:] += read_ms / (again + prompts.attached + prompts.new)


def _round_trip_ms(table: Table) -> float | None:
    """What is left to take off for the network, by the quickest handshakes. None if unknown."""
    host = re.sub(r":\d+$", "", table.labels("host").commonest() or "").strip("[]")
    if is_loopback(host) or not np.isnan(table["network_ms"]).all():
        return 0.0
    connects_ms = table["connect_ms"]
    return None if np.isnan(connects_ms).all() else float(np.nanquantile(connects_ms, 0.1))


def _server_of(table: Table) -> Server:
    named, host = table.labels("server_kind").commonest(), table.labels("host").commonest()
    if (server := server_named(named)) is not UNKNOWN:
        return server
    if host or named:
        return server_at(host or "") or UNKNOWN
    return server_of_model(table.labels("model").commonest() or "") or UNKNOWN
