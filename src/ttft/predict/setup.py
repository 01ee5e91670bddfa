"""How a simulated server is set up, and each engine's defaults (see `docs/predict.md`)."""

from dataclasses import dataclass, replace

from ttft.errors import InputError
from ttft.predict.engines import Engine
from ttft.predict.machine import Machine
from ttft.record.run import ServerKind
from ttft.schedule.policy import Policy, Routing

_UNKNOWN_KV_TOKENS = 1 << 18
_TRANSFER_GB_S = 25.0  # 200 Gb/s InfiniBand or Ethernet.
_TRANSFER_OVER_PREFILL = 0.03  # For a model of unknown size.
_TTFT_KV_TOKENS = 16_384
_TTFT_SHELF_BYTES = 1 << 30

KINDS: dict[Engine | None, ServerKind] = {
    Engine.VLLM: ServerKind.VLLM,
    Engine.SGLANG: ServerKind.SGLANG,
    Engine.LLAMA_CPP: ServerKind.LLAMA_SERVER,
    Engine.OLLAMA: ServerKind.OLLAMA,
    Engine.TTFT: ServerKind.TTFT,
}


@dataclass(frozen=True, slots=True)
class Setup:
    policy: Policy
    slots: int
    batch_tokens: int | None  # In a step. None: steps are bounded by time, as `ttft serve`'s are.
    kv_tokens: int = _UNKNOWN_KV_TOKENS
    chunk_tokens: int | None = None  # Of one prompt, in a step.
    itl_target_ms: float | None = None
    max_queue: int | None = None
    is_static: bool = False
    has_prefix_cache: bool = True
    shares_running: bool = True  # Otherwise only what has finished can be reused.
    shelf_tokens: int = 0  # Of prefixes kept outside the KV cache.
    replicas: int = 1  # With prefill workers, these only decode.
    prefill_workers: int = 0
    routing: Routing = Routing.FIRST_TOKEN
    transfer_token_ms: float = 0.0

    @property
    def workers(self) -> int:
        return self.replicas + self.prefill_workers


def default_setup(machine: Machine) -> Setup:
    rig, profile = machine.rig, machine.profile
    memory_gb = rig.hardware.memory_gb if rig and not profile else 0
    is_large = memory_gb >= 70 and "A100" not in machine.hardware
    token_bytes = rig.kv_bytes(4096) / 4096 if rig else None
    match machine.engine:
        case Engine.TTFT:
            setup = Setup(Policy.FIRST_TOKEN, 16, None, _TTFT_KV_TOKENS, max_queue=128)
            setup = replace(setup, shelf_tokens=int(_TTFT_SHELF_BYTES / (token_bytes or 1 << 15)))
        case Engine.LLAMA_CPP:
            setup = Setup(Policy.DECODE_FIRST, 4, 2048, shares_running=False)
            setup = replace(setup, shelf_tokens=int((8 << 30) / (token_bytes or 1 << 15)))
        case Engine.OLLAMA:
            setup = Setup(Policy.DECODE_FIRST, 1, 512, max_queue=512, shares_running=False)
        case Engine.SGLANG:
            tokens = 2048 << sum(memory_gb >= least_gb for least_gb in (20, 60, 160))
            setup = Setup(Policy.PREFILL_FIRST, 1024, tokens)
        case Engine.TENSORRT_LLM | Engine.NIM:
            setup = Setup(Policy.DECODE_FIRST, 1024, 8192)
        case _:
            tokens = 16_384 if memory_gb >= 160 else 8192 if is_large else 2048
            setup = Setup(Policy.DECODE_FIRST, 1024 if is_large else 256, tokens)
    if profile:
        setup = replace(setup, slots=profile.slots or setup.slots)
        setup = replace(setup, has_prefix_cache=profile.prefix_cache is not False)
    elif rig and token_bytes:
        if rig.kv_room_bytes <= 0:
            raise InputError(
                f"{machine.model} does not fit on {machine.hardware}. "
                "Raise --tensor-parallel, or choose a smaller --precision."
            )
        most_tokens = setup.kv_tokens if machine.engine is Engine.TTFT else 1 << 26
        setup = replace(setup, kv_tokens=int(min(rig.kv_room_bytes / token_bytes, most_tokens)))
    if token_bytes:
        return replace(setup, transfer_token_ms=token_bytes / _TRANSFER_GB_S / 1e6)
    token_ms = machine.pace.step_ms([(0, 1000)]) / 1000
    return replace(setup, transfer_token_ms=_TRANSFER_OVER_PREFILL * token_ms)


def describe(machine: Machine, setup: Setup) -> str:
    """All that was chosen, as most of it is a default."""
    size = f"{setup.replicas} ×"
    if setup.prefill_workers:
        moving = f"{1000 * setup.transfer_token_ms:.2g} ms to move 1,000 tokens"
        size = f"{setup.prefill_workers} prefill and {setup.replicas} decode workers ({moving}) of"
    if machine.is_black_box:
        return f"{size} {machine.hardware}, by its profile alone"
    step = f"{setup.itl_target_ms:g} ms" if setup.itl_target_ms else "the default time"
    parts = [
        f"{size} {machine.engine or 'an engine like vllm'} on {machine.hardware}: {setup.policy}",
        f"{'static batches of ' * setup.is_static}{setup.slots} slots",
        f"steps of {f'{setup.batch_tokens} tokens' if setup.batch_tokens else step}",
        f"{setup.kv_tokens:,} tokens of KV cache",
    ]
    return ", ".join(parts + ["no prefix cache"] * (not setup.has_prefix_cache))
