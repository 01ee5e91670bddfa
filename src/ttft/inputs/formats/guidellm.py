"""GuideLLM's report: benchmarks, each with lists of its requests by outcome."""

from collections.abc import Iterator

from ttft.inputs.formats.file import InputFile, Json, SummaryOnlyError, counted_from_due
from ttft.inputs.outcomes import failure
from ttft.record.table import Columns

# These have no schedule: a request's target is the start of the run, or the end of another.
_CLOSED_LOOPS = ("synchronous", "concurrent", "throughput")


def recognises(file: InputFile) -> bool:
    return file.has_key("guidellm_version", "generative_benchmark", "benchmarks")


def read(file: InputFile) -> Columns:
    return file.from_json("GuideLLM", _requests)


def _requests(report: Json) -> Iterator[Json]:
    rows = [
        (number, benchmark, row, outcome)
        for number, benchmark in enumerate(report["benchmarks"], 1)
        for outcome in ("successful", "errored", "incomplete")
        for row in benchmark["requests"].get(outcome) or ()
    ]
    if not rows:
        raise SummaryOnlyError(
            "holds only GuideLLM's summaries: its lists of requests are empty. "
            "Give a report that keeps them."
        )
    for number, benchmark, row, outcome in rows:
        ttft_ms, latency_s = row.get("time_to_first_token_ms"), row.get("request_latency")
        # One that was cut off by the end of the run says nothing, unless it had begun to answer.
        if outcome == "incomplete" and not ttft_ms:
            continue
        config = benchmark.get("config") or {}
        strategy = config.get("strategy") or {}
        started_s = row.get("request_start_time") or row.get("start_time")
        target_s = ((row.get("info") or {}).get("timings") or {}).get("targeted_start")
        is_scheduled = strategy.get("type_") not in (None, *_CLOSED_LOOPS)
        lag_s = started_s - target_s if is_scheduled and started_s and target_s else None
        fields = {
            "id": row.get("request_id"),
            "due_at": started_s,
            "model": (config.get("backend") or {}).get("model"),
            "step": f"benchmark {number}",
            "failure": failure(outcome == "errored"),
            "hung_up": outcome == "incomplete",
            "ttft_ms": ttft_ms,
            "ttfv_ms": row.get("time_to_first_output_token_ms"),
            "e2e_ms": 1000 * latency_s if latency_s and outcome == "successful" else None,
            "mean_gap_ms": row.get("inter_token_latency_ms"),
            "input_tokens": row.get("prompt_tokens"),
            "cached_tokens": row.get("cached_tokens"),
            "output_tokens": row.get("output_tokens"),
            "concurrency": 1 if strategy.get("type_") == "synchronous" else strategy.get("streams"),
        }
        yield counted_from_due(fields, lag_s)
