"""The few Prometheus series of vLLM, SGLang, llama.cpp and ttft serve that bear on TTFT."""

import math
import re

from ttft.record.run import ServerKind

_SERIES = {
    "waiting": "vllm:num_requests_waiting sglang:num_queue_reqs llamacpp:requests_deferred "
    "ttft_requests_waiting",
    "running": "vllm:num_requests_running sglang:num_running_reqs llamacpp:requests_processing "
    "ttft_requests_running",
    "cached_tokens": "vllm:prefix_cache_hits_total sglang:cached_tokens_total "
    "ttft_cached_tokens_total",
    "looked_up_tokens": "vllm:prefix_cache_queries_total",
    "prompt_tokens": "vllm:prompt_tokens_total sglang:prompt_tokens_total ttft_prompt_tokens_total",
    "prefilled_tokens": "llamacpp:prompt_tokens_total",
    "prefilling_s": "llamacpp:prompt_seconds_total",
}
# Each gives a quantity ending in _sum, and one in _count.
_HISTOGRAMS = {
    "ttft": "vllm:time_to_first_token_seconds sglang:time_to_first_token_seconds "
    "ttft_time_to_first_token_seconds",
    "queue": "vllm:request_queue_time_seconds sglang:queue_time_seconds ttft_queue_seconds",
    "prefill": "vllm:request_prefill_time_seconds ttft_prefill_seconds",
}
_QUANTITIES = {name: quantity for quantity, names in _SERIES.items() for name in names.split()} | {
    name + ending: quantity + ending
    for quantity, names in _HISTOGRAMS.items()
    for name in names.split()
    for ending in ("_sum", "_count")
}
_SERVERS = {
    "vllm": ServerKind.VLLM,
    "sglang": ServerKind.SGLANG,
    "llamacpp": ServerKind.LLAMA_SERVER,
    "ttft": ServerKind.TTFT,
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


def server_of(page: bytes) -> ServerKind:
    sample = _SAMPLE.search(page.decode(errors="replace"))
    return _SERVERS[re.split("[:_]", sample[1])[0]] if sample else ServerKind.UNKNOWN
