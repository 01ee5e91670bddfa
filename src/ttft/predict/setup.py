"""The set-up that a machine's engine has by default (see `docs/predict.md`)."""

from dataclasses import replace

from ttft.errors import InputError
from ttft.predict.machine import Machine
from ttft.servers import vllm
from ttft.servers.runtime import Device, Setup

_TRANSFER_GB_S = 25.0  # 200 Gb/s InfiniBand or Ethernet.
# For a model of unknown size.
_TRANSFER_OVER_PREFILL = 0.03
_UNKNOWN_TOKEN_BYTES = 1 << 15
_TYPICAL_SEQUENCE_TOKENS = 4096  # With a sliding window, a token's bytes depend on the length.
_MOST_KV_TOKENS = 1 << 26


def default_setup(machine: Machine) -> Setup:
    rig, profile = machine.rig, machine.profile
    engine = machine.engine or vllm.RUNTIME
    token_bytes = rig.kv_bytes(_TYPICAL_SEQUENCE_TOKENS) / _TYPICAL_SEQUENCE_TOKENS if rig else None
    device = Device(
        name=machine.hardware,
        memory_gb=rig.hardware.memory_gb if rig and not profile else 0,
        kv_bytes_per_token=token_bytes or _UNKNOWN_TOKEN_BYTES,
    )
    setup = engine.defaults(device)
    if profile:
        setup = replace(setup, slots=profile.slots or setup.slots)
        setup = replace(setup, kv_tokens=max(setup.kv_tokens, profile.context_tokens or 0))
        setup = replace(setup, has_prefix_cache=profile.prefix_cache is not False)
    elif rig and token_bytes:
        if rig.kv_room_bytes <= 0:
            raise InputError(
                f"{machine.model} does not fit on {machine.hardware}. "
                "Raise --tensor-parallel, or choose a smaller --precision."
            )
        most_tokens = _MOST_KV_TOKENS if engine.fills_memory else setup.kv_tokens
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
    engine = machine.engine.name if machine.engine else "an engine like vllm"
    step = "the default time"
    if setup.batch_tokens:
        step = f"{setup.batch_tokens} tokens"
    elif setup.itl_target_ms:
        step = f"{setup.itl_target_ms:g} ms"
    parts = [
        f"{size} {engine} on {machine.hardware}: {setup.policy}",
        f"static batches of {setup.slots} slots" if setup.is_static else f"{setup.slots} slots",
        f"steps of {step}",
        f"{setup.kv_tokens:,} tokens of KV cache",
    ]
    if not setup.has_prefix_cache:
        parts.append("no prefix cache")
    return ", ".join(parts)
