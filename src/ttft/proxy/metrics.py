"""The proxy's Prometheus page. Labels never come from a request, so their number is bounded."""

from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ttft.proxy.dispatch import Dispatch
from ttft.record.record import LATENCY_BUCKETS_S, WARMING, Record, SideCall


class Metrics:
    def __init__(self, dispatch: Dispatch, count_dropped: Callable[[], int]) -> None:
        self._registry = CollectorRegistry()
        gauge = partial(Gauge, namespace="ttft_proxy", registry=self._registry)
        counter = partial(Counter, namespace="ttft_proxy", registry=self._registry)
        histogram = partial(
            Histogram, namespace="ttft_proxy", registry=self._registry, buckets=LATENCY_BUCKETS_S
        )
        self._upstreams = dispatch.upstreams
        by_upstream = ["upstream"]
        gauge("requests_waiting", "In the proxy's queue.").set_function(lambda: dispatch.waiting)
        self._up = gauge("upstream_up", "Whether it is sent requests.", by_upstream)
        self._in_flight = gauge("requests_in_flight", "At the upstream.", by_upstream)
        self._requests = counter("requests", "By how they ended.", [*by_upstream, "outcome"])
        self._prompt = counter("prompt_tokens", "As the upstream reported.", by_upstream)
        self._cached = counter("cached_tokens", "Those that it did not compute.", by_upstream)
        self._failovers = counter("failovers", "Times a request moved to another upstream.")
        self._resends = counter("resends", "Times a request was sent again, for any reason.")
        self._hedges = counter("hedges", "Requests sent to two upstreams at once.")
        self._duplicated = counter("duplicated_tokens", "Prompt tokens of answers not used.")
        self._dropped = counter("dropped_records", "Records that could not be written.")
        self._mended = counter("mended_requests", "Requests that a mend acted on.", ["mend"])
        self._spared = counter("spared_tokens", "Prompt tokens that a mend spared.", ["mend"])
        self._warmings = counter("warming_requests", "The proxy's own.", [*by_upstream, "outcome"])
        self._warmed = counter("warming_tokens", "Prompt tokens computed for them.", by_upstream)
        self._warming_s = counter("warming_seconds", "The time that they took.", by_upstream)
        for mend in sorted(dispatch.settings.mends):  # A rate needs a series that starts at 0.
            self._mended.labels(mend)
            self._spared.labels(mend)
        self._count_dropped = count_dropped
        self._dropped_before = 0
        self._ttft = histogram("time_to_first_token_seconds", "From arrival.", by_upstream)
        self._queue = histogram("queue_seconds", "From arrival to the first attempt.")

    def count(self, record: Record, upstreams_tried: int, is_hedged: bool) -> None:
        upstream = record.host or ""
        self._requests.labels(upstream, record.outcome).inc()
        if record.input_tokens:
            self._prompt.labels(upstream).inc(record.input_tokens)
            self._cached.labels(upstream).inc(record.cached_tokens or 0)
        if record.retries:
            hedges = 1 if is_hedged else 0
            self._hedges.inc(hedges)
            self._resends.inc(record.retries)
            self._failovers.inc(max(upstreams_tried - 1 - hedges, 0))
            self._duplicated.inc(record.duplicated_tokens or 0)
        if record.least_ttft_ms is not None:
            self._ttft.labels(upstream).observe(record.least_ttft_ms / 1000)
        if record.admission_ms is not None:
            self._queue.observe(record.admission_ms / 1000)
        for mending in record.mends:
            self._mended.labels(mending.name).inc()
            self._spared.labels(mending.name).inc(mending.spared_tokens)

    def count_side_call(self, call: SideCall) -> None:
        if call.kind == WARMING:
            upstream = call.host or ""
            self._warmings.labels(upstream, "cancelled" if call.was_cancelled else "ok").inc()
            self._warmed.labels(upstream).inc(call.computed_tokens)
            self._warming_s.labels(upstream).inc(call.e2e_ms / 1000)

    def page(self) -> bytes:
        dropped = self._count_dropped()
        self._dropped.inc(dropped - self._dropped_before)
        self._dropped_before = dropped
        for upstream in self._upstreams:
            self._up.labels(upstream.name).set(upstream.replica.is_up)
            self._in_flight.labels(upstream.name).set(upstream.in_flight)
        return generate_latest(self._registry)
