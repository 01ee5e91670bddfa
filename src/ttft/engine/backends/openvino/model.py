"""Loading a GGUF for OpenVINO."""

from pathlib import Path
from typing import NamedTuple

import openvino as ov

from ttft.engine.backends.openvino.graph import build_graph
from ttft.engine.backends.openvino.packing import GROUP, PACKING_VERSION, packed
from ttft.engine.backends.openvino.runner import OpenVinoRunner
from ttft.engine.backends.openvino.shape import ModelSizes, obstacle
from ttft.engine.backends.seam import Model, Runner
from ttft.engine.gguf_file import GgufFile
from ttft.engine.gguf_vocabulary import GgufVocabulary
from ttft.engine.settings import Kernels, KvType
from ttft.errors import InputError


class _Arithmetic(NamedTuple):
    floats: str
    cache: str
    # Where a CPU multiplies bytes quickly, so many activations share a scale and have 8 bits each.
    activation_group: int


_ARITHMETIC = {
    Kernels.OPENVINO: _Arithmetic("f32", "f16", GROUP),
    Kernels.OPENVINO_BF16: _Arithmetic("bf16", "bf16", GROUP),
    Kernels.OPENVINO_F32: _Arithmetic("f32", "f16", 0),
}


def has_bfloat16() -> bool:
    return "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoBackend:
    def __init__(self, kernels: Kernels) -> None:
        self._arithmetic = _ARITHMETIC[kernels]
        self.STATE_FORMAT = f"{kernels} {ov.get_version()} {PACKING_VERSION}"

    def has_gpu(self) -> bool:
        return False

    def load_model(
        self, path: Path, gpu_layers: int | None = None, has_weights: bool = True
    ) -> Model:
        file = GgufFile(path)
        if reason := obstacle(file):
            raise InputError(f"OpenVINO can't run {path}, as {reason}.")
        if self._arithmetic.floats == "bf16" and not has_bfloat16():
            raise InputError("This CPU has no instructions for bfloat16.")
        try:
            return OpenVinoModel(file, self.STATE_FORMAT, self._arithmetic)
        except Exception as error:  # The tokenizer's library raises no narrower kind.
            raise InputError(f"Can't load the vocabulary of {path}: {error!r}.") from None


class OpenVinoModel(GgufVocabulary):
    can_cut = True
    placement_warning: str | None = None

    def __init__(self, file: GgufFile, state_format: str, arithmetic: _Arithmetic) -> None:
        super().__init__(file.settings)
        self.path, self.state_format = file.path, state_format
        self.trained_context_tokens: int = file.setting("context_length", 0)
        shape = ModelSizes.of(file)
        self.kv_bytes_per_token = 2 * 2 * shape.layers * shape.kv_heads * shape.head_size
        self._file, self._arithmetic = file, arithmetic
        self._compiled: dict[int, ov.CompiledModel] = {}  # By the number of threads.
        self._weights: GgufFile | None = None  # The graph reads its memory.

    def new_runner(self, cells: int, slots: int, threads: int, kv_type: KvType) -> Runner:
        if threads not in self._compiled:
            self._compiled[threads] = self._compile(threads)
        return OpenVinoRunner(self._compiled[threads], self._file, cells, slots)

    def close(self) -> None:
        self._compiled.clear()

    def _compile(self, threads: int) -> ov.CompiledModel:
        options = {
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": self._arithmetic.floats,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": self._arithmetic.activation_group,
            "KV_CACHE_PRECISION": self._arithmetic.cache,
            "ENABLE_CPU_PINNING": False,  # A pinned thread can't leave a core that is taken.
        }
        try:
            self._weights = self._weights or packed(self._file)
            return ov.Core().compile_model(build_graph(self._file, self._weights), "CPU", options)
        except (KeyError, ValueError, RuntimeError) as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise InputError(f"Can't load {self.path}: it is damaged ({reason}).") from None
