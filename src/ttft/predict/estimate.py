"""The times of one request on an idle server."""

from dataclasses import dataclass

from msgspec import Struct

from ttft.errors import InputError
from ttft.predict.machine import Machine
from ttft.predict.physics import GIB, fitted
from ttft.predict.profiled import Profiled
from ttft.record.stats import Interval

_PROFILE_ERROR = 0.2  # What the doctor's fit is held to, on other prompts of its own model.
_HANDSHAKE_TRIPS = 2  # TCP, and TLS 1.3.
_SAFE_EXTRAPOLATION = 1.5  # Times the longest prompt that a profile measured.
_OUTSIDE = ("handshakes", "round trip", "loading weights", "front end")


@dataclass(frozen=True, slots=True)
class Call:
    input_tokens: int
    output_tokens: int = 200
    cached_tokens: int = 0
    round_trip_ms: float = 0.0
    is_new_connection: bool = False
    load_gb_s: float | None = None  # If the weights must be loaded first.


class Memory(Struct):
    weights_gb: float
    sequence_gb: float
    usable_gb: float | None
    sequences: int | None


class Prediction(Struct):
    model: str
    hardware: str
    engine: str | None
    precision: str | None
    tensor_parallel: int
    input_tokens: int
    output_tokens: int
    ttft_ms: float
    ttft_range_ms: Interval
    itl_ms: float
    total_ms: float
    breakdown_ms: dict[str, float]
    bound_by: str
    itl_bound_by: str
    fits: bool | None
    memory: Memory | None
    warnings: list[str]


def estimate(machine: Machine, call: Call) -> Prediction:
    if call.cached_tokens > call.input_tokens:
        raise InputError("--cached-tokens is part of the prompt, so raise --input-tokens.")
    rig, profile = machine.rig, machine.profile
    warnings = list(machine.assumptions)
    cached = min(call.cached_tokens, call.input_tokens - 1)
    terms = {
        "handshakes": _HANDSHAKE_TRIPS * call.round_trip_ms if call.is_new_connection else 0.0,
        "round trip": call.round_trip_ms,
    }
    if isinstance(machine.pace, Profiled):
        terms |= {"front end": machine.pace.outside_ms, "each prompt": machine.pace.prompt_ms}
    if call.load_gb_s:
        if rig is None:
            raise InputError("--cold needs the model's size. Name it with --model.")
        terms["loading weights"] = rig.weight_bytes / call.load_gb_s / 1e6
        cached = 0
        warnings.append("A cold start counts only reading the weights, not starting the engine.")
    terms |= machine.pace.terms_ms([(cached, call.input_tokens - cached)])
    ttft_ms = sum(terms.values())
    decoding = machine.pace.terms_ms([(call.input_tokens + call.output_tokens // 2, 1)])
    itl_ms = sum(decoding.values())

    is_measured = profile is not None and not machine.assumptions
    error = _PROFILE_ERROR if is_measured else fitted()["cross_validation"]["p90_error"]
    if profile and profile.prefill_fit:
        longest = profile.prefill_fit.longest_prompt_tokens
        if call.input_tokens > _SAFE_EXTRAPOLATION * longest:
            warnings.append(f"The profile measured prompts of up to {longest:,} tokens only.")
    modelled_ms = sum(ms for name, ms in terms.items() if name not in _OUTSIDE)
    low_ms, high_ms = (ttft_ms + modelled_ms * (1 / (1 + e) - 1) for e in (error, -error))
    memory = _memory(machine, call.input_tokens + call.output_tokens)
    fits = None if memory is None or memory.sequences is None else memory.sequences > 0
    if fits is False:
        warnings.append("It does not fit in memory; times are as if it did.")
    return Prediction(
        model=machine.model,
        hardware=machine.hardware,
        engine=machine.engine.name if machine.engine else None,
        precision=rig.precision.name if rig and not profile else None,
        tensor_parallel=rig.devices if rig else 1,
        input_tokens=call.input_tokens,
        output_tokens=call.output_tokens,
        ttft_ms=round(ttft_ms, 2),
        ttft_range_ms=(round(low_ms, 2), round(high_ms, 2)),
        itl_ms=round(itl_ms, 3),
        total_ms=round(ttft_ms + (call.output_tokens - 1) * itl_ms, 2),
        breakdown_ms={name: round(ms, 2) for name, ms in terms.items() if ms >= 0.005},
        bound_by=max(terms, key=terms.__getitem__),
        itl_bound_by=max(decoding, key=decoding.__getitem__),
        fits=fits and not (rig and rig.cpu_layers),
        memory=memory,
        warnings=warnings,
    )


def _memory(machine: Machine, tokens: int) -> Memory | None:
    if (rig := machine.rig) is None or machine.profile:
        return None
    sequence_bytes = rig.kv_bytes(tokens)
    sequences = max(int(rig.kv_room_bytes / sequence_bytes), 0) if rig.gpu_share else None
    return Memory(
        weights_gb=round(rig.weight_bytes / GIB, 3),
        sequence_gb=round(sequence_bytes / GIB, 3),
        usable_gb=round(max(rig.usable_bytes, 0) / GIB, 3),
        sequences=sequences,
    )
