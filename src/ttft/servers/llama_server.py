"""llama.cpp's llama-server, checked against b9222: `--help` and `tools/server/`."""

from datetime import datetime

from ttft.apis.request import Body
from ttft.record.run import ServerFacts
from ttft.schedule.policy import Policy
from ttft.servers.remedy import Advice, Flags, Lever, Remedy
from ttft.servers.runtime import Device, Runtime, Setup, desktop_variations
from ttft.servers.server import Levers, LeverUse, Server, positive_count
from ttft.servers.thinking import less_thinking

_NAME = "llama-server"
_CACHE_RAM_BYTES = 8 << 30
_MICRO_BATCH_TOKENS = 512
_DEFAULT_SLOTS = 4
_DEFAULT_MODELS = 4  # That a router keeps loaded.


def _levers(use: LeverUse) -> Levers:
    return {
        Lever.KEEP_LOADED: [
            Flags(
                _NAME,
                add=("--sleep-idle-seconds", "-1"),
                drop=("--no-warmup",),
                note="As a router of several models, raise --models-max so that this one stays "
                "loaded.",
            )
        ],
        Lever.THINKING_OFF: less_thinking(
            use.model,
            switch=Flags(_NAME, add=("--reasoning", "off")),
            low_effort=Flags(
                _NAME,
                add=("--chat-template-kwargs", '{"reasoning_effort": "low"}'),
                note="This model can't stop thinking.",
            ),
        ),
        Lever.SLOTS: [_more_slots(use)],
        Lever.SHORT_PROMPTS_FIRST: [
            Advice(
                "llama-server has no flag for this. Send long prompts to a replica of their own, "
                "or run the same GGUF with ttft serve, which lets short ones overtake."
            )
        ],
        Lever.FASTER_PREFILL: [_faster_prefill(use.facts)],
        Lever.CONTEXT: [_more_context(use)],
        Lever.PREFIX_CACHE: [
            Flags(
                _NAME,
                add=("--cache-prompt",),
                drop=("--no-cache-prompt",),
                note='It caches by default, so look also for "cache_prompt": false in requests.',
            )
        ],
        Lever.CACHE_CAPACITY: [_more_cache(use)],
        Lever.CHECKPOINTS: [
            Flags(
                _NAME,
                # A checkpoint can only be made between two batches.
                add=("--ctx-checkpoints", "64", "--checkpoint-every-n-tokens", "512", "-b", "512"),
                note="That keeps context checkpoints inside a prompt, to resume from. Later "
                "builds call the second flag --checkpoint-min-step.",
            )
        ],
        Lever.SEVERAL_MODELS: [
            Flags(
                _NAME,
                add=("--models-max", use.at_least(_DEFAULT_MODELS)),
                note="The models must fit in memory together. If another program swaps them, run "
                "one llama-server for each.",
            )
        ],
        Lever.STRUCTURED_OUTPUT: [
            Advice(
                "llama-server builds the grammar for each request. Simplify the schema: large "
                "enums, maxLength and maxItems, and many optional fields cost most."
            )
        ],
    }


def _more_slots(use: LeverUse) -> Remedy:
    slots = use.facts.slots
    if slots and use.wanted and slots >= use.wanted:
        return Advice(f"llama-server has {slots} slots already. Add a replica, or send it less.")
    return Flags(_NAME, add=("-np", use.amount, "-kvu"))


def _faster_prefill(facts: ServerFacts) -> Remedy:
    """The cache types that have a kernel are from `ggml/src/ggml-cuda/fattn.cu`."""
    if facts.gpu_share == 0:
        return Advice("Use a smaller model, or give -tb every physical core if it has fewer.")
    return Advice(
        "If the machine has a GPU, look for work that falls back to the CPU. See in "
        "llama-server's log that all layers are on the GPU (-ngl all). Give -ctk and -ctv one "
        "type, f16, q8_0 or q4_0: with -fa on, a mixed or other quantised KV cache moves attention "
        "to the CPU, unless CUDA was built with GGML_CUDA_FA_ALL_QUANTS. Without a GPU, give -tb "
        "every physical core. Otherwise use a smaller model."
    )


def _more_context(use: LeverUse) -> Remedy:
    if (use.facts.slots or 1) > 1:  # Without -kvu, the slots divide the context.
        return Flags(_NAME, add=("-c", use.amount, "-kvu"))
    return Flags(_NAME, add=("-c", use.amount))


def _more_cache(use: LeverUse) -> Remedy:
    """Each slot holds a prompt, and those that leave a slot go to RAM."""
    slots = use.facts.slots
    if slots is None or slots >= (use.wanted or _DEFAULT_SLOTS):
        return Advice(
            "Raise llama-server's --cache-ram, which keeps the prompts that leave a slot: it is "
            "8192 MiB by default, and 0 turns it off. With fewer slots than conversations, raise "
            "-np and -c too."
        )
    return Flags(
        _NAME,
        add=("-np", use.at_least(slots + 1), "-kvu"),
        drop=("--cache-ram",),
        note="Each slot keeps one prompt, within -c for them all. By default 8192 MiB of RAM "
        "keeps more: if --cache-ram was that or higher, raise it instead.",
    )


def _read_props(props: Body, model: str, now: datetime, facts: ServerFacts) -> None:
    settings = props.get("default_generation_settings")
    if isinstance(settings, dict):
        facts.context_tokens = positive_count(settings.get("n_ctx"))
    facts.slots = positive_count(props.get("total_slots"))
    facts.version = str(props.get("build_info") or "").partition("-")[0]


def _defaults(device: Device) -> Setup:
    return Setup(
        policy=Policy.DECODE_FIRST,
        slots=_DEFAULT_SLOTS,
        batch_tokens=2048,
        shares_running=False,
        shelf_tokens=int(_CACHE_RAM_BYTES / device.kv_bytes_per_token),
    )


def _flags(setup: Setup) -> str:
    micro_tokens = min(setup.batch_tokens or _MICRO_BATCH_TOKENS, _MICRO_BATCH_TOKENS)
    return f"-np {setup.slots} -kvu -b {setup.batch_tokens} -ub {micro_tokens}"


RUNTIME = Runtime(
    name="llama.cpp",
    kernels="llama.cpp",
    defaults=_defaults,
    variations=desktop_variations,
    flags=_flags,
    commands=lambda setup: [f"llama-server -m MODEL {_flags(setup)}"],
)

LLAMA_SERVER = Server(
    name=_NAME,
    provider_name=_NAME,
    headers=("llama.cpp",),
    owned_by="llamacpp",
    takes_ignore_eos=True,
    settings_page="/props",
    read_settings=_read_props,
    health_page="/health",
    series={
        "waiting": "llamacpp:requests_deferred",
        "running": "llamacpp:requests_processing",
        "prefilled_tokens": "llamacpp:prompt_tokens_total",
        "prefilling_s": "llamacpp:prompt_seconds_total",
    },
    shares_in_flight=False,
    caches_by_slot=True,
    closes_after_stream=True,
    levers=_levers,
    runtime=RUNTIME,
)
