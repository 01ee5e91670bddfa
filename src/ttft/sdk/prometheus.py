"""Records as Prometheus metrics."""

import functools
from collections.abc import Callable

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram

from ttft.record.record import LATENCY_BUCKETS_S, Record

_MAX_SERIES = 200  # Labels come from requests, and each new set costs memory for good.


@functools.cache  # A registry takes each name only once.
def metrics_in(
    registry: CollectorRegistry | None, dropped: Callable[[], int]
) -> Callable[[Record], None]:
    registry = registry or REGISTRY

    histogram = functools.partial(
        Histogram,
        namespace="ttft_app",
        unit="seconds",
        registry=registry,
        buckets=LATENCY_BUCKETS_S,
    )
    first = histogram(
        "time_to_first_token", "From arrival to the first token.", ["model", "request_type"]
    )
    phases = histogram("phase", "A phase's part of that wait.", ["phase"])
    requests = Counter("ttft_app_requests", "By how they ended.", ["outcome"], registry=registry)
    drops = Counter("ttft_app_dropped_records", "That a sink did not take.", registry=registry)
    seen: set[tuple[str, ...]] = set()
    counted_drops = 0

    def bounded(*labels: str) -> tuple[str, ...]:
        if len(seen) < _MAX_SERIES:
            seen.add(labels)
        return labels if labels in seen else ("other",) * len(labels)

    def observe(record: Record) -> None:
        nonlocal counted_drops
        drops.inc(new := max(dropped() - counted_drops, 0))
        counted_drops += new
        requests.labels(record.outcome).inc()
        if record.least_ttft_ms is not None:
            labels = bounded(record.model or "", record.request_type or "")
            first.labels(*labels).observe(record.least_ttft_ms / 1000)
        if record.ttft_ms is None:
            return
        parts_ms = {
            "application": record.application_ms,
            "retries": record.retry_ms,
            "held back": record.held_ms,
        }
        for stage in record.stages:
            parts_ms[stage.name] = (parts_ms.get(stage.name) or 0.0) + stage.charged_ms
        rest_ms = max(record.ttft_ms - sum(filter(None, parts_ms.values())), 0.0)
        parts_ms["model call"] = (parts_ms.get("model call") or 0.0) + rest_ms
        for name, ms in parts_ms.items():
            if ms is not None:
                phases.labels(*bounded(name)).observe(ms / 1000)

    return observe
