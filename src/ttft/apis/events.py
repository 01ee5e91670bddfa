"""What each API's events mean. A reader takes one decoded event and updates the reading."""

import math
from typing import Any

from ttft.apis.reading import Reading
from ttft.record.record import ServerTimings

Event = dict[str, Any]


def _count(fields: Event | None, name: str) -> int | None:
    value = fields.get(name) if isinstance(fields, dict) else None
    return int(value) if isinstance(value, int | float) and 0 <= value < 1 << 40 else None


def _ms(fields: Event, name: str, units_per_ms: float = 1) -> float | None:
    value = fields.get(name)
    if isinstance(value, int | float) and 0 <= value < math.inf:
        return round(value / units_per_ms, 3)
    return None


def read_openai(event: Event, reading: Reading) -> None:
    """Chat and plain completions."""
    for choice in event.get("choices") or ():
        if delta := choice.get("delta"):
            content = delta.get("content")
            if len(delta) > 1 or not content:
                _read_other_deltas(delta, reading)
            if isinstance(content, list):
                _read_content_parts(content, reading)
            elif content:
                reading.on_text(content)
        elif text := choice.get("text"):
            reading.on_text(text)
        if reason := choice.get("finish_reason"):
            if reason == "error":
                reading.error = "the answer finished with reason 'error'"
            reading.on_end()
    if usage := event.get("usage"):
        _read_usage(usage, "prompt", "completion", reading)
    if timings := event.get("timings"):  # llama.cpp, and ttft serve with more fields
        reading.server = ServerTimings(
            tokenize_ms=_ms(timings, "tokenize_ms"),
            queue_ms=_ms(timings, "queue_ms"),
            prefill_ms=_ms(timings, "prompt_ms"),
            decode_ms=_ms(timings, "predicted_ms"),
            transfer_ms=_ms(timings, "transfer_ms"),
        )
        if reading.cached_tokens is None:
            reading.cached_tokens = _count(timings, "cache_n")
    elif metrics := event.get("metrics"):  # vLLM, whose TTFT starts at scheduling
        reading.server = ServerTimings(
            queue_ms=_ms(metrics, "queue_time_ms"),
            prefill_ms=_ms(metrics, "time_to_first_token_ms"),
            decode_ms=_ms(metrics, "generation_time_ms"),
        )


def _read_other_deltas(delta: Event, reading: Reading) -> None:
    details = delta.get("reasoning_details") or ()
    if (
        delta.get("reasoning_content")
        or delta.get("reasoning")
        or any(detail.get("text") or detail.get("summary") for detail in details)
    ):
        reading.on_reasoning()
    calls = [call.get("function") or call.get("custom") for call in delta.get("tool_calls") or ()]
    calls.append(delta.get("function_call"))
    if delta.get("refusal") or any(
        call and (call.get("name") or call.get("arguments") or call.get("input")) for call in calls
    ):
        reading.on_action()


def _read_content_parts(parts: list[Event], reading: Reading) -> None:
    for part in parts:
        if part.get("thinking"):
            reading.on_reasoning()
        elif text := part.get("text"):
            reading.on_text(text)


def _read_usage(usage: Event, input_name: str, output_name: str, reading: Reading) -> None:
    reading.input_tokens = _count(usage, f"{input_name}_tokens")
    reading.output_tokens = _count(usage, f"{output_name}_tokens")
    reading.reasoning_tokens = _count(
        usage.get(f"{output_name}_tokens_details"), "reasoning_tokens"
    )
    cached_tokens = _count(usage.get(f"{input_name}_tokens_details"), "cached_tokens")
    if cached_tokens is not None:
        reading.cached_tokens = cached_tokens


def read_responses(event: Event, reading: Reading) -> None:
    kind, delta = event.get("type", "").removeprefix("response."), event.get("delta")
    match kind:
        case "output_text.delta" if delta:
            reading.on_text(delta)
        case "reasoning_text.delta" | "reasoning_summary_text.delta" if delta:
            reading.on_reasoning()
        case "function_call_arguments.delta" | "custom_tool_call_input.delta" | "refusal.delta":
            if delta:
                reading.on_action()
        case "output_item.added":
            item = event.get("item") or {}
            if item.get("type") in ("function_call", "custom_tool_call") and item.get("name"):
                reading.on_action()
        case "completed" | "incomplete" | "failed":
            response = event.get("response") or {}
            if usage := response.get("usage"):
                _read_usage(usage, "input", "output", reading)
            if kind == "failed":
                read_error(response.get("error") or "the response failed", reading)
            reading.on_end()
        case "error":
            read_error(event, reading)


