"""Langfuse's observations: an export from its tables or to blob storage, or pages of its API."""

from collections.abc import Iterator

from ttft.inputs.formats.exports import (
    calls_in,
    count_of,
    has_fields,
    instants,
    moment_s,
    names_ttft,
    object_in,
    timed_calls,
)
from ttft.inputs.formats.file import InputFile, Json
from ttft.inputs.names import first_of
from ttft.inputs.outcomes import failure
from ttft.record.table import Columns
from ttft.units import counted

_CACHED = ("input_cached_tokens", "input_cache_read", "cache_read_input_tokens")
_REASONING = ("output_reasoning_tokens", "output_reasoning")
_HINT = (
    "Export observations of the type GENERATION, rather than traces. Only a streamed call has the "
    "completion_start_time, before its end, that ttft needs."
)


def recognises(file: InputFile) -> bool:
    if has_fields(file, "start_time", "completion_start_time"):
        return "GENERATION" in file.head or has_fields(file, "trace_id", "level")
    if has_fields(file, "start_time", "parent_observation_id", "time_to_first_token"):
        return True
    if names_ttft(file):
        return False
    is_untimed = "GENERATION" in file.head and has_fields(file, "trace_id", "start_time")
    return is_untimed or has_fields(file, "html_path") or has_fields(file, "bookmarked", "public")


def read(file: InputFile) -> Columns:
    others = 0

    def calls_of(row: Json) -> Iterator[Json]:
        nonlocal others
        if "starttime" not in row or "observations" in row:  # A page, or a trace.
            return
        if str(row.get("type") or "GENERATION").strip().upper() == "GENERATION":
            yield _call(row)
        else:
            others += 1

    calls = calls_in(
        file,
        "Langfuse",
        calls_of,
        lists=("data", "traces", "observations"),
        first_token="completion_start_time",
    )
    columns = timed_calls(file, "an export of Langfuse", calls, _HINT)
    if others:
        file.run.warnings.append(
            f"Left out {counted(others, 'observation')} of other types than GENERATION. Each wait "
            "begins with its model call, so it has none of the retrieval or other work before that."
        )
    return columns


def _call(row: Json) -> Json:
    details = object_in(row, "usagedetails")
    usage = {kind: count_of(count) or 0 for kind, count in details.items()}
    older = object_in(row, "usage")
    input_tokens = first_of(row, ("prompttokens", "inputusage")) or older.get("input")
    output_tokens = first_of(row, ("completiontokens", "outputusage")) or older.get("output")
    return instants(row["starttime"], _first_token(row), row.get("endtime")) | {
        "id": row.get("id"),
        "model": first_of(row, ("model", "providedmodelname")),
        "failure": failure(row.get("level") == "ERROR"),
        # Langfuse has 0 for a count that it was not told.
        "input_tokens": _tokens(usage, "input") or count_of(input_tokens) or None,
        "output_tokens": _tokens(usage, "output") or count_of(output_tokens) or None,
        "cached_tokens": first_of(usage, _CACHED),
        "reasoning_tokens": first_of(usage, _REASONING),
        "tags": {name: str(row[name]) for name in ("name", "environment") if row.get(name)},
    }


def _first_token(row: Json) -> object:
    """The API's second version gives only the groups of fields that were asked for."""
    if "completionstarttime" in row or not row.get("timetofirsttoken"):
        return row.get("completionstarttime")
    start_s = moment_s(row["starttime"])
    return start_s and f"{start_s + float(row['timetofirsttoken']):.3f}"  # Its times are whole ms.


def _tokens(usage: dict[str, int], side: str) -> int:
    """Each token is of one kind, so `input` lacks the cached ones, unless the total says not."""
    if side in usage and usage.get("total") == usage.get("input", 0) + usage.get("output", 0):
        return usage[side]
    return sum(count for kind, count in usage.items() if side in kind)
