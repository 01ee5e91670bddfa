"""OpenTelemetry traces as OTLP JSON, in the GenAI, OpenInference or OpenLLMetry conventions."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ttft.errors import InputError
from ttft.inputs.documents import MAX_NESTING, json_values, read_text
from ttft.record.critical_path import Span, charge, retrieval_window
from ttft.record.record import Failure, FailureKind, Marks, Record, ServerTimings

Json = dict[str, Any]

_FIRST_TOKEN_S = (
    "ttft.time_to_first_token",
    "gen_ai.response.time_to_first_chunk",
    "gen_ai.response.time_to_first_token",
    "gen_ai.server.time_to_first_token",
    "gen_ai.latency.time_to_first_token",
)
_FIRST_TOKEN_EVENT = re.compile(r"(?i)first.*(token|chunk)|new.?token|completion\.chunk")
_CALL_OPERATIONS = ("chat", "text_completion", "generate_content", "completion", "LLM")
_RETRIEVAL_KINDS = ("RETRIEVER", "RERANKER", "EMBEDDING", "embeddings", "retrieval")


@dataclass(eq=False, slots=True)
class _Span:
    id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    attributes: Json
    first_token_ns: int | None
    has_failed: bool

    def get(self, *names: str) -> Any:
        return next((self.attributes[name] for name in names if name in self.attributes), None)

    def count(self, *names: str) -> int | None:
        return None if (value := self.get(*names)) is None else int(value)

    def ms(self, *names: str) -> float | None:
        return None if (seconds := self.get(*names)) is None else 1000 * float(seconds)

    def text(self, *names: str) -> str | None:
        return None if (value := self.get(*names)) is None else str(value)

    @property
    def kind(self) -> Any:
        return self.get("gen_ai.operation.name", "openinference.span.kind", "llm.request.type")

    @property
    def is_call(self) -> bool:
        if self.kind is None:
            return self.get("gen_ai.request.model", *_FIRST_TOKEN_S) is not None
        return self.kind in _CALL_OPERATIONS


def read(path: Path, warnings: list[str]) -> list[Record]:
    traces: dict[str, list[_Span]] = defaultdict(list)
    line = 1
    try:
        for line, export in json_values(read_text(path), path):  # noqa: B007 (an error names it)
            for trace_id, span in _spans(export):
                traces[trace_id].append(span)
        records = [record for id, spans in traces.items() if (record := _record(id, spans))]
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{path}, line {line}: not as OTLP JSON is written ({error!r}).") from None
    if not records:
        raise InputError(f"{path} has no span of a model call (with gen_ai.* or llm.* attributes).")
    if untimed := [record for record in records if record.ok and record.ttft_ms is None]:
        lack = (
            f"{len(untimed):,} of {len(records):,} traces have no first-token time: "
            "the model's span "
            "needs the attribute gen_ai.response.time_to_first_chunk, or a first-token event. "
            f"A call that is not streamed has neither. {_what_is_known(untimed[0])}"
        )
        if len(untimed) == len(records):
            raise InputError(f"{path}: {lack}")
        warnings.append(lack)
    return [record for record in records if not record.ok or record.ttft_ms is not None]


def _what_is_known(record: Record) -> str:
    before_ms = sum(stage.charged_ms for stage in record.stages) + (record.application_ms or 0.0)
    window = retrieval_window(record.stages, before_ms)
    retrieval = f", {window[1] - window[0]:,.0f} ms of it in retrieval" if window else ""
    call_ms = (record.e2e_ms or 0.0) - before_ms
    return (
        f"The first spent {before_ms:,.0f} ms before the call{retrieval}, "
        f"and {call_ms:,.0f} ms in the whole call."
    )


def _field(message: Json, name: str) -> Any:
    """Protobuf's JSON allows both spellings."""
    return message.get(name) or message.get(re.sub("([A-Z])", r"_\1", name).lower())


def _attributes(holder: Json) -> Json:
    def plain(value: Json) -> Any:
        inner = next(iter(value.values()), None)
        return (
            [plain(each) for each in inner.get("values", ())] if isinstance(inner, dict) else inner
        )

    return {
        pair["key"]: plain(pair.get("value") or {})
        for pair in holder.get("attributes") or ()
        if "kvlistValue" not in (pair.get("value") or {})
    }


def _spans(export: Any) -> Iterator[tuple[str, _Span]]:
    for resource in _field(export, "resourceSpans") or export.get("batches") or ():
        shared = _attributes(resource.get("resource") or {})
        for scope in _field(resource, "scopeSpans") or ():
            for raw in scope.get("spans") or ():
                events = (
                    e for e in raw.get("events") or () if _FIRST_TOKEN_EVENT.search(e["name"])
                )
                span = _Span(
                    _field(raw, "spanId"),
                    _field(raw, "parentSpanId") or "",
                    str(raw.get("name", "")),
                    int(_field(raw, "startTimeUnixNano")),
                    int(_field(raw, "endTimeUnixNano")),
                    shared | _attributes(raw),
                    min((int(_field(event, "timeUnixNano")) for event in events), default=None),
                    (raw.get("status") or {}).get("code") in (2, "STATUS_CODE_ERROR"),
                )
                if (first_ms := span.ms(*_FIRST_TOKEN_S)) is not None:
                    span.first_token_ns = span.start_ns + round(first_ms * 1e6)
                yield str(_field(raw, "traceId")), span