def read_anthropic(event: Event, reading: Reading) -> None:
    match event.get("type"):
        case "content_block_delta" | "content_block_start":
            part = event.get("delta") or event.get("content_block") or {}
            if text := part.get("text"):
                reading.on_text(text)
            elif part.get("thinking"):
                reading.on_reasoning()
            elif part.get("partial_json") or part.get("name"):
                reading.on_action()
        case "message_start":
            _read_anthropic_input((event.get("message") or {}).get("usage"), reading)
        case "message_delta":
            usage = event.get("usage") or {}
            _read_anthropic_input(usage, reading)
            reading.output_tokens = _count(usage, "output_tokens")
            reading.reasoning_tokens = _count(usage.get("output_tokens_details"), "thinking_tokens")
            if (event.get("delta") or {}).get("stop_reason") == "refusal":
                _on_bare_refusal(reading)
        case "message_stop":
            reading.on_end()


def _read_anthropic_input(usage: Event | None, reading: Reading) -> None:
    """Its `input_tokens` leaves out what the cache read and wrote."""
    read_tokens = _count(usage, "cache_read_input_tokens")
    if read_tokens is not None:
        reading.cached_tokens = read_tokens
    if (plain_tokens := _count(usage, "input_tokens")) is not None:
        written_tokens = _count(usage, "cache_creation_input_tokens")
        total = plain_tokens + (reading.cached_tokens or 0) + (written_tokens or 0)
        reading.input_tokens = max(total, reading.input_tokens or 0)


def _on_bare_refusal(reading: Reading) -> None:
    """A refusal with no text is the user's first sight of an answer, if nothing came before."""
    if reading.first_visible_ns is None:
        reading.on_action()


def read_gemini(event: Event, reading: Reading) -> None:
    for candidate in event.get("candidates") or ():
        for part in (candidate.get("content") or {}).get("parts") or ():
            if part.get("functionCall"):
                reading.on_action()
            elif part.get("text") and part.get("thought"):
                reading.on_reasoning()
            elif text := part.get("text"):
                reading.on_text(text)
        if reason := candidate.get("finishReason"):
            if reason == "SAFETY":
                _on_bare_refusal(reading)
            reading.on_end()
    if (event.get("promptFeedback") or {}).get("blockReason"):
        _on_bare_refusal(reading)
        reading.on_end()
    if usage := event.get("usageMetadata"):
        reading.input_tokens = _count(usage, "promptTokenCount")
        reading.cached_tokens = _count(usage, "cachedContentTokenCount")
        reading.reasoning_tokens = _count(usage, "thoughtsTokenCount")
        answer_tokens = _count(usage, "candidatesTokenCount")
        if answer_tokens is not None or reading.reasoning_tokens is not None:
            reading.output_tokens = (answer_tokens or 0) + (reading.reasoning_tokens or 0)


def read_ollama(event: Event, reading: Reading) -> None:
    message = event.get("message") or {"content": event.get("response")}  # Or /api/generate's.
    if message.get("thinking") or event.get("thinking"):
        reading.on_reasoning()
    if text := message.get("content"):
        reading.on_text(text)
    if message.get("tool_calls"):
        reading.on_action()
    if event.get("done"):
        reading.input_tokens = _count(event, "prompt_eval_count")
        reading.cached_tokens = _count(event, "prompt_eval_cached_count")
        reading.output_tokens = _count(event, "eval_count")
        reading.server = ServerTimings(
            load_ms=_ms(event, "load_duration", 1e6),
            prefill_ms=_ms(event, "prompt_eval_duration", 1e6),
            decode_ms=_ms(event, "eval_duration", 1e6),
            total_ms=_ms(event, "total_duration", 1e6),
        )
        reading.on_end()


def read_error(error: object, reading: Reading) -> None:
    reading.error, reading.error_status = describe_error(error)


def describe_error(error: object) -> tuple[str, int | None]:
    """Dig the message and any HTTP status out of an error, however the server nested it."""
    status = None
    for _ in range(6):
        if isinstance(error, list) and error:
            error = error[0]
        elif isinstance(error, dict):
            if error.get("type") == "overloaded_error":
                status = 529
            else:
                codes = (error.get("code"), error.get("status"))
                status = next((code for code in codes if isinstance(code, int)), status)
            names = ("error", "message", "detail", "msg", "type")
            error = next((error[name] for name in names if error.get(name)), None)
    return error if isinstance(error, str) else "no reason given", status
