"""The sizes of a model that these kernels can run, and why they can't run another."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ttft.engine import gguf_vocabulary
from ttft.engine.gguf_file import GgufFile

FAMILIES = ("llama", "qwen2", "qwen3")
_PROJECTIONS = "attn_q|attn_k|attn_v|attn_output|ffn_gate|ffn_up|ffn_down"
_KNOWN_TENSOR = re.compile(
    r"(token_embd|output|output_norm|rope_freqs)\.weight|output\.bias"
    rf"|blk\.\d+\.(({_PROJECTIONS})\.(weight|bias)|(attn|ffn|attn_q|attn_k)_norm\.weight)"
)
# Each changes the sums in a way that the graph does not.
_UNKNOWN_SETTINGS = ("attention.scale", "attention.sliding_window", "rope.scaling.attn_factor")
# Others have so few bits that widening them to 8 would defeat their purpose.
_USUAL_KIND = re.compile(r"F32|B?F16|Q8_0|I?Q[4-6]_.*")
_HEAD_SIZE_STEP = 16


@dataclass(frozen=True, slots=True)
class ModelSizes:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float

    @classmethod
    def of(cls, file: GgufFile) -> "ModelSizes":
        width, heads = file.setting("embedding_length"), file.setting("attention.head_count")
        return cls(
            layers=file.setting("block_count"),
            width=width,
            heads=heads,
            kv_heads=file.setting("attention.head_count_kv", heads),
            head_size=file.setting("attention.key_length", width // heads),
            norm_epsilon=file.setting("attention.layer_norm_rms_epsilon"),
        )


def obstacle(file: GgufFile) -> str | None:
    """A clause that follows "as"."""
    if file.family not in FAMILIES:
        return f"the model's family is {file.family[:40]!r}, not one of {', '.join(FAMILIES)}"
    if file.setting("expert_count"):
        return "the model is a mixture of experts"
    if not gguf_vocabulary.is_readable(file.settings):
        return "only llama.cpp can read the model's tokenizer"
    for name, tensor in file.tensors.items():
        if not _KNOWN_TENSOR.fullmatch(name):
            return f"only llama.cpp knows the model's tensor {name[:60]!r}"
        if not _USUAL_KIND.fullmatch(tensor.kind.name):
            return f"the model has weights of the type {tensor.kind.name}"
    for name in _UNKNOWN_SETTINGS:
        if file.setting(name):
            return f"the model sets {name}"
    if file.setting("rope.scaling.type", "linear") not in ("linear", "none"):
        return "the model's positions are scaled by YaRN or the like"
    try:
        size = ModelSizes.of(file).head_size
    except (TypeError, ZeroDivisionError):
        return "the model's sizes are missing, or differ from layer to layer"
    others = (file.setting(n, size) for n in ("attention.value_length", "rope.dimension_count"))
    if size % _HEAD_SIZE_STEP or any(each != size for each in others):
        return "the model's attention heads have an unusual size"
    return None


def turns_per_position(file: GgufFile, head_size: int) -> NDArray[np.float64]:
    """The angle by which each pair of a head's values turns from one token to the next."""
    exponents = np.arange(0, head_size, 2) / head_size
    angles: NDArray[np.float64] = file.setting("rope.freq_base", 10_000.0) ** -exponents
    if factors := file.tensors.get("rope_freqs.weight"):
        angles /= factors.floats()
    if file.setting("rope.scaling.type") != "none":
        angles /= file.setting("rope.scaling.factor") or file.setting("rope.scale_linear") or 1
    return angles
