"""The engines and precisions that can be predicted for. Importing this loads nothing heavy."""

from enum import StrEnum
from typing import NamedTuple


class Engine(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    TENSORRT_LLM = "tensorrt-llm"
    NIM = "nim"
    LLAMA_CPP = "llama.cpp"
    OLLAMA = "ollama"
    TTFT = "ttft"

    @property
    def runs_gguf(self) -> bool:
        return self in (Engine.LLAMA_CPP, Engine.OLLAMA, Engine.TTFT)


ENGINES = {engine.value: engine for engine in Engine} | {
    "llama-server": Engine.LLAMA_CPP,
    "trt-llm": Engine.TENSORRT_LLM,
    "ttft serve": Engine.TTFT,
}


class Precision(NamedTuple):
    name: str
    bits: float  # A weight, with its share of the scales.
    is_gguf: bool = False


PRECISIONS = {
    each.name: each
    for each in (
        *(Precision("bf16", 16), Precision("fp16", 16), Precision("f16", 16, True)),
        *(Precision("fp8", 8), Precision("int8", 8), Precision("int4", 4.25)),
        Precision("mxfp4", 4.25),  # Of experts only, where there are any.
        *(Precision("q8_0", 8.5, True), Precision("q6_k", 6.57, True)),
        *(Precision("q5_k_m", 5.7, True), Precision("q4_k_m", 4.85, True)),
        Precision("q4_0", 4.55, True),
    )
}
