"""From a finished trace to its record. This runs off the request's path."""

import contextlib
import os
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from ttft.apis.fingerprinting import Fingerprinter
from ttft.apis.known import model_of_path
from ttft.apis.stream import decode_json
from ttft.record.critical_path import Span, charge, retrieval_window
from ttft.record.record import MARKS, Failure, FailureKind, Marks, Record, ServerTimings
from ttft.record.scrubbing import is_secret, keepable_body, without_url_secrets
from ttft.sdk.trace import ModelCall, Scope, Trace
from ttft.servers.describing import describe

FORWARDED = "first_token_forwarded_at"
_TEXTS = ("id", "model", "region", "request_type")
_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "retrieved_tokens", "queue_depth")
_MAX_TEXT_CHARS = 200
_MAX_COUNT = 1 << 40  # So that sums of them fit 64 bits.

Clock = Callable[[int], float]

_fingerprinter = Fingerprinter()


def to_record(trace: Trace) -> Record:
    marks_ns = trace.marks_ns
    start_ns = marks_ns.get("request_received_at", trace.root.start_ns)

    def since_ms(at_ns: int) -> float:
        return (at_ns - start_ns) // 1000 / 1000

    due_at = trace.received_at + (start_ns - trace.root.start_ns) / 1e9
    record = Record(
        id=os.urandom(8).hex(), due_at=round(due_at, 6), trace_parent=trace.trace_parent
    )
    attempts = _attempts_at_the_answer(trace)
    marks_ms = _read_call(record, attempts, since_ms) if attempts else {}
    marks_ms |= {name: since_ms(at_ns) for name, at_ns in marks_ns.items()}
    if trace.forwarded:
        marks_ms.setdefault(FORWARDED, since_ms(trace.forwarded[0]))
    end_ms = since_ms(trace.answered_ns or trace.root.end_ns or start_ns)
    _read_stages(record, trace, attempts, marks_ms, since_ms, end_ms)
    if marks_ns or not attempts:
        _read_marks(record, marks_ms, end_ms)
    if (forwarded_ms := marks_ms.pop(FORWARDED, None)) is not None:
        _add_delivery(record, forwarded_ms)
    marks_ms["request_received_at"] = 0.0
    record.marks = Marks(**{name: round(due_at + ms / 1000, 6) for name, ms in marks_ms.items()})

    if record.ttft_ms is None and not record.failure:
        _read_ending(record, trace, end_ms)
    _read_dimensions(record, trace.dimensions)
    tokens = record.output_tokens or 0
    first_ms = marks_ms.get("first_token_received_at")
    if not attempts and tokens > 1 and first_ms is not None and record.e2e_ms:
        record.mean_gap_ms = round(max(record.e2e_ms - first_ms, 0) / (tokens - 1), 3)
    return record


def _read_ending(record: Record, trace: Trace, end_ms: float) -> None:
    """Why no token came, where no model call failed."""
    if trace.error and issubclass(trace.error, Exception):
        # Its message may hold anything, so only its name.
        record.failure = Failure(FailureKind.ERROR, f"It raised {trace.error.__name__}.")
    elif trace.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        record.failure = Failure(FailureKind.SERVER_ERROR, f"HTTP {trace.status}.", trace.status)
    elif trace.error or (trace.is_served and not trace.has_responded):
        record.hung_up = True
        record.waited_ms = record.waited_ms or end_ms
        record.e2e_ms = None


def _attempts_at_the_answer(trace: Trace) -> list[ModelCall]:
    """The answer is the call that reached the user, or else the last that streamed."""
    calls = trace.calls
    if len(calls) < 2:
        return calls[:]
    answer = trace.forwarded and trace.forwarded[1]
    answer = answer or next((call for call in reversed(calls) if call.is_stream), calls[-1])
    attempts = [answer]
    for call in reversed(calls[: calls.index(answer)]):
        if call.scope is answer.scope:
            if not call.has_failed:
                break
            attempts.insert(0, call)
    return attempts


def _read_call(record: Record, attempts: list[ModelCall], since_ms: Clock) -> dict[str, float]:
    """Returns the marks that the call tells."""
    call = attempts[-1]
    call.fill(record, since_ms, keeps_gaps=False)
    record.model = call.asked.model or model_of_path(call.path)
    record.host = call.host
    record.server_kind = call.server_kind(call.host)
    tools = (tool.function or tool for tool in call.asked.tools or ())
    record.tools = [tool.name[:_MAX_TEXT_CHARS] for tool in tools if tool.name]
    if call.body and isinstance(body := decode_json(call.body), dict):
        describe(record, call.api, body, dict(call.request_headers.items()), _fingerprinter)
        record.body = keepable_body(body) if call.keeps_prompt else None
    if record.hung_up and call.end_ns:
        record.waited_ms = since_ms(call.end_ns)

    marks_ms = {"prompt_ready_at": since_ms(attempts[0].started_ns)}
    if attempts[1:]:
        record.retries = len(attempts) - 1
        record.retry_ms = round(since_ms(call.started_ns) - marks_ms["prompt_ready_at"], 3)
    steps_ms = {name.partition(".")[2]: since_ms(at) for name, at in call.instants_ns.items()}

    def duration_ms(step: str) -> float | None:
        end_ms = steps_ms.get(f"{step}.complete")
        return None if end_ms is None else round(end_ms - steps_ms[f"{step}.started"], 3)

    record.connect_ms = duration_ms("connect_tcp")
    record.tls_ms = duration_ms("start_tls")
    sent_ms = steps_ms.get("send_request_headers.started", since_ms(call.started_ns))
    # Mostly a wait for a free connection.
    record.send_ms = round(max(sent_ms - since_ms(call.started_ns) - record.handshake_ms, 0), 3)
    marks_ms["inference_queued_at"] = sent_ms
    if record.ttft_ms is not None:
        marks_ms["first_token_received_at"] = record.ttft_ms
    if record.e2e_ms is not None:
        marks_ms["response_completed_at"] = record.e2e_ms
    if (server := record.server) and server.queue_ms is not None and record.ttft_ms:
        started_ms = min(sent_ms + (server.tokenize_ms or 0) + server.queue_ms, record.ttft_ms)
        marks_ms["inference_started_at"] = started_ms
        if server.prefill_ms is not None:
            marks_ms["first_token_sent_at"] = min(started_ms + server.prefill_ms, record.ttft_ms)
    return marks_ms


