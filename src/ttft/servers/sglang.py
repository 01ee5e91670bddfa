"""SGLang, checked against 1.0."""

from dataclasses import replace

from ttft.schedule.policy import Policy
from ttft.servers.remedy import Advice, Flags, Lever, RequestField
from ttft.servers.runtime import Device, Runtime, Setup, datacentre_variations
from ttft.servers.server import Levers, Server

_NAME = "SGLang"
# Its default step, by the least memory in GB for which it is chosen.
_BATCH_TOKENS = {0: 2048, 20: 4096, 60: 8192, 160: 16_384}


def _levers(amount: str) -> Levers:
    return {
        Lever.KEEP_LOADED: [
            Flags(_NAME, drop=("--skip-server-warmup",), note="Keep one replica running.")
        ],
        Lever.THINKING_OFF: [RequestField("chat_template_kwargs", {"enable_thinking": False})],
        Lever.SLOTS: [
            Flags(_NAME, add=("--max-running-requests", amount), note="More will do as well.")
        ],
        Lever.SHORT_PROMPTS_FIRST: [
            Flags(_NAME, add=("--schedule-policy", "shortest-prefill-first"))
        ],
        Lever.FASTER_PREFILL: [Advice("Use a smaller or FP8 model, or more GPUs with --tp-size.")],
        Lever.CONTEXT: [
            Flags(_NAME, add=("--context-length", amount), drop=("--allow-auto-truncate",))
        ],
        Lever.PREFIX_CACHE: [Flags(_NAME, drop=("--disable-radix-cache",))],
    }


def _defaults(device: Device) -> Setup:
    tokens = max(size for least_gb, size in _BATCH_TOKENS.items() if device.memory_gb >= least_gb)
    return Setup(policy=Policy.PREFILL_FIRST, slots=1024, batch_tokens=tokens)


def _with_each_policy(plain: Setup) -> list[Setup]:
    return [replace(plain, policy=each) for each in (Policy.DECODE_FIRST, Policy.PREFILL_FIRST)]


def _flags(setup: Setup) -> str:
    flags = f"--chunked-prefill-size {setup.batch_tokens} --max-running-requests {setup.slots}"
    if setup.policy is Policy.DECODE_FIRST:
        flags += " --enable-mixed-chunk"
    return flags


SGLANG = Server(
    name=_NAME,
    provider_name="sglang",
    owned_by="sglang",
    takes_ignore_eos=True,
    series={
        "waiting": "sglang:num_queue_reqs",
        "running": "sglang:num_running_reqs",
        "cached_tokens": "sglang:cached_tokens_total",
        "prompt_tokens": "sglang:prompt_tokens_total",
    },
    histograms={"ttft": "sglang:time_to_first_token_seconds", "queue": "sglang:queue_time_seconds"},
    shares_in_flight=True,
    levers=_levers,
    runtime=Runtime(
        name="sglang",
        kernels="vllm",
        defaults=_defaults,
        variations=lambda start, itl_limit_ms: datacentre_variations(start, _with_each_policy),
        flags=_flags,
        commands=lambda setup: [f"sglang serve --model-path MODEL {_flags(setup)}"],
        parallel_flag="--tp-size",
    ),
)
