"""What one step of a model costs on given hardware, term by term.

The constants are fitted for each family of kernels by `scripts/fit_estimate.py`.
"""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any, NamedTuple

from ttft.predict.hardware import Hardware
from ttft.predict.precisions import PRECISIONS, Precision
from ttft.predict.shape import Shape
from ttft.schedule.cost import Span
from ttft.servers.runtime import Runtime

GIB = 1 << 30
# These have no published figures to be fitted to.
_BANDWIDTH_SHARE = 0.8
_HOST_GB_S = 60.0  # Two channels of DDR5.
_HOST_LINK_GB_S = 20.0  # PCIe 4, as achieved.
_DECODE_LAYER_MS = {"vllm": 0.025, "tensorrt": 0.02, "llama.cpp": 0.05, "metal": 0.12}
# What each allows itself by default. On Apple's chips, the system keeps the rest.
_MEMORY_SHARE = {"vllm": 0.92, "tensorrt": 0.92, "llama.cpp": 0.98, "metal": 0.75}
_ALL_REDUCE_MS = 0.012
_EXPERT_PADDING_TOKENS = 24  # Each expert's tokens are rounded up to whole tiles.
_MICRO_BATCH_TOKENS = 512  # llama.cpp goes through the weights once for each.
_REFERENCE_TFLOPS = 312
_BEST_SHARE = 0.9
_WORKING_BYTES = 1.2 * GIB


class Constants(NamedTuple):
    matmul_share: float  # Of the peak rate, on an A100.
    attention_share: float
    activation_bytes: float  # Moved for each hidden value, in each layer.
    layer_ms: float  # To launch a layer's kernels for a prompt.
    link_share: float
    score_bytes: float  # Moved for each pair of tokens in each head, where attention is not fused.
    unpacking: float  # How much quantised weights slow a matmul.
    size_exponent: float  # A larger device is harder to fill, and reaches less of its peak.


@functools.cache
def fitted() -> dict[str, Any]:
    return dict(json.loads((files("ttft.predict") / "data" / "fitted.json").read_text("utf-8")))


