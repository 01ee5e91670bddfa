"""Requests wait their turn, for a slot or for the device."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.fleet import Differs, Fleet
from ttft.diagnose.ledger import Origin
from ttft.diagnose.mended import put_off_ms
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.probes.samples import Timing
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.diagnose.traffic.books import Traffic
from ttft.record.record import WARMING
from ttft.record.run import ServerFacts
from ttft.servers.remedy import Advice, Lever, Remedy
from ttft.servers.server import Server
from ttft.units import counted, duration, percent

_SLOWER_DECODING = 1.5  # A batch whose tokens take this many times as long has used up the device.
_LEAST_WAITING = 0.5
_MUCH_SHARE = 0.3
# Of the mean wait. Within the target, only a queue that makes up half of it is worth telling.
_LEAST_SHARE, _LEAST_SHARE_WITHIN_TARGET = 0.1, 0.5
_LIFT_THE_FRONT = Advice(
    "Raise the limit on requests at once in the gateway, pool or worker before the engine. More "
    "engine slots or replicas would not help."
)
_LIFT_THE_RATE = Advice(
    "Raise the rate limit in the gateway before the engine (in nginx: the rate of "
    "limit_req_zone, or add nodelay to limit_req)."
)
_BALANCE = Advice("Balance by load: send each request to the least busy replica.")


def _more_slots(
    server: Server, slots: int, model: str | None, facts: ServerFacts | None = None
) -> list[Remedy]:
    advice = f"Let the server run {slots} requests at once (its slots, or batch size)."
    return remedies_for(server, Lever.SLOTS, slots, own=advice, facts=facts, model=model or "")


def _more_capacity(server: Server) -> list[Remedy]:
    return remedies_for(
        server,
        own="Add a replica, or send fewer requests to this one.",
        hosted="Spread requests over more deployments or regions, or buy reserved capacity.",
    )


def has_spare_compute(price: Price) -> bool:
    """Whether more requests at once would cost the running ones next to nothing."""
    seen = price.seen
    itl_ms, batched_ms = (
        seen.samples.itl_ms,
        max(seen.concurrency.itl_ms_by_batch.values(), default=0),
    )
    if seen.server.is_hosted or not itl_ms or batched_ms > _SLOWER_DECODING * itl_ms:
        return False
    if price.slots and price.slots < seen.reference.concurrency:
        # A decode step waits on memory; prefill shows what its tokens would cost in compute.
        return seen.reference.concurrency * seen.fit.b_ms_per_token < itl_ms
    return seen.concurrency.tiny_prompts_queue or seen.interference.stalls_streams is False


def _in_probes(price: Price) -> Iterator[Claim]:
    seen, queue = price.seen, price.queue
    concurrency = seen.reference.concurrency
    is_out_of_slots = price.slots is not None and price.slots < concurrency
    text = (
        f"Of {concurrency} requests that arrive together, "
        f"each waits {duration(queue.ms)} on average for its turn"
    )
    if is_out_of_slots:
        text += f": the server takes {price.slots} at once, each until its answer ends."
    elif limit := seen.concurrency.parallel_prefills:
        text += f": the server reads about {counted(limit, 'prompt')} at a time."
    else:
        text += "."
    if has_spare_compute(price):
        text += " It has compute to spare."
        # With slots for all, prefills may still take turns on the device.
        left_ms = (concurrency - 1) / 2 * price.prefill_ms if is_out_of_slots else 0.0
        remedies = _more_slots(seen.server, concurrency, seen.info.model, seen.facts)
    else:
        half = -(-concurrency // 2)
        left_ms = price.queue_wait(half, price.slots).ms
        remedies = remedies_for(
            seen.server,
            own=f"Add a second replica on hardware of its own, so that each takes {half} at once. "
            "Nothing shows spare compute here, so more slots may make it slower.",
            hosted=f"Send at most {half} at once, or spread them over two deployments or regions.",
        )
    yield Timing(queue.ms - left_ms, queue.error_ms).claim(text, remedies)


def _in_front(traffic: Traffic) -> Iterator[Claim]:
    if not (met := traffic.affected_by(traffic.ledger.spent_ms("queue in front"))):
        return
    text = f"{met.who} wait about {met.usual} before the engine sees them"
    if beat_ms := traffic.busiest.time.beat_ms:
        text += (
            f". One is let through every {duration(beat_ms)}, with the engine idle between them."
        )
        summary = "A rate limit in front of the server holds requests back"
        yield met.claim(text, [_LIFT_THE_RATE], why="rate-limit", summary=summary)
    else:
        text += (
            ", and go on just as another answer ends. The engine reports no such queue, so it is "
            "in front of it."
        )
        summary = "Requests queue in front of the server"
        yield met.claim(text, [_LIFT_THE_FRONT], why="in-front", summary=summary)


def _behind_warming(traffic: Traffic) -> Iterator[Claim]:
    if not (met := traffic.affected_by(traffic.table.known("behind_warming_ms"))):
        return
    text = (
        f"{met.who} come while the proxy is still warming their prompt, and wait about "
        f"{met.usual} for the rest. Without warming, they would compute all of it themselves."
    )
    advice = Advice(
        "Warming hides only as much prefill as fits in the pause between turns. To be rid of "
        "the rest, cure the misses: `ttft diagnose` names their cause on records without mends."
    )
    summary = "Turns come sooner than the proxy can warm the cache"
    yield met.claim(text, [advice], why=WARMING, summary=summary)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    yield from _in_front(traffic)
    yield from _behind_warming(traffic)
    ledger = traffic.ledger
    by_mends_ms = traffic.table.known("behind_warming_ms") + put_off_ms(traffic.table)
    in_proxy_ms = np.maximum(ledger.spent_ms("proxy queue") - by_mends_ms, 0)
    is_told = any(traffic.table.known(name).any() for name in ("queue_ms", "prefill_ms"))
    if traffic.hides_decoding and not (is_told or in_proxy_ms.any()):
        return
    queued_ms = traffic.gathered(lambda at: np.where(at.time.is_behind_long, 0, at.time.queue_ms))
    if not (met := traffic.affected_by(in_proxy_ms + queued_ms)):
        return
    text = f"{met.who} wait their turn at the server, typically for {met.usual}"
    reported_ms = ledger.spent_ms("queue", origin=Origin.REPORTED).sum()
    if in_proxy_ms.sum() > queued_ms.sum():
        text += " (mostly in the proxy's queue)"
    elif reported_ms < queued_ms.sum() / 2:
        text += " (inferred from prompt lengths and from what else was in flight)"
    remedies, timeline = _more_capacity(traffic.server), traffic.busiest.visits.timeline
    if timeline and (at_once := int(np.quantile(timeline.in_flight(), 0.95))) > 1:
        text += f". Up to {at_once} were under way at once"
        condition = (
            f"More slots help only if the server has fewer than {at_once}, and "
            f"`ttft doctor --concurrency {at_once}` finds compute to spare."
        )
        model = traffic.table.labels("model").commonest()
        slots = _more_slots(traffic.server, at_once, model)
        answering = int(np.quantile(timeline.answering_at(timeline.first_ms), 0.95)) + 1
        answer_ms = np.median(timeline.end_ms - timeline.first_ms)
        if 2 * answering <= at_once and answer_ms > np.median(traffic.busiest.time.prefill_ms):
            text += f", with only {answering} being answered"
            remedies = [*slots, Advice(condition), *remedies]
        elif answering < at_once:  # Otherwise it is seen to have the slots.
            remedies += [Advice(condition), *slots]
    busy_ms = traffic.table.known("e2e_ms") - queued_ms
    side_share = busy_ms[traffic.is_side_request].sum() / max(busy_ms.sum(), 1)
    if traffic.client and side_share > _MUCH_SHARE:
        text += (
            f". {traffic.client.name}'s side requests, as for titles, take {percent(side_share)} "
            "of the server's time"
        )
        remedies = [*traffic.client.side_request_remedies, *remedies]
    yield met.claim(f"{text}.", remedies)


def _in_metrics(fleet: Fleet) -> Iterator[Claim]:
    if outlier := fleet.outlier_in(Differs.QUEUE):
        yield outlier.claim(f"Its queue takes {duration(outlier.own.queue_ms or 0.0)}.", [_BALANCE])
    remedies = _more_capacity(fleet.server)
    if fleet.whole.ttft_ms is None:  # llama-server tells no times, nor does a jammed server.
        for each in fleet.replicas:
            if (each.mean_waiting or 0) >= _LEAST_WAITING:
                text = (
                    f"At {each.url}, {each.mean_waiting:.1f} requests wait "
                    f"while {each.mean_running or 0:.1f} run."
                )
                yield Claim(text, remedies, where=each.url)
        return
    ttft_ms, queue_ms = fleet.usual.ttft_ms or 0.0, fleet.usual.queue_ms or 0.0
    least_share = _LEAST_SHARE if ttft_ms > fleet.target_ms else _LEAST_SHARE_WITHIN_TARGET
    if queue_ms >= MIN_GAIN_MS and queue_ms > least_share * ttft_ms:
        text = f"The mean request waits {duration(queue_ms)} in the queue."
        yield Claim(text, remedies, gain_ms=fleet.usual_share * queue_ms)


CAUSE = Cause(
    "queueing",
    _in_probes,
    _in_traffic,
    _in_metrics,
    is_waste=True,
    summary="Requests queue for a busy server",
)
