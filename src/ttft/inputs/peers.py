"""The per-request results of `vllm bench serve`, AIPerf and GuideLLM."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from ttft.errors import InputError
from ttft.inputs.documents import json_values, read_text
from ttft.record.record import Failure, FailureKind, Record

Json = dict[str, Any]
Reader = Callable[[Json, str], Iterator[Json]]

_TO_MS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}


def reader_for(head: str) -> Reader | None:
    if '"metrics"' in head and ('"x_request_id"' in head or '"record_processor_id"' in head):
        return _aiperf
    if '"guidellm_version"' in head or '"generative_benchmark"' in head or '"benchmarks"' in head:
        return _guidellm
    if '"num_prompts"' in head or '"ttfts"' in head or '"mean_ttft_ms"' in head:
        return _vllm
    if '"aiperf_version"' in head or ('"request_throughput"' in head and '"unit"' in head):
        return _aiperf_summary
    return None


def checked(reader: Reader, path: Path) -> Iterator[Record]:
    for line, document in json_values(read_text(path), path):
        try:
            assert isinstance(document, dict), "expected an object"
            for number, fields in enumerate(reader(document, str(path)), 1):
                known = {name: value for name, value in fields.items() if value is not None}
                defaults = {"id": f"request {number}", "due_at": float("nan")}
                yield msgspec.convert(defaults | known, Record, strict=False)
        except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
            tool = {_aiperf: "AIPerf", _guidellm: "GuideLLM"}.get(reader, "vllm bench serve")
            raise InputError(f"{path}, line {line}: not as {tool} writes it ({error!r}).") from None


def _failure(error: object, status: object = None) -> Failure | None:
    """A tool's message may quote a prompt or a key, so only its kind is kept."""
    if not error:
        return None
    kinds: dict[object, FailureKind] = {429: FailureKind.RATE_LIMIT, 503: FailureKind.OVERLOADED}
    code = status if isinstance(status, int) else None
    message = f"The file records an error{f' with code {code}' if code else ''}."
    return Failure(kinds.get(status, FailureKind.ERROR), message, code)


def _vllm(result: Json, path: str) -> Iterator[Json]:
    if "ttfts" not in result:
        raise InputError(
            f"{path} holds only vLLM's summary, and no `ttfts` for each request. "
            "Run `vllm bench serve` with --save-result --save-detailed."
        )
    nothing = [None] * len(result["ttfts"])
    names = ("start_times", "input_lens", "output_lens", "itls", "errors")
    rows = zip(result["ttfts"], *(result.get(name) or nothing for name in names), strict=True)
    for ttft_s, start_s, input_tokens, output_tokens, gaps_s, error in rows:
        yield {
            "due_at": start_s or None,  # On a monotonic clock; 0 if it was never sent.
            "model": result.get("model_id"),
            "server_kind": "vLLM" if result.get("backend") == "vllm" else None,
            "failure": _failure(error),
            "ttft_ms": None if error else 1000 * ttft_s,
            "e2e_ms": None if error or gaps_s is None else 1000 * (ttft_s + sum(gaps_s)),
            "token_gaps_ms": [1000 * gap_s for gap_s in gaps_s or ()],
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
        }


def _aiperf_summary(_: Json, path: str) -> Iterator[Json]:
    raise InputError(f"{path} holds only AIPerf's summary. Give its profile_export.jsonl.")


def _aiperf(row: Json, _: str) -> Iterator[Json]:
    about, metrics, error = row["metadata"], row["metrics"], row.get("error") or {}

    def value(*names: str) -> Any:
        """The names are those of the current schema, then of the early one."""
        metric = next((metrics[name] for name in names if name in metrics), None)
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
    yield {
        "id": about.get("x_request_id"),
        "due_at": started_ns / 1e9,
        "warmup": (about.get("benchmark_phase") or about.get("credit_phase")) == "warmup",
        "failure": _failure(error or about.get("was_cancelled"), error.get("code")),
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


def _guidellm(report: Json, path: str) -> Iterator[Json]:
    rows = [
        (number, benchmark, row, outcome)
        for number, benchmark in enumerate(report["benchmarks"], 1)
        for outcome in ("successful", "errored", "incomplete")
        for row in benchmark["requests"].get(outcome) or ()
    ]
    if not rows:
        raise InputError(
            f"{path} holds only GuideLLM's summaries: its lists of requests are empty. "
            "Give a report that keeps them."
        )
    for number, benchmark, row, outcome in rows:
        ttft_ms, latency_s = row.get("time_to_first_token_ms"), row.get("request_latency")
        # One that was cut off by the end of the run says nothing, unless it had begun to answer.
        if outcome == "incomplete" and not ttft_ms:
            continue
        yield {
            "id": row.get("request_id"),
            "due_at": row.get("request_start_time") or row.get("start_time"),
            "model": ((benchmark.get("config") or {}).get("backend") or {}).get("model"),
            "step": f"benchmark {number}",
            "failure": _failure(outcome == "errored"),
            "hung_up": outcome == "incomplete",
            "ttft_ms": ttft_ms,
            "ttfv_ms": row.get("time_to_first_output_token_ms"),
            "e2e_ms": 1000 * latency_s if latency_s and outcome == "successful" else None,
            "mean_gap_ms": row.get("inter_token_latency_ms"),
            "input_tokens": row.get("prompt_tokens"),
            "cached_tokens": row.get("cached_tokens"),
            "output_tokens": row.get("output_tokens"),
        }