@dataclass(frozen=True)
class Rig:
    """A model on its devices, under an engine."""

    shape: Shape
    hardware: Hardware
    engine: Runtime
    precision: Precision
    devices: int = 1
    kv_bits: float = 16
    cpu_layers: int = 0
    constants: Constants | None = None  # In place of the fitted ones.

    @cached_property
    def family(self) -> str:
        return "metal" if self.hardware.is_apple else self.engine.kernels

    @cached_property
    def weight_bytes(self) -> float:
        shape = self.shape
        if shape.file_bytes and shape.precision == self.precision.name:
            return shape.file_bytes
        experts = shape.experts * shape.params_per_expert
        return (experts * self.precision.bits + (shape.params - experts) * self._other_bits) / 8

    def kv_bytes(self, tokens: float) -> float:
        """Over all devices. With fewer KV heads than devices, each keeps a copy."""
        heads = 1 if self.shape.kv_lora_rank else self.shape.kv_heads
        copies = max(self._ways / heads, 1)
        return self.shape.layer_tokens(tokens) * self.shape.kv_values * self.kv_bits / 8 * copies

    @property
    def usable_bytes(self) -> float:
        share = _MEMORY_SHARE[self.family]
        return self.devices * (self.hardware.memory_gb * GIB * share - _WORKING_BYTES)

    @property
    def gpu_share(self) -> float:
        return 1 - self.cpu_layers / self.shape.layers

    @property
    def kv_room_bytes(self) -> float:
        """A layer on the CPU keeps its part of the cache there."""
        return (
            self.usable_bytes / self.gpu_share - self.weight_bytes if self.gpu_share else math.inf
        )

    def terms_ms(self, spans: Sequence[Span]) -> dict[str, float]:
        """They sum to the step's time. Each is named for the resource that it waits on."""
        shape, known, ways = self.shape, self.known, self._ways
        tokens = sum(count for _, count in spans)
        prompts = [(start, start + count) for start, count in spans if count > 1]
        pairs = sum(shape.layer_pairs(end) - shape.layer_pairs(start) for start, end in prompts)
        answers = [start for start, count in spans if count == 1]
        read_bytes = len(answers) * self.kv_bytes(sum(answers) / len(answers)) if answers else 0.0
        bytes_per_ms = self.hardware.bandwidth_gb_s * 1e6 * _BANDWIDTH_SHARE
        passes = math.ceil(tokens / _MICRO_BATCH_TOKENS) if self.engine.runs_gguf else 1
        weight_bytes = passes * self._touched_bytes(tokens / passes)
        activation_bytes = known.activation_bytes * shape.hidden * shape.layers * tokens

        # Whichever is the largest hides most of the others.
        overlapping = {
            "compute": self._matmul_ms(tokens, passes, len(spans)) if prompts else 0.0,
            "memory bandwidth": weight_bytes * self.gpu_share / bytes_per_ms / ways,
            "kernel launches": known.layer_ms * shape.layers if prompts else 0.0,
        }
        if not prompts:  # A batch of answers is one small matmul, with nothing to unpack or pad.
            overlapping["compute"] = 2 * shape.active_params * tokens / self._flops_per_ms
        total_ms = math.hypot(*overlapping.values())
        terms = {name: ms * ms / total_ms for name, ms in overlapping.items()}
        terms["memory bandwidth"] += (activation_bytes + read_bytes / ways) / bytes_per_ms
        terms["kernel launches"] += _DECODE_LAYER_MS[self.family] * shape.layers
        attention_ms = shape.pair_flops / (self._peak_tflops * 1e9 * known.attention_share)
        terms["attention"] = (
            pairs * (attention_ms + shape.heads * known.score_bytes / bytes_per_ms) / ways
        )
        if ways > 1:  # Twice a layer, each device sends nearly twice its activations round a ring.
            sent_bytes = 2 * (ways - 1) / ways * tokens * shape.hidden * 2
            sending_ms = sent_bytes / (self.hardware.link_gb_s * 1e6 * known.link_share)
            terms["interconnect"] = 2 * shape.layers * (sending_ms + _ALL_REDUCE_MS)
        if self.cpu_layers:  # For a prompt, their weights are sent to the GPU.
            gb_s = _HOST_LINK_GB_S if prompts else _HOST_GB_S
            terms["layers on the CPU"] = (
                (weight_bytes + read_bytes) * (1 - self.gpu_share) / gb_s / 1e6
            )
        return terms

    def step_ms(self, spans: Sequence[Span]) -> float:
        return sum(self.terms_ms(spans).values())

    @cached_property
    def known(self) -> Constants:
        return self.constants or Constants(**fitted()["families"][self.family])

    @cached_property
    def _ways(self) -> int:
        """llama.cpp gives each device whole layers, so one request is no faster for having more."""
        return 1 if self.engine.runs_gguf else self.devices

    @cached_property
    def _other_bits(self) -> float:
        """Of the weights that are no expert's."""
        if self.precision.name == "mxfp4" and self.shape.experts:
            return PRECISIONS["q8_0" if self.engine.runs_gguf else "bf16"].bits
        return self.precision.bits

    @cached_property
    def _peak_tflops(self) -> float:
        """Only llama.cpp accumulates in 16 bits, which a GeForce does twice as fast."""
        hardware = self.hardware
        return (self.engine.runs_gguf and hardware.fp16_accumulate_tflops) or hardware.tflops

    @cached_property
    def _own_tflops(self) -> float | None:
        """The rate in this precision, if the hardware computes in it rather than unpack it."""
        rates = {"fp8": self.hardware.fp8_tflops, "int8": self.hardware.int8_tops}
        return self._peak_tflops if self.precision.bits == 16 else rates.get(self.precision.name)

    @cached_property
    def _flops_per_ms(self) -> float:
        tflops = self._own_tflops or self._peak_tflops
        known = self.known
        share = known.matmul_share * (_REFERENCE_TFLOPS / tflops) ** known.size_exponent
        return tflops * 1e9 * min(share, _BEST_SHARE) * self._ways

    def _experts_used(self, tokens: float) -> float:
        experts, active = self.shape.experts, self.shape.active_experts
        return float(experts * (1 - (1 - active / experts) ** tokens)) if experts else 0.0

    def _touched_bytes(self, tokens: float) -> float:
        shape = self.shape
        unused = (shape.experts - self._experts_used(tokens)) * shape.params_per_expert
        embedding = 0 if shape.tied_embeddings else shape.head_params
        unread_bytes = (unused * self.precision.bits + embedding * self._other_bits) / 8
        return max(self.weight_bytes - unread_bytes, self.weight_bytes / 100)

    def _matmul_ms(self, tokens: int, passes: int, sequences: int) -> float:
        shape = self.shape
        padding = passes * self._experts_used(tokens / passes) * _EXPERT_PADDING_TOKENS
        params = shape.active_params * tokens + shape.params_per_expert * padding
        slowdown = 1.0 if self._own_tflops else 1 + self.known.unpacking
        return 2 * (params + shape.head_params * sequences) * slowdown / self._flops_per_ms
