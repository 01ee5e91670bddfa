"""The engine's Prometheus page."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from ttft.engine.generation import Gauges
from ttft.record.record import LATENCY_BUCKETS_S, Record


class EngineMetrics:
    def __init__(self, gauges: Callable[[], Gauges], in_flight: Callable[[], int]) -> None:
        self._registry = registry = CollectorRegistry()

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"ttft_{name}", meaning, registry=registry).set_function(read)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"ttft_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"ttft_{name}_seconds", meaning, buckets=LATENCY_BUCKETS_S, registry=registry
            )

        gauge("engines_up", "Engines that can take requests.", lambda: gauges().engines_up)
        gauge("requests_running", "Requests that hold a slot.", lambda: gauges().running)
        gauge("requests_waiting", "The others.", lambda: max(in_flight() - gauges().running, 0))
        gauge(
            "kv_used_ratio",
            "Share of the live KV cache in use, cached prefixes included.",
            lambda: gauges().kv_used_cells / max(gauges().kv_cells, 1),
        )
        gauge("cache_ram_bytes", "Size of the memory tier.", lambda: gauges().cache_ram_bytes)
        gauge("cache_disk_bytes", "Size of the disk tier.", lambda: gauges().cache_disk_bytes)
        self._gauges = gauges
        self._counted_preemptions = 0
        self._preemptions = counter("preemptions", "Times a request gave up its memory or slot.")
        self._requests = counter("requests", "Requests, by how they ended.", "outcome")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished requests.")
        self._cached_tokens = counter("cached_tokens", "Those that were not computed.")
        self._output_tokens = counter("output_tokens", "Tokens generated for finished requests.")
        self._ttft = histogram("time_to_first_token", "From arrival to the first token.")
        self._queue = histogram("queue", "From tokenising to the first step.")
        self._prefill = histogram("prefill", "From the first step to the first token.")
        self._itl = histogram("inter_token", "A request's mean time between tokens.")

    def count(self, record: Record) -> None:
        self._requests.labels(record.outcome).inc()
        self._prompt_tokens.inc(record.input_tokens or 0)
        self._cached_tokens.inc(record.cached_tokens or 0)
        self._output_tokens.inc(record.output_tokens or 0)
        for histogram, ms in (
            (self._ttft, record.least_ttft_ms),
            (self._itl, record.itl_ms),
            (self._queue, record.server.queue_ms if record.server else None),
            (self._prefill, record.server.prefill_ms if record.server else None),
        ):
            if ms is not None:
                histogram.observe(ms / 1000)

    def page(self) -> bytes:
        preemptions = self._gauges().preemptions  # It falls when a worker restarts.
        self._preemptions.inc(max(preemptions - self._counted_preemptions, 0))
        self._counted_preemptions = preemptions
        return generate_latest(self._registry)