def _read_stages(
    record: Record,
    trace: Trace,
    attempts: list[ModelCall],
    marks_ms: dict[str, float],
    since_ms: Clock,
    end_ms: float,
) -> None:
    first_ms = marks_ms.get("first_token_received_at", marks_ms.get(FORWARDED, end_ms))
    holders = set()
    scope = attempts[0].scope if attempts else None
    while scope and scope.name is not None:
        holders.add(scope)
        scope = scope.outer

    def spans_in(outer: Scope) -> list[Span]:
        spans = []
        for scope in outer.children:
            span = Span((scope.name or "")[:_MAX_TEXT_CHARS], since_ms(scope.start_ns))
            span.end_ms = span.end_ms if scope.end_ns is None else since_ms(scope.end_ns)
            is_around_token = not attempts and span.start_ms <= first_ms < span.end_ms
            span.holds_call = scope in holders or is_around_token
            span.children = spans_in(scope) if scope.children else []
            spans.append(span)
        return spans

    spans = spans_in(trace.root)
    for call in trace.calls:
        if call.scope is trace.root and call not in attempts and call.end_ns:
            spans.append(Span("model call", since_ms(call.started_ns), since_ms(call.end_ns)))
    if "retrieval_started_at" in marks_ms and "retrieval_completed_at" in marks_ms:
        spans.append(
            Span("retrieval", marks_ms["retrieval_started_at"], marks_ms["retrieval_completed_at"])
        )
    ready_ms = marks_ms.get("prompt_ready_at", marks_ms.get("inference_queued_at"))
    if ready_ms is None:
        # With no call in sight, it began when the last stage before it did or ended.
        instants_ms = (span.start_ms if span.holds_call else span.end_ms for span in spans)
        ready_ms = max((ms for ms in instants_ms if ms <= first_ms), default=0.0)
    marks_ms["prompt_ready_at"] = ready_ms
    record.stages, application_ms = charge(spans, ready_ms, max(end_ms, ready_ms))
    record.application_ms = round(application_ms, 3)
    if window := retrieval_window(record.stages, ready_ms):
        marks_ms["retrieval_started_at"], marks_ms["retrieval_completed_at"] = window


def _read_marks(record: Record, marks_ms: dict[str, float], end_ms: float) -> None:
    """What the application marked itself fills in what no instrumented call told."""
    *_, ready_ms, queued_ms, started_ms, sent_ms, first_ms, completed_ms = map(marks_ms.get, MARKS)
    if record.ttft_ms is None and first_ms is not None:
        record.ttft_ms = record.ttfv_ms = first_ms
    if record.e2e_ms is None and not record.hung_up:
        record.e2e_ms = marks_ms["response_completed_at"] = completed_ms or end_ms
    if record.server is None and started_ms is not None and first_ms is not None:
        ready_ms = (ready_ms or 0.0) + (record.retry_ms or 0) + record.handshake_ms
        queued_ms = ready_ms if queued_ms is None else queued_ms
        sent_ms = sent_ms or first_ms
        record.server = ServerTimings(
            queue_ms=round(max(started_ms - queued_ms, 0), 3),
            prefill_ms=round(max(sent_ms - started_ms, 0), 3),
        )
        record.network_ms = round(max(queued_ms - ready_ms + first_ms - sent_ms, 0), 3)


def _add_delivery(record: Record, forwarded_ms: float) -> None:
    if record.ttft_ms is None:
        if not record.failure:
            record.ttft_ms = record.ttfv_ms = forwarded_ms
    elif record.ttfv_ms is not None:
        record.held_ms = round(max(forwarded_ms - record.ttfv_ms, 0), 3)
        record.ttft_ms = round(record.ttft_ms + record.held_ms, 3)
        record.ttfv_ms = round(record.ttfv_ms + record.held_ms, 3)
    record.e2e_ms = record.e2e_ms and max(record.e2e_ms, forwarded_ms)


def _read_dimensions(record: Record, dimensions: dict[str, Any]) -> None:
    tags = dimensions.get("tags")
    for name, value in [*(tags.items() if isinstance(tags, dict) else ()), *dimensions.items()]:
        if value is None or value is tags:
            continue
        with contextlib.suppress(Exception):  # One odd value is no reason to lose the record.
            if name in _COUNTS:
                setattr(record, name, max(min(int(value), _MAX_COUNT), 0))
            elif name == "tools":
                record.tools = [_text(value)] if isinstance(value, str) else list(map(_text, value))
            elif name in _TEXTS:
                setattr(record, name, _text(value))
            elif not is_secret(_text(name), value):
                record.tags[_text(name)] = without_url_secrets(_text(value))


def _text(value: object) -> str:
    return str(value)[:_MAX_TEXT_CHARS].encode(errors="replace").decode()
