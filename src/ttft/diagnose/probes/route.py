"""What tiny prompts and empty pages show of the way to the model: distance, handshakes, hops."""

import statistics
from dataclasses import dataclass

from ttft.diagnose.probes.gap import gap_between
from ttft.diagnose.probes.samples import Samples, Timing
from ttft.record.run import Examination, Step
from ttft.record.stats import spread

# A page may take this much longer than a handshake over the same distance.
_PAGE_HANDSHAKES = 2
_PAGE_WORK_MS = 20


@dataclass(slots=True)
class Route:
    round_trip: Timing | None  # To the far end of the TCP connection.
    # What a page that needs no model takes beyond that: in a proxy, a tunnel or a middleware.
    past_the_peer: Timing
    handshake: Timing | None  # DNS, TCP and TLS, as the client timed them.
    # Beyond those. A proxy may accept at once, and pay for a new connection before the answer.
    fresh_extra: Timing
    reused_extra: Timing

    @property
    def new_connection(self) -> Timing | None:
        if self.handshake is None or not self.fresh_extra.is_significant:
            return self.handshake
        return self.handshake.plus(self.fresh_extra)


def read_route(samples: Samples, examination: Examination) -> Route:
    fresh = samples.of(Step.FRESH_CONNECTION)
    fresh_ms = list(map(samples.outside_prefill_ms, fresh))
    reused_ms = list(map(samples.outside_prefill_ms, samples.of(Step.FLOOR)))
    lost_ms = examination.detour.lost_ms if examination.detour else 0.0
    connects_ms = [max(r.connect_ms - lost_ms, 0.0) for r in fresh if r.connect_ms is not None]
    connect, page = _usual(connects_ms), _usual(examination.round_trips_ms)
    round_trip, past_the_peer = page or connect, Timing()
    if page and connect and page.ms > _PAGE_HANDSHAKES * connect.ms + _PAGE_WORK_MS:
        round_trip = connect
        if page.ms < samples.tiny_wait_ms:  # Otherwise it does work that a prompt does not.
            past_the_peer = Timing(page.ms - connect.ms, page.error_ms + connect.error_ms)
    elif page and not connect and page.ms > _PAGE_WORK_MS:
        round_trip = None  # With no handshake to confirm it, it may be work as well as distance.
    return Route(
        round_trip=round_trip,
        past_the_peer=past_the_peer,
        handshake=_usual([record.handshake_ms for record in fresh]),
        fresh_extra=gap_between(fresh_ms, reused_ms),
        reused_extra=gap_between(reused_ms, fresh_ms),
    )


def _usual(values_ms: list[float]) -> Timing | None:
    return Timing(statistics.median(values_ms), spread(values_ms)) if values_ms else None
