"""Something else takes the server's time: its own queue, a spell or its profile shows that."""

import statistics
from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.fleet import Differs, Fleet
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.probes.samples import Timing
from ttft.diagnose.traffic.books import Traffic
from ttft.servers.remedy import Remedy
from ttft.servers.server import Server
from ttft.units import duration

_LEAST_TINY_PROMPTS = 6
_LEAST_OTHERS = 2  # A gauge that lags may still show our own last request.
_LEAST_SLOWING_SHARE = 1 / 3


def _remedies(server: Server) -> list[Remedy]:
    return remedies_for(
        server,
        own="Move other traffic and other jobs off this server, or add a replica.",
        hosted="Try another region or model, or the provider's priority tier.",
    )


def _in_probes(price: Price) -> Iterator[Claim]:
    """A wait that varies is no witness: the server must say that it is busy, or slow at times."""
    seen, samples = price.seen, price.seen.samples
    remedies = _remedies(price.seen.server)
    if price.floor.queue.is_significant:
        text = (
            "With nothing else of ours in flight, "
            f"the server reports {duration(price.floor.queue.ms)} in its queue."
        )
        yield price.floor.queue.claim(text, remedies)
        return
    others = seen.examination.others_in_flight
    times_ms = sorted(map(samples.wait_ms, samples.tiny))
    if others and statistics.median(others) >= _LEAST_OTHERS:
        witness = f"Its metrics show {statistics.median(others):.0f} requests that are not ours."
    else:
        times_ms = sorted(samples.reported_ms(lambda timings: timings.prefill_ms))
        witness = "Those are its own timings for the same work, so something else keeps it busy."
    if len(times_ms) >= _LEAST_TINY_PROMPTS:
        text = (
            f"Tiny prompts, sent one at a time, took the server from {duration(times_ms[0])} to "
            f"{duration(times_ms[-1])}. {witness}"
        )
        # Measured from the second quickest, and only if that is well under the usual.
        usual_ms = statistics.median(times_ms)
        yield Timing(usual_ms - times_ms[1], _LEAST_SLOWING_SHARE * usual_ms).claim(text, remedies)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    costs_ms = traffic.gathered(lambda at: at.time.contended_ms)
    if not traffic.hides_decoding and (met := traffic.affected_by(costs_ms)):
        own = "" if traffic.busiest.visits.is_shared else " or this traffic's own load"
        text = (
            f"{met.who} are typically {met.usual} slower than their prompts{own} can explain. "
            "The same server is quicker at other times, so something else keeps it busy in spells."
        )
        yield met.claim(text, _remedies(traffic.server))


def _in_metrics(fleet: Fleet) -> Iterator[Claim]:
    if outlier := fleet.outlier_in(Differs.PACE):
        took = duration(outlier.own.prefill_ms or 0.0)
        text = (
            f"Its prefill takes {took}, with no more to compute and no more running than they "
            "have. Unless its hardware is slower, something else takes its time."
        )
        yield outlier.claim(text, _remedies(fleet.server))


CAUSE = Cause(
    "contention",
    _in_probes,
    _in_traffic,
    _in_metrics,
    is_waste=True,
    summary="Other work takes the server's time",
)
