"""SGLang, checked against 1.0: `arg_groups/`, `managers/schedule_policy.py`."""

from dataclasses import replace

from ttft.schedule.policy import Policy
from ttft.servers.remedy import Advice, Flags, Lever
from ttft.servers.runtime import Device, Runtime, Setup, datacentre_variations
from ttft.servers.server import Levers, LeverUse, Server
from ttft.servers.thinking import less_thinking, template_switch

_NAME = "SGLang"
# Its default step, by the least memory in GB for which it is chosen.
_BATCH_TOKENS = {0: 2048, 20: 4096, 60: 8192, 160: 16_384}


def _levers(use: LeverUse) -> Levers:
    amount, model = use.amount, use.model
    return {
        Lever.KEEP_LOADED: [
            Flags(_NAME, drop=("--skip-server-warmup",), note="Keep one replica running.")
        ],
        Lever.THINKING_OFF: less_thinking(model, template_switch(model)),
        Lever.SLOTS: [
            Advice(
                f"If --max-running-requests is under {amount}, raise it. If it is not set, the KV "
                "cache is full, and needs more memory."
            )
        ],
        Lever.SHORT_PROMPTS_FIRST: [
            Flags(
                _NAME,
                add=(
                    "--schedule-policy",
                    "shortest-prefill-first",
                    "--shortest-prefill-aging-factor",
                    "0.5",
                ),
                drop=("--disable-radix-cache",),
                note="That policy needs the prefix cache, and without ageing a long prompt may "
                "wait for ever.",
            )
        ],
        Lever.FASTER_PREFILL: [
            Advice(
                "Use a smaller or quantised model. If the machine has idle GPUs, add them with "
                "--tp-size."
            )
        ],
        Lever.CONTEXT: [
            Flags(
                _NAME,
                add=("--context-length", amount),
                drop=("--allow-auto-truncate",),
                note="It refuses more than the model was trained for.",
            )
        ],
        Lever.PREFIX_CACHE: [Flags(_NAME, drop=("--disable-radix-cache",))],
        Lever.CACHE_CAPACITY: [
            Flags(
                _NAME,
                add=("--enable-hierarchical-cache",),
                note="That keeps evicted prefixes in RAM. If it is set, raise --hicache-ratio.",
            )
        ],
        Lever.CHECKPOINTS: [
            Advice("Keep more of a hybrid model's states: raise --mamba-full-memory-ratio.")
        ],
        Lever.SEVERAL_MODELS: [Advice("Run one SGLang for each model, and keep each running.")],
        Lever.STRUCTURED_OUTPUT: [
            Flags(
                _NAME,
                add=("--grammar-backend", "llguidance"),
                note="That backend builds its grammar as it goes. The default one compiles each "
                "new schema first, so it also helps to send the same schema each time.",
            )
        ],
        Lever.LESS_OVERHEAD: [
            Advice("If SGLang's front end fills a core, raise --tokenizer-worker-num.")
        ],
        Lever.REPORT_MORE: [Flags(_NAME, add=("--enable-cache-report", "--enable-metrics"))],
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
    health_page=None,  # Its /health generates a token.
    series={
        "waiting": "sglang:num_queue_reqs",
        "running": "sglang:num_running_reqs",
        "cached_tokens": "sglang:cached_tokens_total",
        "prompt_tokens": "sglang:prompt_tokens_total",
    },
    histograms={"ttft": "sglang:time_to_first_token_seconds", "queue": "sglang:queue_time_seconds"},
    total_label='priority=""',  # With priority scheduling: observability/metrics_collector.py.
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
