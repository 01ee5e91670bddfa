"""Something else takes the server's time: its own queue, a spell or its profile shows that."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.fleet import Differs, Fleet
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.probes.samples import Timing
from ttft.diagnose.traffic.books import Traffic
from ttft.record.run import Step
from ttft.servers.remedy import Remedy
from ttft.servers.server import Server
from ttft.units import duration

_LEAST_TINY_PROMPTS = 6


def _remedies(server: Server) -> list[Remedy]:
    return remedies_for(
        server,
        own="Move other traffic and other jobs off this server, or add a replica.",
        hosted="Try another region or model, or the provider's priority tier.",
    )


def _in_probes(price: Price) -> Iterator[Claim]:
    samples, remedies = price.seen.samples, _remedies(price.seen.server)
    tiny = samples.of(Step.FLOOR, Step.FRESH_CONNECTION)
    queued_ms = [r.server.queue_ms for r in tiny if r.server and r.server.queue_ms is not None]
    waits_ms = sorted(map(samples.wait_ms, samples.tiny))
    if queued_ms and (queued := samples.median(queued_ms)).is_significant:
        text = (
            "With nothing else of ours in flight, "
            f"the server reports {duration(queued.ms)} in its queue."
        )
        yield queued.claim(text, remedies)
    elif len(waits_ms) >= _LEAST_TINY_PROMPTS:
        text = (
            f"Tiny prompts, sent one at a time, took from {duration(waits_ms[0])} to "
            f"{duration(waits_ms[-1])}. Our own load can't explain that."
        )
        # Measured from the second quickest, and only if that is well under the usual.
        usual = samples.median(waits_ms)
        gain = Timing(usual.ms - waits_ms[1], max(usual.error_ms, usual.ms / 3))
        yield gain.claim(text, remedies)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    costs_ms = traffic.gathered(lambda at: at.time.contended_ms)
    if not traffic.hides_decoding and (met := traffic.affected_by(costs_ms)):
        own = "" if traffic.busiest.visits.is_shared else " or this traffic's own load"
        text = (
            f"{met.who} are typically {met.usual} slower than their prompts{own} can explain. "
            "The same server is quicker at other times, so something else takes its time in spells."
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


CAUSE = Cause("contention", _in_probes, _in_traffic, _in_metrics, is_waste=True)
