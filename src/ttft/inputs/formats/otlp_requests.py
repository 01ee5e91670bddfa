"""Which spans of an OpenTelemetry trace make up a request, and where its time went."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from ttft.inputs.documents import MAX_NESTING
from ttft.inputs.formats.file import Json
from ttft.inputs.names import first_of
from ttft.record.critical_path import Span, charge, retrieval_window
from ttft.record.record import Failure, FailureKind, Marks, Record, ServerTimings

FIRST_TOKEN_S = (
    "ttft.time_to_first_token",
    "gen_ai.response.time_to_first_chunk",
    "gen_ai.response.time_to_first_token",
    "gen_ai.server.time_to_first_token",
    "gen_ai.latency.time_to_first_token",
)
_CACHED = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cached_tokens",
    "llm.token_count.prompt_details.cache_read",
)
_CALL_OPERATIONS = ("chat", "text_completion", "generate_content", "completion", "LLM")
_CLOCK_SLACK_MS = 5  # By which the parts of a wait may exceed the whole.
_TOOL_KINDS = ("TOOL", "execute_tool")
_RETRIEVAL_KINDS = ("RETRIEVER", "RERANKER", "EMBEDDING", "embeddings", "retrieval")


@dataclass(eq=False, slots=True)
class OtlpSpan:
    id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    attributes: Json
    first_token_ns: int | None
    has_failed: bool
    is_served: bool  # Its span kind is SERVER or CONSUMER.
    children: list["OtlpSpan"] = field(default_factory=list)

    def get(self, *names: str) -> Any:
        return first_of(self.attributes, names)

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
    def serves_request(self) -> bool:
        return self.is_served or self.get("http.route", "ttft.id") is not None

    @property
    def is_call(self) -> bool:
        if self.kind is None:
            return self.get("gen_ai.request.model", *FIRST_TOKEN_S) is not None
        return self.kind in _CALL_OPERATIONS


def records_of(trace_id: str, spans: list[OtlpSpan], warnings: list[str]) -> Iterator[Record]:
    """One for each request. A trace has several if a whole program runs in one span."""
    by_id = {span.id: span for span in spans}
    for span in spans:
        if parent := by_id.get(span.parent_id):
            parent.children.append(span)
    lineages = [_lineage(span, by_id) for span in spans if span.is_call]
    # A server's own span lies inside the client's, and is the same answer.
    streamed = {_timed_call(each): each for each in lineages if each[0].first_token_ns is not None}
    answers = Counter(span for lineage in streamed.values() for span in lineage)
    requests: dict[OtlpSpan, list[OtlpSpan]] = {}
    # A request's answer is its last call that streamed.
    lineages.sort(key=lambda each: (each[0].first_token_ns is not None, each[0].start_ns))
    for lineage in lineages:
        depth = _request_depth(lineage, answers)
        requests[lineage[depth]] = lineage[: depth + 1]
        if depth + 1 < len(lineage) and not warnings:
            warnings.append(
                f"The span {lineage[depth + 1].name[:40]!r} is taken for a program, not a request, "
                "so its own time is left out. If it serves one, give it the span kind SERVER."
            )
    for root, lineage in requests.items():
        yield _record(trace_id if len(requests) == 1 else f"{trace_id}/{root.id}", lineage)


def _lineage(span: OtlpSpan, by_id: dict[str, OtlpSpan]) -> list[OtlpSpan]:
    """The span, and then those around it."""
    lineage = [span]
    while (parent := by_id.get(lineage[-1].parent_id)) and parent not in lineage:
        lineage.append(parent)
    return lineage


def _timed_call(lineage: list[OtlpSpan]) -> OtlpSpan:
    """Of calls inside one another, the outermost that saw a first token."""
    calls = [span for span in reversed(lineage) if span.is_call]
    return next((span for span in calls if span.first_token_ns), calls[0])


def _request_depth(lineage: list[OtlpSpan], answers: Counter[OtlpSpan]) -> int:
    """How far above a call its request began.

    At the outermost span that serves a request, if there is one. Otherwise at the outermost that
    is no program. A program's span has no GenAI kind, and either holds several answers with no tool
    run between them, or has done nothing when it starts the chain or agent that answers.
    """
    call_depth = max(depth for depth, span in enumerate(lineage) if span.is_call)
    if serving := [span for span in lineage[call_depth + 1 :] if span.serves_request]:
        return lineage.index(serving[-1])
    for depth, (inner, outer) in enumerate(pairwise(lineage[call_depth:]), call_depth):
        if outer.kind is not None:
            continue
        runs_tools = any(span.kind in _TOOL_KINDS for span in outer.children)
        has_worked = any(span.start_ns < inner.start_ns for span in outer.children)
        is_workflow = inner.kind is not None and not inner.is_call
        if (answers[outer] > answers[inner] > 0 and not runs_tools) or (
            is_workflow and not has_worked
        ):
            return depth
    return len(lineage) - 1


def _record(id: str, lineage: list[OtlpSpan]) -> Record:
    innermost, call, root = lineage[0], _timed_call(lineage), lineage[-1]

    def since_ms(at_ns: int) -> float:
        return (at_ns - root.start_ns) / 1e6

    def stages_in(parent: OtlpSpan, depth: int = 0) -> Iterator[Span]:
        """Frameworks wrap everything in chains, so only the innermost spans and retrieval count."""
        for span in parent.children if depth < MAX_NESTING else ():
            if span is call or span is root:
                continue
            is_retrieval = span.kind in _RETRIEVAL_KINDS or span.get("db.system", "db.system.name")
            is_wrapper = span.kind == "CHAIN" and span.children
            if span in lineage or (is_wrapper and not is_retrieval):
                yield from stages_in(span, depth + 1)
            else:
                name = "retrieval" if is_retrieval else "model call" if span.is_call else span.name
                inner = [] if is_retrieval or span.is_call else list(stages_in(span, depth + 1))
                yield Span(name, since_ms(span.start_ns), since_ms(span.end_ns), children=inner)

    ready_ms, end_ms = since_ms(call.start_ns), since_ms(call.end_ns)
    inside = [] if root is call else list(stages_in(root))
    stages, application_ms = charge(inside, ready_ms, end_ms)
    record = _call_record(id, root, call, innermost)
    record.stages, record.application_ms, record.e2e_ms = stages, application_ms, end_ms
    if call.first_token_ns is not None:
        record.ttft_ms = since_ms(call.first_token_ns)
        if (record.output_tokens or 0) > 1:
            record.mean_gap_ms = (end_ms - record.ttft_ms) / ((record.output_tokens or 0) - 1)
    if (visible_ms := call.ms("ttft.time_to_first_visible_token")) is not None:
        record.ttfv_ms = ready_ms + visible_ms

    def unix_s(ms: float | None) -> float | None:
        return None if ms is None else record.due_at + ms / 1000

    searching_ms, found_ms = retrieval_window(stages, ready_ms) or (None, None)
    record.marks = Marks(
        request_received_at=record.due_at,
        retrieval_started_at=unix_s(searching_ms),
        retrieval_completed_at=unix_s(found_ms),
        prompt_ready_at=unix_s(ready_ms),
        first_token_received_at=unix_s(record.ttft_ms),
        response_completed_at=unix_s(end_ms),
    )
    return record


def _server_timings(span: OtlpSpan) -> ServerTimings:
    """vLLM and SGLang give one name to different times: SGLang's prefill includes its queue.

    vLLM always tells its queue beside it. SGLang tells it only in spans, one level down.
    """
    queue_ms = span.ms("gen_ai.latency.time_in_queue", "ttft.server.queue")
    prefill_ms = span.ms("gen_ai.latency.time_in_model_prefill")
    if prefill_ms is None:
        return ServerTimings(queue_ms=queue_ms, prefill_ms=span.ms("ttft.server.prefill"))
    if queue_ms is not None:
        ttft_ms = span.ms(*FIRST_TOKEN_S) or math.inf
        if queue_ms + prefill_ms <= ttft_ms + _CLOCK_SLACK_MS:
            return ServerTimings(queue_ms=queue_ms, prefill_ms=prefill_ms)
    elif (queue_ms := _first_inner_ms(span, "prefill_waiting")) is None:
        if (forward_ms := _first_inner_ms(span, "prefill_forward")) is None:
            return ServerTimings()
        queue_ms = max(prefill_ms - forward_ms, 0)
    return ServerTimings(queue_ms=queue_ms, prefill_ms=max(prefill_ms - queue_ms, 0))


def _first_inner_ms(span: OtlpSpan, name: str) -> float | None:
    """Each rank of a parallel model repeats the span, and so does a request that is preempted."""
    inner = (each for thread in span.children for each in (thread, *thread.children))
    named = (each for each in inner if each.name == name)
    first = min(named, key=lambda each: each.start_ns, default=None)
    return (first.end_ns - first.start_ns) / 1e6 if first else None


def _call_record(id: str, root: OtlpSpan, call: OtlpSpan, innermost: OtlpSpan) -> Record:
    usage = "gen_ai.usage."
    return Record(
        id=root.text("ttft.id") or id,
        due_at=root.start_ns / 1e9,
        model=call.text("gen_ai.request.model", "gen_ai.response.model", "llm.model_name"),
        failure=Failure(FailureKind.ERROR, "The model's span has an error.")
        if call.has_failed
        else None,
        server=_server_timings(innermost),
        host=call.text("server.address"),
        region=root.text("ttft.region", "region", "cloud.region"),
        request_type=root.text("ttft.request_type", "request_type", "http.route"),
        input_tokens=call.count(
            f"{usage}input_tokens", f"{usage}prompt_tokens", "llm.token_count.prompt"
        ),
        output_tokens=call.count(
            f"{usage}output_tokens", f"{usage}completion_tokens", "llm.token_count.completion"
        ),
        cached_tokens=(call if call.get(*_CACHED) is not None else innermost).count(*_CACHED),
        reasoning_tokens=call.count(
            f"{usage}reasoning.output_tokens", "llm.token_count.completion_details.reasoning"
        ),
    )
