"""The wait of a tiny prompt, split among those who own up to a part or were seen to take it."""

import statistics
from dataclasses import dataclass
from enum import Enum, auto

from ttft.diagnose.probes.evidence import Probed
from ttft.diagnose.probes.samples import Timing
from ttft.diagnose.thresholds import MIN_GAIN_MS, WARM_LOAD_MS
from ttft.record.record import ServerTimings
from ttft.record.run import Step
from ttft.record.stats import spread

_LEAST_MATERIAL_MS = 10.0  # Below this, the host's scheduler decides as much as the server.
_LARGE_SHARE = 0.8  # Of the target.


class Witness(Enum):
    """What showed a gateway's part."""

    NEXT_HOP = auto()
    HEADER = auto()
    EMPTY_PAGE = auto()


@dataclass(slots=True)
class Floor:
    gateway: Timing  # On a tiny prompt.
    gateway_witness: Witness | None
    reused_connection: Timing
    timer_ms: float
    queue: Timing  # These two as the server reported them.
    load: Timing
    rest_ms: float
    is_large: bool  # Whether that rest alone nearly uses up the target.
    # Of the rest, what the server's own clock puts inside it, outside its queue and prefill.
    inside_server_ms: float
    before_engine_ms: float  # Of the rest, what the queue and prefill in its metrics leave out.

    @property
    def is_inside_server(self) -> bool:
        return self.inside_server_ms > self.rest_ms / 2

    @property
    def is_before_engine(self) -> bool:
        return self.before_engine_ms > self.rest_ms / 2


def is_material(gain: Timing, target_ms: float) -> bool:
    """For a fault with a signature of its own, which a tight target makes worth telling."""
    return gain.is_decided and gain.ms >= max(min(MIN_GAIN_MS, target_ms / 2), _LEAST_MATERIAL_MS)


def read_floor(seen: Probed) -> Floor:
    samples, target_ms = seen.samples, seen.reference.target_ms

    def material(timing: Timing) -> Timing:
        return timing if is_material(timing, target_ms) else Timing()

    gateway, witness = _gateway(seen)
    reused = material(seen.route.reused_extra)
    timer_ms = seen.buffering.in_floor_ms if is_material(seen.buffering.held, target_ms) else 0.0
    queue = _reported(samples.reported_ms(lambda timings: timings.queue_ms))
    load = _reported(samples.reported_ms(lambda timings: timings.load_ms))
    load = load if load.ms > WARM_LOAD_MS else Timing()
    known = (gateway, reused, queue, load, seen.concurrency.batch_wait)
    rest_ms = min(seen.fit.a_ms, statistics.median(map(samples.outside_prefill_ms, samples.tiny)))
    rest_ms -= seen.round_trip_ms + timer_ms + sum(part.ms for part in known)
    if seen.hop:  # A gateway may strip the timings that the server behind it gives.
        undecided_ms = 0.0 if gateway.ms else max(seen.hop.on_tiny.ms, 0.0)
        rest_ms = min(rest_ms, seen.hop.behind_outside_prefill_ms + undecided_ms)
    inside_ms = 0.0
    if reported_ms := samples.reported_ms(_inside_ms):
        inside_ms = min(statistics.median(reported_ms) - load.ms, rest_ms)
    engine_ms = seen.examination.engine_ms
    return Floor(
        gateway=gateway,
        gateway_witness=witness,
        reused_connection=reused,
        timer_ms=timer_ms,
        queue=queue,
        load=load,
        rest_ms=max(rest_ms, 0.0),
        is_large=rest_ms > max(_LARGE_SHARE * target_ms, MIN_GAIN_MS),
        inside_server_ms=inside_ms,
        before_engine_ms=0.0 if engine_ms is None else max(rest_ms - engine_ms, 0.0),
    )


def _gateway(seen: Probed) -> tuple[Timing, Witness | None]:
    """An experiment outranks a header, and that an inference."""
    if (hop := seen.hop) and hop.added.is_decided:
        farther_ms = max(seen.round_trip_ms - (hop.behind.connect_ms or 0.0), 0.0)
        return Timing(max(hop.on_tiny.ms - farther_ms, 0.0), hop.on_tiny.error_ms), Witness.NEXT_HOP
    tiny = seen.samples.of(Step.FLOOR, Step.FRESH_CONNECTION)
    told = _reported([record.gateway_ms for record in tiny if record.gateway_ms is not None])
    page = seen.route.past_the_peer
    if hop or not page.is_significant:
        page = Timing()
    if told.ms > page.ms:
        return told, Witness.HEADER
    return (page, Witness.EMPTY_PAGE) if page.is_decided else (Timing(), None)


def _reported(values_ms: list[float]) -> Timing:
    if not values_ms:
        return Timing()
    return Timing(statistics.median(values_ms), spread(values_ms) / len(values_ms) ** 0.5)


def _inside_ms(timings: ServerTimings) -> float | None:
    if timings.total_ms is None or timings.prefill_ms is None:
        return timings.tokenize_ms
    parts_ms = (timings.queue_ms, timings.prefill_ms, timings.decode_ms)
    return timings.total_ms - sum(ms or 0.0 for ms in parts_ms)
