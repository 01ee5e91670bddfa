"""AIPerf's profile_export.jsonl: a line for each request."""

from collections.abc import Iterator
from typing import Any

from ttft.inputs.formats.file import InputFile, Json, SummaryOnlyError, counted_from_due
from ttft.inputs.names import first_of
from ttft.inputs.outcomes import failure
from ttft.record.table import Columns

_TO_MS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}


def recognises(file: InputFile) -> bool:
    has_requests = file.has_key("metrics") and file.has_key("x_request_id", "record_processor_id")
    has_summary = file.has_key("request_throughput") and file.has_key("unit")
    return has_requests or has_summary or file.has_key("aiperf_version")


def read(file: InputFile) -> Columns:
    return file.from_json("AIPerf", _requests)


def _requests(row: Json) -> Iterator[Json]:
    if "metrics" not in row and "metadata" not in row:
        raise SummaryOnlyError("holds only AIPerf's summary. Give its profile_export.jsonl.")
    about, metrics = row["metadata"], row["metrics"]
    error = row.get("error") or {}

    def value(*names: str) -> Any:
        """The names are those of the current schema, then of the early one."""
        metric = first_of(metrics, names)
        if metric is None or metric["unit"] not in _TO_MS:
            return metric and metric["value"]
        found, factor = metric["value"], _TO_MS[metric["unit"]]
        return [each * factor for each in found] if isinstance(found, list) else found * factor

    started_ms = value("min_request_timestamp")
    started_ns = about.get("request_start_ns") or (started_ms or 0) * 1e6 or about["timestamp_ns"]
    reasoning_tokens = value("usage_reasoning_tokens", "reasoning_token_count")
    answer_tokens = value("output_token_count")
    output_tokens = value("usage_completion_tokens", "output_sequence_length")
    is_new = value("http_req_connection_reused") == 0
    fields = {
        "id": about.get("x_request_id"),
        "due_at": started_ns / 1e9,
        "warmup": (about.get("benchmark_phase") or about.get("credit_phase")) == "warmup",
        "failure": failure(error or about.get("was_cancelled"), error.get("code")),
        "ttft_ms": value("time_to_first_token", "ttft"),
        "ttfv_ms": value("time_to_first_output_token"),
        "e2e_ms": value("request_latency"),
        "connect_ms": value("http_req_connecting") if is_new else None,
        "token_gaps_ms": value("inter_chunk_latency"),
        # The server's own count includes the chat template.
        "input_tokens": value("usage_prompt_tokens", "input_sequence_length"),
        "cached_tokens": value("usage_prompt_cache_read_tokens"),
        "output_tokens": output_tokens
        or (answer_tokens and answer_tokens + (reasoning_tokens or 0)),
        "reasoning_tokens": reasoning_tokens,
        "reasoning_events": value("reasoning_token_count"),  # Counted from the stream.
    }
    issued_ns = about.get("credit_issued_ns")  # When its rate limiter let the request go.
    yield counted_from_due(fields, (started_ns - issued_ns) / 1e9 if issued_ns else None)
