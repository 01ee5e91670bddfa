"""From the user's words to the machine that a prediction is for."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from ttft.errors import InputError
from ttft.inputs.profile import read_profile
from ttft.predict.catalogue import plain, unknown
from ttft.predict.hardware import Hardware, find_hardware
from ttft.predict.models import find_shape, known_shape
from ttft.predict.physics import Rig
from ttft.predict.precisions import PRECISIONS, Precision
from ttft.predict.profiled import Profiled
from ttft.predict.shape import Shape
from ttft.record.profile import Profile
from ttft.servers import llama_server, vllm
from ttft.servers.known import SERVERS, UNKNOWN, server_named
from ttft.servers.runtime import Runtime

Value = TypeVar("Value")

_ENGINES = {name: each.runtime for each in SERVERS if each.runtime for name in each.names}
_ANY_HARDWARE = Hardware("the profiled machine", 1, 1, math.inf)


@dataclass(frozen=True, slots=True)
class Wish:
    hardware: str  # A name, figures, or the path of a profile.
    model: str | None = None
    engine: str | None = None
    precision: str | None = None
    devices: int = 1
    kv_precision: str | None = None
    cpu_layers: int | None = None
    profiled_model: str | None = None


@dataclass(frozen=True)
class Machine:
    pace: Rig | Profiled
    rig: Rig | None  # With a profile, it tells only of the model's sizes.
    engine: Runtime | None  # None if a profile is of some other server.
    model: str
    hardware: str
    assumptions: list[str] = field(default_factory=list)
    slowness: float = 1.0  # In a simulation, each cost takes this many times its prediction.

    @property
    def profile(self) -> Profile | None:
        return self.pace.profile if isinstance(self.pace, Profiled) else None

    @property
    def server_name(self) -> str:
        """As a run against the real server would record it."""
        server = server_named(self.engine.name if self.engine else None)
        return server.name if server.owned_by or server.version_page else UNKNOWN.name

    @property
    def is_black_box(self) -> bool:
        """Of no known engine, and with no sign that prompts and answers share its steps."""
        return self.engine is None and self.profile is not None and not self.profile.stalls_streams

    @cached_property
    def stepping(self) -> Rig | Profiled:
        """For a run of steps, in which today's engines replay their kernels from a graph."""
        if isinstance(rig := self.pace, Profiled):
            return rig
        return replace(rig, constants=rig.known._replace(layer_ms=0.0))

    def outside_ms(self, uncached_tokens: int) -> float:
        """What a request waits beyond its steps."""
        if isinstance(self.pace, Profiled):
            trip_ms = self.pace.profile.round_trip_ms or 0.0
            if self.is_black_box:
                return trip_ms
            front_end_ms = max(self.pace.outside_ms - trip_ms, 0.0)
            return self.pace.outside_ms + (self.slowness - 1) * front_end_ms
        spans = [(0, uncached_tokens)]
        return self.slowness * (self.pace.step_ms(spans) - self.stepping.step_ms(spans))


def find_machine(wish: Wish, sequence_tokens: int) -> Machine:
    """The model must leave room for one sequence of that length."""
    engine = _named("engine", wish.engine, _ENGINES) if wish.engine else None
    if os.path.exists(wish.hardware) or wish.hardware.endswith(".json"):  # noqa: PTH110
        return _from_profile(read_profile(Path(wish.hardware)), wish, engine)
    hardware = find_hardware(wish.hardware)
    if wish.model is None:
        raise InputError("Name the model with --model.")
    rig = rig_for(find_shape(wish.model), hardware, engine, wish)
    assumptions = []
    if wish.cpu_layers is None and rig.engine.runs_gguf and not hardware.is_apple:
        needed_bytes = rig.weight_bytes + rig.kv_bytes(sequence_tokens)
        gpu_layers = int(rig.shape.layers * min(max(rig.usable_bytes, 0) / needed_bytes, 1))
        rig = replace(rig, cpu_layers=rig.shape.layers - gpu_layers)
    if rig.cpu_layers:
        assumptions.append(
            f"{rig.cpu_layers} of {rig.shape.layers} layers stay on the CPU, "
            "taken to have 60 GB/s of memory bandwidth and PCIe 4."
        )
    if rig.devices > 1 and rig.engine.runs_gguf:
        assumptions.append("llama.cpp splits layers among devices, for room rather than speed.")
    if rig.precision.name == "fp8" and not hardware.fp8_tflops:
        assumptions.append(f"{hardware.name} can't compute in fp8, so only memory is saved.")
    if hardware.is_apple and not rig.engine.runs_gguf:
        assumptions.append("Figures for Apple's chips are those of llama.cpp.")
    return Machine(rig, rig, rig.engine, rig.shape.name, hardware.name, assumptions)


def rig_for(shape: Shape, hardware: Hardware, engine: Runtime | None, wish: Wish) -> Rig:
    precision = _named("precision", wish.precision, PRECISIONS) if wish.precision else None
    is_gguf = shape.file_bytes or hardware.is_apple or (precision and precision.is_gguf)
    engine = engine or (llama_server.RUNTIME if is_gguf else vllm.RUNTIME)
    if precision is None:
        usual = "q4_k_m" if engine.runs_gguf else "bf16"
        if "gpt-oss" in shape.name:
            usual = "mxfp4"
        own_bits = 8 * (shape.file_bytes or 0) / shape.params
        precision = PRECISIONS.get(
            shape.precision or usual, Precision("gguf", own_bits, is_gguf=True)
        )
    if (wish.cpu_layers or 0) > shape.layers:
        raise InputError(f"--cpu-layers is more than the {shape.layers} layers of {shape.name}.")
    kv_bits = _named("precision", wish.kv_precision or "fp16", PRECISIONS).bits
    return Rig(shape, hardware, engine, precision, wish.devices, kv_bits, wish.cpu_layers or 0)


def _named(kind: str, name: str, known: Mapping[str, Value]) -> Value:
    for key, value in known.items():
        if plain(key) == plain(name):
            return value
    raise unknown(kind, name, known)


def _from_profile(profile: Profile, wish: Wish, engine: Runtime | None) -> Machine:
    if wish.devices > 1 or wish.cpu_layers:
        raise InputError(
            "A profile is of one set-up: it takes no --tensor-parallel or --cpu-layers."
        )
    engine = engine or server_named(profile.server).runtime
    pace = Profiled.of(profile)
    name = profile.model or "the profiled model"
    assumptions = []
    measured = find_shape(wish.profiled_model) if wish.profiled_model else known_shape(name)
    shape = find_shape(wish.model) if wish.model else measured
    rig = rig_for(shape, _ANY_HARDWARE, engine, wish) if shape else None
    if rig and measured:
        pace = pace.for_model(rig_for(measured, _ANY_HARDWARE, engine, Wish("")), rig)
        if measured.name != rig.shape.name:
            assumptions.append(f"Costs are scaled from those of {measured.name}, and not measured.")
    elif rig and rig.shape.name != name:
        assumptions.append(
            f"The profile, of {name}, is taken to be of {rig.shape.name}. "
            "If it is not, say what it is of with --profiled-model."
        )
    model = rig.shape.name if rig else name
    return Machine(pace, rig, engine, model, _ANY_HARDWARE.name, assumptions)
