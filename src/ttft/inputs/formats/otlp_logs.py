"""OpenTelemetry logs as OTLP JSON: an event for each model call, as coding agents write."""

from collections.abc import Iterator

from ttft.inputs.formats.exports import calls_in, count_of, moment_s, timed_calls
from ttft.inputs.formats.file import InputFile, Json
from ttft.inputs.formats.otlp import FIRST_TOKEN_S, attributes_of, field_of
from ttft.inputs.names import first_of
from ttft.inputs.outcomes import failure
from ttft.record.table import Columns

# Claude Code's names, then those of Codex and Gemini CLI, then the GenAI conventions'.
_INPUT = ("input_tokens", "input_token_count", "gen_ai.usage.input_tokens")
_OUTPUT = ("output_tokens", "output_token_count", "gen_ai.usage.output_tokens")
_CACHED = (
    "cache_read_tokens",
    "cached_token_count",
    "cached_content_token_count",
    "gen_ai.usage.cache_read.input_tokens",
)
_REASONING = ("reasoning_token_count", "gen_ai.usage.reasoning.output_tokens")
_STATUS = ("status_code", "http.response.status_code")
_ERROR = ("error", "error.message", "error.type")
_CALL_EVENTS = ("api_request", "api_response", "sse_event", "inference.operation.details")
_HINT = (
    "A call's event needs the attribute ttft_ms. For a client that writes none, point it at "
    "`ttft proxy URL --out traffic.jsonl`, and give that file."
)


def recognises(file: InputFile) -> bool:
    return file.has_key("resourceLogs", "resource_logs")


def read(file: InputFile) -> Columns:
    return timed_calls(file, "an OTLP log", calls_in(file, "OTLP JSON", _calls), _HINT)


def _calls(export: Json) -> Iterator[Json]:
    for resource in export.get("resourcelogs") or ():
        for scope in field_of(resource, "scopeLogs") or ():
            for event in field_of(scope, "logRecords") or ():
                if call := _call(event):
                    yield call


def _call(event: Json) -> Json | None:
    """None for an event of anything else, such as a tool's result."""
    told = attributes_of(event)
    body = field_of(event.get("body") or {}, "stringValue")
    name = str(told.get("event.name") or field_of(event, "eventName") or body)
    ttft_ms = _ms(told.get("ttft_ms"))
    if ttft_ms is None and (ttft_s := first_of(told, FIRST_TOKEN_S)) is not None:
        ttft_ms = 1000 * float(ttft_s)
    is_of_call = ttft_ms is not None or name.endswith(_CALL_EVENTS)
    has_failed = name.endswith("api_error") or (is_of_call and bool(first_of(told, _ERROR)))
    input_tokens = count_of(first_of(told, _INPUT))
    if not has_failed and not (is_of_call and (ttft_ms or input_tokens) is not None):
        return None
    if input_tokens is not None:  # Claude Code has Anthropic's count, which leaves these out.
        apart = ("cache_read_tokens", "cache_creation_tokens")
        input_tokens += sum(count_of(told.get(each)) or 0 for each in apart)
    status = str(first_of(told, _STATUS))
    # That of a stream's event is the time since the event before it.
    e2e_ms = None if name.endswith("sse_event") else _ms(told.get("duration_ms"))
    times_ns = (field_of(event, "timeUnixNano"), field_of(event, "observedTimeUnixNano"))
    ended_s = next(filter(None, map(moment_s, times_ns)), None)
    return {
        "id": told.get("request_id"),
        "due_at": ended_s and ended_s - (e2e_ms or ttft_ms or 0) / 1000,
        "model": first_of(told, ("model", "gen_ai.request.model")),
        "failure": failure(has_failed, int(status) if status.isdecimal() else None),
        "ttft_ms": ttft_ms,
        "e2e_ms": e2e_ms,
        "input_tokens": input_tokens,
        "cached_tokens": count_of(first_of(told, _CACHED)),
        "output_tokens": count_of(first_of(told, _OUTPUT)),
        "reasoning_tokens": count_of(first_of(told, _REASONING)),
    }


def _ms(value: str | float | None) -> float | None:
    return None if value is None else float(value)
