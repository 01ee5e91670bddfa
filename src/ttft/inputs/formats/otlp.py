"""OpenTelemetry traces as OTLP JSON, in the GenAI, OpenInference or OpenLLMetry conventions."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ttft.errors import InputError
from ttft.inputs.documents import json_values
from ttft.inputs.formats.file import SHAPE_ERRORS, InputFile, Json
from ttft.inputs.formats.otlp_requests import FIRST_TOKEN_S, OtlpSpan, records_of
from ttft.inputs.text import read_text
from ttft.record.critical_path import retrieval_window
from ttft.record.record import Record
from ttft.record.table import Columns
from ttft.record.tabulate import tabulate

__all__ = ["FIRST_TOKEN_S", "attributes_of", "field_of", "read", "recognises"]

_FIRST_TOKEN_EVENT = re.compile(r"(?i)first.*(token|chunk)|new.?token|completion\.chunk")
# Protobuf's JSON writes an enum as its number or as its name.
_ERROR_CODES = (2, "STATUS_CODE_ERROR")
_SERVING_SPAN_KINDS = (2, "SPAN_KIND_SERVER", 5, "SPAN_KIND_CONSUMER")


def recognises(file: InputFile) -> bool:
    return file.has_key("resourceSpans", "resource_spans", "scopeSpans")


def read(file: InputFile) -> Columns:
    path, warnings = file.path, file.run.warnings
    traces: dict[str, list[OtlpSpan]] = defaultdict(list)
    line = 1
    try:
        for line, export in json_values(read_text(path), path):  # noqa: B007 (an error names it)
            for trace_id, span in _spans(export):
                traces[trace_id].append(span)
        records = [each for id, spans in traces.items() for each in records_of(id, spans, warnings)]
    except SHAPE_ERRORS as error:
        raise InputError(f"{path}, line {line}: not as OTLP JSON is written ({error!r}).") from None
    if not records:
        raise InputError(f"{path} has no span of a model call (with gen_ai.* or llm.* attributes).")
    if untimed := [record for record in records if record.ok and record.ttft_ms is None]:
        lack = (
            f"{len(untimed):,} of {len(records):,} traces have no first-token time: the model's "
            "span needs the attribute gen_ai.response.time_to_first_chunk, or a first-token event. "
            f"A call that is not streamed has neither. {_what_is_known(untimed[0])}"
        )
        if len(untimed) == len(records):
            raise InputError(f"{path}: {lack}")
        warnings.append(lack)
    timed = (record for record in records if not record.ok or record.ttft_ms is not None)
    return tabulate(timed, file.is_wide)


def _what_is_known(record: Record) -> str:
    before_ms = sum(stage.charged_ms for stage in record.stages) + (record.application_ms or 0.0)
    window = retrieval_window(record.stages, before_ms)
    retrieval = f", {window[1] - window[0]:,.0f} ms of it in retrieval" if window else ""
    call_ms = (record.e2e_ms or 0.0) - before_ms
    return (
        f"The first spent {before_ms:,.0f} ms before the call{retrieval}, "
        f"and {call_ms:,.0f} ms in the whole call."
    )


def field_of(message: Json, name: str) -> Any:
    """Protobuf's JSON allows both spellings."""
    return message.get(name) or message.get(re.sub("([A-Z])", r"_\1", name).lower())


def attributes_of(holder: Json) -> Json:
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


def _spans(export: Any) -> Iterator[tuple[str, OtlpSpan]]:
    for resource in field_of(export, "resourceSpans") or export.get("batches") or ():
        shared = attributes_of(resource.get("resource") or {})
        for scope in field_of(resource, "scopeSpans") or ():
            for raw in scope.get("spans") or ():
                events = (
                    e for e in raw.get("events") or () if _FIRST_TOKEN_EVENT.search(e["name"])
                )
                span = OtlpSpan(
                    id=field_of(raw, "spanId"),
                    parent_id=field_of(raw, "parentSpanId") or "",
                    name=str(raw.get("name", "")),
                    start_ns=int(field_of(raw, "startTimeUnixNano")),
                    end_ns=int(field_of(raw, "endTimeUnixNano")),
                    attributes=shared | attributes_of(raw),
                    first_token_ns=min(
                        (int(field_of(e, "timeUnixNano")) for e in events), default=None
                    ),
                    has_failed=(raw.get("status") or {}).get("code") in _ERROR_CODES,
                    is_served=raw.get("kind") in _SERVING_SPAN_KINDS,
                )
                if (first_ms := span.ms(*FIRST_TOKEN_S)) is not None:
                    span.first_token_ns = span.start_ns + round(first_ms * 1e6)
                yield str(field_of(raw, "traceId")), span
