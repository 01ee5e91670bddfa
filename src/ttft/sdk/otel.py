"""Records as OpenTelemetry spans and metrics, in the GenAI conventions (still in development)."""

from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ttft.record.record import FailureKind, Record

_PROVIDERS = {"OpenAI": "openai", "Anthropic": "anthropic", "Gemini": "gcp.gemini"}
_BUCKETS_S = [0.01 * 2**power for power in range(14)]
_propagator = TraceContextTextMapPropagator()


def current_trace_parent() -> str | None:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier.get("traceparent")


class SpanWriter:
    """The spans are made after the fact, with their true times."""

    def __init__(self, provider: trace.TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("ttft", tracer_provider=provider)
        self._first_chunk = metrics.get_meter("ttft").create_histogram(
            "gen_ai.client.inference.time_to_first_chunk",
            "s",
            explicit_bucket_boundaries_advisory=_BUCKETS_S,
        )

    def __call__(self, record: Record) -> None:
        def at_ns(ms: float) -> int:
            return round(record.due_at * 1e6) * 1000 + round(ms * 1e6)

        ready_ms = (record.application_ms or 0.0) + sum(s.charged_ms for s in record.stages)
        end_ms = record.e2e_ms or record.waited_ms or record.ttft_ms or ready_ms
        failure = record.failure.kind if record.failure else None
        if record.is_abandoned:
            failure = FailureKind.ABANDONED
        own = {"id": record.id, "region": record.region, "request_type": record.request_type}
        own |= {f"tag.{name}": value for name, value in record.tags.items()}
        root = self._tracer.start_span(
            "request",
            _propagator.extract({"traceparent": record.trace_parent or ""}),
            attributes=_known({f"ttft.{name}": value for name, value in own.items()}),
            start_time=at_ns(0),
        )
        parents = {"": root}
        for stage in sorted(record.stages, key=lambda stage: (stage.start_ms, len(stage.name))):
            outer, _, name = stage.name.rpartition("/")
            context = trace.set_span_in_context(parents.get(outer, root))
            span = parents[stage.name] = self._tracer.start_span(
                name, context, start_time=at_ns(stage.start_ms)
            )
            span.end(at_ns(stage.end_ms))

        common = _known(
            {
                "gen_ai.operation.name": "chat",
                "gen_ai.provider.name": _PROVIDERS.get(
                    record.server_kind or "", record.server_kind or "unknown"
                ),
                "gen_ai.request.model": record.model,
                "server.address": record.host and record.host.rsplit(":", 1)[0],
                "error.type": failure and failure.value,
            }
        )
        details = _details(record, ready_ms)
        call = self._tracer.start_span(
            f"chat {record.model or ''}".strip(),
            trace.set_span_in_context(root),
            trace.SpanKind.CLIENT,
            common | details,
            start_time=at_ns(ready_ms),
        )
        for span in (call, root):
            if failure:
                span.set_status(trace.StatusCode.ERROR)
            span.end(at_ns(end_ms))
        if first_s := details.get("gen_ai.response.time_to_first_chunk"):
            self._first_chunk.record(first_s, common)


def _details(record: Record, ready_ms: float) -> dict[str, Any]:
    def seconds(ms: float | None, since_ms: float = 0.0) -> float | None:
        return None if ms is None else (ms - since_ms) / 1000

    first_ms = ready_ms + (record.held_ms or 0.0)
    return _known(
        {
            # The first chunk with a token: a role-only one tells a user nothing.
            "gen_ai.response.time_to_first_chunk": seconds(record.ttft_ms, first_ms),
            "gen_ai.usage.input_tokens": record.input_tokens,
            "gen_ai.usage.output_tokens": record.output_tokens,
            "gen_ai.usage.reasoning.output_tokens": record.reasoning_tokens,
            "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
            "ttft.time_to_first_visible_token": seconds(record.ttfv_ms, first_ms),
            "ttft.server.queue": seconds(record.server.queue_ms if record.server else None),
            "ttft.server.prefill": seconds(record.server.prefill_ms if record.server else None),
            "ttft.retries": record.retries or None,
            "ttft.held": seconds(record.held_ms),
        }
    )


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
