"""The few Prometheus series of vLLM, SGLang and llama.cpp that bear on TTFT."""

import math
import re

_QUANTITIES = {
    "vllm:num_requests_waiting": "waiting",
    "sglang:num_queue_reqs": "waiting",
    "llamacpp:requests_deferred": "waiting",
    "ttft_requests_waiting": "waiting",
    "vllm:num_requests_running": "running",
    "sglang:num_running_reqs": "running",
    "llamacpp:requests_processing": "running",
    "ttft_requests_running": "running",
    "vllm:request_queue_time_seconds_sum": "queued_s",
    "sglang:queue_time_seconds_sum": "queued_s",
    "ttft_queue_seconds_sum": "queued_s",
    "vllm:request_queue_time_seconds_count": "queued_requests",
    "sglang:queue_time_seconds_count": "queued_requests",
    "ttft_queue_seconds_count": "queued_requests",
    "vllm:prefix_cache_hits_total": "cached_tokens",
    "sglang:cached_tokens_total": "cached_tokens",
    "ttft_cached_tokens_total": "cached_tokens",
    "vllm:prefix_cache_queries_total": "prompt_tokens",
    "sglang:prompt_tokens_total": "prompt_tokens",
    "ttft_prompt_tokens_total": "prompt_tokens",
}
# One search, since parsing every line of a page of thousands would stall the load beside it.
_SAMPLE = re.compile(
    rf"^({'|'.join(_QUANTITIES)})(?:{{.*}})?[ \t]+([-+]?\d*\.?\d+(?:[eE][-+]?\d+)?)(?=\s|$)",
    re.MULTILINE,
)


def read_page(page: bytes) -> dict[str, float]:
    """Each quantity that the page has, summed over its labels."""
    totals: dict[str, float] = {}
    for name, value in _SAMPLE.findall(page.decode(errors="replace")):
        if math.isfinite(float(value)):
            totals[_QUANTITIES[name]] = totals.get(_QUANTITIES[name], 0.0) + float(value)
    return totals