def _record(trace_id: str, spans: list[_Span]) -> Record | None:
    by_id = {span.id: span for span in spans}
    calls = [span for span in spans if span.is_call]
    if not calls:
        return None
    # The answer is the last call that streamed. A server's own span lies inside the client's.
    last = max(calls, key=lambda span: (span.first_token_ns is not None, span.start_ns))
    lineage = [last]
    while (parent := by_id.get(lineage[-1].parent_id)) and parent not in lineage:
        lineage.append(parent)
    nested = [span for span in lineage if span.is_call]
    call = next((span for span in reversed(nested) if span.first_token_ns), nested[-1])
    lineage = lineage[lineage.index(call) :]
    root = _request_span(lineage)
    lineage = lineage[: lineage.index(root) + 1]

    def since_ms(at_ns: int) -> float:
        return (at_ns - root.start_ns) / 1e6

    children: dict[str, list[_Span]] = defaultdict(list)
    for span in spans:
        if span is not root and span is not call:
            children[span.parent_id].append(span)

    def stages_in(parent: _Span, depth: int = 0) -> Iterator[Span]:
        """Frameworks wrap everything in chains, so only the innermost spans and retrieval count."""
        for span in children[parent.id] if depth < MAX_NESTING else ():
            is_retrieval = span.kind in _RETRIEVAL_KINDS or span.get("db.system", "db.system.name")
            is_wrapper = span.kind == "CHAIN" and children[span.id]
            if span in lineage or (is_wrapper and not is_retrieval):
                yield from stages_in(span, depth + 1)
            else:
                name = "retrieval" if is_retrieval else "model call" if span.is_call else span.name
                inner = [] if is_retrieval or span.is_call else list(stages_in(span, depth + 1))
                yield Span(name, since_ms(span.start_ns), since_ms(span.end_ns), children=inner)

    ready_ms, end_ms = since_ms(call.start_ns), since_ms(call.end_ns)
    inside = [] if root is call else list(stages_in(root))
    stages, application_ms = charge(inside, ready_ms, end_ms)
    record = _call_record(trace_id, root, call, last)
    record.stages, record.application_ms, record.e2e_ms = stages, application_ms, end_ms
    if call.first_token_ns is not None:
        record.ttft_ms = since_ms(call.first_token_ns)
        if (record.output_tokens or 0) > 1:
            record.mean_gap_ms = (end_ms - record.ttft_ms) / ((record.output_tokens or 0) - 1)
    if (visible_ms := call.ms("ttft.time_to_first_visible_token")) is not None:
        record.ttfv_ms = ready_ms + visible_ms
    instants_ms = (0.0, *(retrieval_window(stages, ready_ms) or (None, None)), ready_ms)
    instants_ms += (None, None, None, record.ttft_ms, end_ms)
    record.marks = Marks(*(None if ms is None else record.due_at + ms / 1000 for ms in instants_ms))
    return record


def _request_span(lineage: list[_Span]) -> _Span:
    """The outermost, unless it is a whole program's: far longer, and not serving a request."""
    root = lineage[0]
    for outer in lineage[1:]:
        lead_ns, inner_ns = root.start_ns - outer.start_ns, root.end_ns - root.start_ns
        is_program = root.kind and not outer.kind and not outer.get("http.route", "ttft.id")
        if is_program and outer.end_ns - outer.start_ns > 10 * inner_ns + 10e9 and lead_ns >= 0:
            break
        root = outer
    return root


def _call_record(trace_id: str, root: _Span, call: _Span, innermost: _Span) -> Record:
    server = ServerTimings(
        queue_ms=innermost.ms("gen_ai.latency.time_in_queue", "ttft.server.queue"),
        prefill_ms=innermost.ms("gen_ai.latency.time_in_model_prefill", "ttft.server.prefill"),
    )
    usage = "gen_ai.usage."
    return Record(
        id=root.text("ttft.id") or trace_id,
        due_at=root.start_ns / 1e9,
        model=call.text("gen_ai.request.model", "gen_ai.response.model", "llm.model_name"),
        failure=Failure(FailureKind.ERROR, "The model's span has an error.")
        if call.has_failed
        else None,
        server=server,
        host=call.text("server.address"),
        region=root.text("ttft.region", "region", "cloud.region"),
        request_type=root.text("ttft.request_type", "request_type", "http.route"),
        input_tokens=call.count(
            f"{usage}input_tokens", f"{usage}prompt_tokens", "llm.token_count.prompt"
        ),
        output_tokens=call.count(
            f"{usage}output_tokens", f"{usage}completion_tokens", "llm.token_count.completion"
        ),
        cached_tokens=call.count(
            f"{usage}cache_read.input_tokens", "llm.token_count.prompt_details.cache_read"
        ),
        reasoning_tokens=call.count(
            f"{usage}reasoning.output_tokens", "llm.token_count.completion_details.reasoning"
        ),
    )
