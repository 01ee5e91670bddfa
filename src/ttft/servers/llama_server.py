"""llama.cpp's llama-server, checked against b9222."""

from datetime import datetime

from ttft.apis.request import Body
from ttft.record.run import ServerFacts
from ttft.schedule.policy import Policy
from ttft.servers.remedy import Advice, Flags, Lever
from ttft.servers.runtime import Device, Runtime, Setup, desktop_variations
from ttft.servers.server import Levers, Server, positive_count

_NAME = "llama-server"
_CACHE_RAM_BYTES = 8 << 30
_MICRO_BATCH_TOKENS = 512


def _levers(amount: str) -> Levers:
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
        Lever.THINKING_OFF: [Flags(_NAME, add=("--reasoning", "off"))],
        Lever.SLOTS: [Flags(_NAME, add=("-np", amount, "-kvu"))],
        Lever.SHORT_PROMPTS_FIRST: [
            Advice(
                "llama-server has no flag for this. Send long prompts to a replica of their own, "
                "or run the same GGUF with ttft serve, which lets short ones overtake."
            )
        ],
        Lever.FASTER_PREFILL: [
            Advice(
                "Run on a GPU with -ngl all, give -tb every physical core, or use a smaller model."
            )
        ],
        Lever.CONTEXT: [Flags(_NAME, add=("-c", amount))],
        Lever.PREFIX_CACHE: [
            Flags(
                _NAME,
                add=("--cache-prompt",),
                drop=("--no-cache-prompt",),
                note="A sliding-window model also needs --swa-full.",
            )
        ],
    }


def _read_props(props: Body, model: str, now: datetime, facts: ServerFacts) -> None:
    settings = props.get("default_generation_settings")
    if isinstance(settings, dict):
        facts.context_tokens = positive_count(settings.get("n_ctx"))
    facts.slots = positive_count(props.get("total_slots"))
    facts.version = str(props.get("build_info") or "").partition("-")[0]


def _defaults(device: Device) -> Setup:
    return Setup(
        policy=Policy.DECODE_FIRST,
        slots=4,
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
    series={
        "waiting": "llamacpp:requests_deferred",
        "running": "llamacpp:requests_processing",
        "prefilled_tokens": "llamacpp:prompt_tokens_total",
        "prefilling_s": "llamacpp:prompt_seconds_total",
    },
    shares_in_flight=False,
    levers=_levers,
    runtime=RUNTIME,
)
