"""vLLM, checked against 0.32 and 0.35: `config/`, `engine/arg_utils.py` and `cli_args.py`."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from ttft.apis.request import Body
from ttft.record.run import ServerFacts
from ttft.schedule.policy import Policy
from ttft.servers.caching import CacheRules
from ttft.servers.remedy import Advice, Flags, Lever, Remedy, RequestField
from ttft.servers.runtime import Device, Runtime, Setup, datacentre_variations
from ttft.servers.server import Levers, LeverUse, Server
from ttft.servers.thinking import less_thinking, template_switch

_NAME = "vLLM"
_LEAST_TOKENS_TO_HALVE = 512
# Its own --max-num-seqs on a CPU. On a GPU it is 256 or 1,024.
_LEAST_DEFAULT_SLOTS = 128


def _levers(use: LeverUse) -> Levers:
    model = use.model
    is_on_cpu = use.facts.gpu_share == 0
    return {
        Lever.KEEP_LOADED: [
            Advice(
                "Send a warm-up request before the replica takes traffic, and keep one replica "
                "running."
            )
        ],
        Lever.THINKING_OFF: less_thinking(model, template_switch(model)),
        Lever.SLOTS: [_more_slots(use)],
        Lever.SHORT_PROMPTS_FIRST: [Flags(_NAME, add=("--long-prefill-token-threshold", "512"))],
        Lever.FASTER_PREFILL: [
            Advice("Use a smaller model, or give vLLM more cores.")
            if is_on_cpu
            else Advice(
                "Use a smaller or quantised model. If the machine has idle GPUs, add them with "
                "--tensor-parallel-size."
            )
        ],
        Lever.CONTEXT: [
            Flags(
                _NAME,
                add=("--max-model-len", use.amount),
                note="It refuses more than the model was trained for.",
            ),
            RequestField("truncate_prompt_tokens", None),
        ],
        Lever.PREFIX_CACHE: [
            Flags(
                _NAME,
                drop=("--no-enable-prefix-caching",),
                note="It caches by default. If its log still says enable_prefix_caching=False, "
                "add --enable-prefix-caching.",
            )
        ],
        Lever.CACHE_CAPACITY: [
            Advice("Give the cache more memory: raise VLLM_CPU_KVCACHE_SPACE, which is in GiB.")
            if is_on_cpu
            else Advice(
                "Give the cache more memory. On a GPU, --kv-offloading-size GIB keeps evicted "
                "prefixes in RAM, and --kv-cache-dtype fp8 doubles the room. On a CPU, raise "
                "VLLM_CPU_KVCACHE_SPACE."
            )
        ],
        Lever.CHECKPOINTS: [
            Flags(
                _NAME,
                add=("--enable-prefix-caching", "--mamba-cache-mode", "align"),
                note="If those are set, as they are by default in 0.32, lower "
                "--max-num-batched-tokens: a hybrid model's state is kept where a step ends.",
            )
        ],
        Lever.SEVERAL_MODELS: [Advice("Run one vLLM for each model, and keep each running.")],
        Lever.STRUCTURED_OUTPUT: [
            Flags(
                _NAME,
                add=("--structured-outputs-config.backend", "guidance"),
                note="That backend builds its grammar as it goes. The default one compiles each "
                "new schema first, so it also helps to send the same schema each time.",
            )
        ],
        Lever.LESS_OVERHEAD: [
            Advice(
                "If vLLM's front end fills a core, as tokenising and images make it, raise "
                "--api-server-count. If it shares its cores with the engine, leave it one."
            )
        ],
        Lever.REPORT_MORE: [
            Flags(_NAME, add=("--enable-prompt-tokens-details", "--enable-per-request-metrics"))
        ],
    }


def _more_slots(use: LeverUse) -> Remedy:
    wanted, slots = use.wanted or 0, use.facts.slots
    if slots and slots < wanted:
        note = "More will do as well. If it already allows that many, its KV cache is full."
        return Flags(_NAME, add=("--max-num-seqs", use.amount), note=note)
    if wanted > _LEAST_DEFAULT_SLOTS:
        return Advice(
            f"If --max-num-seqs is under {wanted}, raise it: by default it is 128 on a CPU, and "
            "256 or 1,024 on a GPU. If not, the KV cache is full, and needs more memory."
        )
    return Flags(
        _NAME,
        drop=("--max-num-seqs",),
        note=f"By default it runs {_LEAST_DEFAULT_SLOTS} or more at once. If that flag is not "
        "set, the KV cache is full, and needs more memory.",
    )


def _read_version(page: Body, model: str, now: datetime, facts: ServerFacts) -> None:
    facts.version = page.get("version")
    if str(facts.version).endswith("+cpu"):
        facts.gpu_share = 0.0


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
    health_page="/health",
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
