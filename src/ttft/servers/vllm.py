"""vLLM, checked against 0.35."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from ttft.apis.request import Body
from ttft.record.run import ServerFacts
from ttft.schedule.policy import Policy
from ttft.servers.caching import CacheRules
from ttft.servers.remedy import Advice, Flags, Lever, RequestField
from ttft.servers.runtime import Device, Runtime, Setup, datacentre_variations
from ttft.servers.server import Levers, Server

_NAME = "vLLM"
_LEAST_TOKENS_TO_HALVE = 512


def _levers(amount: str) -> Levers:
    return {
        Lever.KEEP_LOADED: [
            Advice(
                "Send a warm-up request before the replica takes traffic, and keep one replica "
                "running."
            )
        ],
        Lever.THINKING_OFF: [RequestField("chat_template_kwargs", {"enable_thinking": False})],
        Lever.SLOTS: [Flags(_NAME, add=("--max-num-seqs", amount), note="More will do as well.")],
        Lever.SHORT_PROMPTS_FIRST: [Flags(_NAME, add=("--long-prefill-token-threshold", "512"))],
        Lever.FASTER_PREFILL: [
            Advice("Use a smaller or FP8 model, or more GPUs with --tensor-parallel-size.")
        ],
        Lever.CONTEXT: [
            Flags(_NAME, add=("--max-model-len", amount)),
            RequestField("truncate_prompt_tokens", None),
        ],
        Lever.PREFIX_CACHE: [Flags(_NAME, add=("--enable-prefix-caching",))],
    }


def _read_version(page: Body, model: str, now: datetime, facts: ServerFacts) -> None:
    facts.version = page.get("version")


def _defaults(device: Device) -> Setup:
    is_large = device.memory_gb >= 70 and "A100" not in device.name
    tokens = 8192 if is_large else 2048
    if device.memory_gb >= 160:
        tokens = 16_384
    return Setup(policy=Policy.DECODE_FIRST, slots=1024 if is_large else 256, batch_tokens=tokens)


def _with_half_chunks(plain: Setup) -> Iterator[Setup]:
    if plain.batch_tokens and plain.batch_tokens >= _LEAST_TOKENS_TO_HALVE:
        yield replace(plain, chunk_tokens=plain.batch_tokens // 2)


def _flags(setup: Setup) -> str:
    flags = f"--max-num-batched-tokens {setup.batch_tokens} --max-num-seqs {setup.slots}"
    if setup.chunk_tokens:
        flags += f" --long-prefill-token-threshold {setup.chunk_tokens}"
    return flags


RUNTIME = Runtime(
    name="vllm",
    kernels="vllm",
    defaults=_defaults,
    variations=lambda start, itl_limit_ms: datacentre_variations(start, _with_half_chunks),
    flags=_flags,
    commands=lambda setup: [f"vllm serve MODEL {_flags(setup)}"],
    parallel_flag="--tensor-parallel-size",
)

VLLM = Server(
    name=_NAME,
    provider_name="vllm",
    owned_by="vllm",
    telltale_timing="queue_ms",
    takes_ignore_eos=True,
    settings_page="/version",
    read_settings=_read_version,
    series={
        "waiting": "vllm:num_requests_waiting",
        "running": "vllm:num_requests_running",
        "cached_tokens": "vllm:prefix_cache_hits_total",
        "looked_up_tokens": "vllm:prefix_cache_queries_total",
        "prompt_tokens": "vllm:prompt_tokens_total",
    },
    histograms={
        "ttft": "vllm:time_to_first_token_seconds",
        "queue": "vllm:request_queue_time_seconds",
        "prefill": "vllm:request_prefill_time_seconds",
    },
    cache_rules=lambda model, body: CacheRules(step_tokens=64),
    shares_in_flight=True,
    levers=_levers,
    runtime=RUNTIME,
)
