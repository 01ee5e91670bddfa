"""LiteLLM's spend logs, from its database or its API, and the payloads that its loggers write."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from ttft.inputs.formats.exports import (
    calls_in,
    count_of,
    has_fields,
    instants,
    names_ttft,
    object_in,
    timed_calls,
)
from ttft.inputs.formats.file import InputFile, Json
from ttft.inputs.outcomes import failure
from ttft.record.table import Columns

_HINT = (
    "Give a row for each request, as /spend/logs?summarize=false does. Only a streamed call has a "
    "completionStartTime before its endTime."
)


def recognises(file: InputFile) -> bool:
    if has_fields(file, "parent_observation_id"):  # Langfuse's, with LiteLLM's fields as metadata.
        return False
    if has_fields(file, "start_time", "completion_start_time"):
        return has_fields(file, "call_type") or has_fields(file, "spend")
    is_daily_sums = has_fields(file, "start_time", "spend", "models")
    return is_daily_sums and not names_ttft(file)


def read(file: InputFile) -> Columns:
    calls = calls_in(file, "LiteLLM", _calls, lists=("data",), first_token="completion_start_time")
    return timed_calls(file, "a spend log of LiteLLM", calls, _HINT)


def _calls(row: Json) -> Iterator[Json]:
    if "endtime" not in row and "completionstarttime" not in row:  # A page, or a day's sums.
        return
    metadata = object_in(row, "metadata")
    usage = object_in(metadata, "usage_object") or object_in(metadata, "additional_usage_values")
    error = object_in(row, "errorinformation") or object_in(metadata, "error_information")
    code = str(error.get("error_code"))
    has_failed = "failure" in (row.get("status"), metadata.get("status"))
    # LiteLLM has 0 for a count that it was not told.
    input_tokens = count_of(row.get("prompttokens")) or None
    cached_tokens = object_in(usage, "prompt_tokens_details").get("cached_tokens")
    cached_tokens = count_of(usage.get("cache_read_input_tokens") or cached_tokens)
    apart_tokens = (cached_tokens or 0) + (count_of(usage.get("cache_creation_input_tokens")) or 0)
    if input_tokens and apart_tokens > input_tokens:  # Anthropic's own count, without the cache.
        input_tokens += apart_tokens
    overhead_ms = object_in(row, "hiddenparams").get("litellm_overhead_time_ms")
    is_replayed = str(row.get("cachehit")).lower() == "true"  # A whole answer, not a prefix.
    yield instants(row["starttime"], row.get("completionstarttime"), row.get("endtime")) | {
        "id": row.get("requestid") or row.get("id"),
        "model": row.get("model"),
        "host": urlsplit(row.get("apibase") or "").netloc.rpartition("@")[2] or None,
        "failure": failure(has_failed, int(code) if code.isdecimal() else None),
        "gateway_ms": metadata.get("litellm_overhead_time_ms") or overhead_ms,
        "retries": metadata.get("attempted_retries"),
        "input_tokens": input_tokens,
        "cached_tokens": cached_tokens,
        "output_tokens": count_of(row.get("completiontokens")) or None,
        "reasoning_tokens": object_in(usage, "completion_tokens_details").get("reasoning_tokens"),
        "tags": {"response_cache": "hit"} if is_replayed else None,
    }
