"""Converting Llama and Qwen safetensors to GGUF, one tensor in memory at a time."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from ttft.engine.gguf_file import Kind
from ttft.engine.weights.vocabulary import write_vocabulary
from ttft.errors import InputError

Config = dict[str, Any]

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
# Those that need no llama.cpp.
DIRECT_QUANTIZATIONS = {
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}
_STORED_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}


def read_config(path: Path, model: str) -> Config:
    """Read `config.json`, refusing a model that can't be converted."""
    try:
        config: Config = json.loads(path.read_text(encoding="utf-8-sig"))
        family = config.get("model_type")
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"{model} has no readable config.json ({error}).") from None
    if family not in _ARCHITECTURES:
        raise InputError(
            f"{model} is of the {family!r} family, and only Llama, Qwen2 and Qwen3 can be "
            "converted. Use a GGUF of it."
        )
    if "quantization_config" in config:
        raise InputError(f"{model} is already quantised. Use its original weights, or a GGUF.")
    return config


def convert(
    folder: Path, target: Path, quantization: str, on_progress: Callable[[int, int], None]
) -> None:
    """Write the model in `folder` as a GGUF. Progress is in tensors done, of all."""
    config = read_config(folder / "config.json", str(folder))
    architecture = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    try:
        tensors = _find_tensors(folder, architecture, config)
        writer.add_file_type(DIRECT_QUANTIZATIONS[quantization])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _write_shape(writer, config)
        write_vocabulary(writer, folder, config["vocab_size"])
        rope_factors = _write_rope(writer, config)
        if rope_factors is not None:
            _declare(writer, "rope_freqs.weight", rope_factors.shape, quantization)
        for name, tensor in tensors.items():
            _declare(writer, name, tensor.shape, quantization)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if rope_factors is not None:
            writer.write_tensor_data(rope_factors)
        for done, (name, tensor) in enumerate(tensors.items(), 1):
            values = _load(tensor)
            if architecture is gguf.MODEL_ARCH.LLAMA and (".attn_q." in name or ".attn_k." in name):
                values = _interleave_rotary_halves(values, _head_size(config))
            kind = _written_kind(tensor.shape, quantization)
            writer.write_tensor_data(gguf.quantize(values.astype(np.float32), kind))
            on_progress(done, len(tensors))
    except FileNotFoundError as error:
        raise InputError(f"{folder} lacks {Path(error.filename).name}.") from None
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"The model in {folder} is damaged or incomplete: {error!r}.") from None
    finally:
        writer.close()


def _find_tensors(
    folder: Path, architecture: gguf.MODEL_ARCH, config: Config
) -> dict[str, LocalTensor]:
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    tensors = {}
    for path in sorted(folder.glob("model*.safetensors")):
        for stored_name, tensor in SafetensorsLocal(path).tensors.items():
            if stored_name.endswith("rotary_emb.inv_freq"):
                continue
            name = names.get_name(stored_name, try_suffixes=(".weight", ".bias"))
            if name is None or tensor.dtype not in _STORED_TYPES:
                raise InputError(f"Can't convert {stored_name} ({tensor.dtype}) in {path}.")
            tensors[name] = tensor
    if not tensors:
        raise InputError(f"{folder} holds no model.safetensors.")
    return tensors


def _head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _write_shape(writer: gguf.GGUFWriter, config: Config) -> None:
    heads = config["num_attention_heads"]
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def _write_rope(writer: gguf.GGUFWriter, config: Config) -> NDArray[np.float32] | None:
    """Write the rotary settings. Llama 3's scaling is a tensor, which is returned instead."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10_000.0
    writer.add_rope_freq_base(theta)
    match kind := rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            pass
        case "linear" | "yarn":
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
            if trained_tokens := rope.get("original_max_position_embeddings"):
                writer.add_rope_scaling_orig_ctx_len(trained_tokens)
        case "llama3":
            # Slow rotations are stretched by `factor`, fast ones are kept, and the rest blend.
            size = _head_size(config)
            wavelengths = 2 * math.pi * theta ** (np.arange(0, size, 2) / size)
            turns = rope["original_max_position_embeddings"] / wavelengths
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((turns - low) / (high - low), 0, 1)
            return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), np.float32)
        case _:
            raise InputError(f"Can't convert a model with {kind!r} rope scaling. Use a GGUF of it.")
    return None


def _written_kind(shape: tuple[int, ...], quantization: str) -> Kind:
    if len(shape) == 1:
        return Kind.F32
    kind = Kind.Q8_0 if quantization == "q8_0" else Kind.F16
    return Kind.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def _declare(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], quantization: str) -> None:
    kind = _written_kind(shape, quantization)
    sizes = gguf.quant_shape_to_byte_shape(shape, kind)
    writer.add_tensor_info(name, sizes, np.dtype(np.uint8), math.prod(sizes), kind)


def _load(tensor: LocalTensor) -> NDArray[Any]:
    values: NDArray[Any] = tensor.mmap_bytes().view(_STORED_TYPES[tensor.dtype])
    if tensor.dtype == "BF16":  # The upper half of a float32.
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.reshape(tensor.shape)


def _interleave_rotary_halves(values: NDArray[Any], head_size: int) -> NDArray[Any]:
    """Hugging Face rotates row i with row i + half; llama.cpp's Llama rotates neighbours."""
    halves = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
    return np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(values.shape)
