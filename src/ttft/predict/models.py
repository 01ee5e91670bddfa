"""From what the user calls a model to its shape: a known name, a config.json, a GGUF, a hub id."""

import json
import os
import re
from dataclasses import fields, replace
from http.client import HTTPException
from pathlib import Path
from typing import Any

from ttft.errors import InputError
from ttft.inputs.text import read_text
from ttft.predict.catalogue import plain, table, unknown
from ttft.predict.gguf_header import read_header, shards_of
from ttft.predict.shape import Shape

_HUB_TIMEOUT_S = 15
_MAX_CONFIG_BYTES = 1 << 24
_DECORATION = re.compile(
    r"(?i)^meta-|[-_.:](instruct|chat|hf|it|latest|gguf|v0\.\d|b?fp?(8|16)|q\d\w*|awq|\d{4})\b"
)
_FILE_TYPES = {
    1: "fp16",
    2: "q4_0",
    7: "q8_0",
    15: "q4_k_m",
    17: "q5_k_m",
    18: "q6_k",
    32: "bf16",
    38: "mxfp4",
}
_QUANT_METHODS = {"fp8": "fp8", "mxfp4": "mxfp4", "awq": "int4", "gptq": "int4"}
# Of so many layers in a row, all but one have a sliding window.
_WINDOW_PATTERNS = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "gpt-oss": 2, "cohere2": 4}
# As a config.json names them.
_GGUF_NAMES = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.key_length_mla": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.sliding_window": "sliding_window",
    "rope.dimension_count": "qk_rope_head_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.state_size": "state_size",
}
_RECURRENT = ("state_size", "mamba_d_state", "ssm_state_size", "linear_key_head_dim")


def known_shapes() -> list[Shape]:
    counts = [field.name for field in fields(Shape) if field.type is int]
    return [
        Shape(name, **{count: int(row[count] or 0) for count in counts})  # type: ignore[arg-type]
        for name, row in table("models").items()
    ]


def known_shape(name: str) -> Shape | None:
    """Also as a hub, Ollama or a file would write the name."""
    wanted = plain(_DECORATION.sub("", name.rpartition("/")[2]))
    return next((shape for shape in known_shapes() if plain(shape.name) == wanted), None)


def find_shape(name: str) -> Shape:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises on an unknown user)
    if os.path.exists(path):  # noqa: PTH110 (and on a name that is too long)
        return _from_path(path)
    if name.endswith((".gguf", ".json")):
        raise InputError(f"No such file: {name}.")
    if shape := known_shape(name):
        return shape
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return _from_hub(name)
    raise unknown("model", name, table("models"), "Or give a hub id, a config.json or a GGUF.")


def _from_hub(repository: str) -> Shape:
    """One small file is not worth the hub's client, which would add 45 MB to the base install."""
    import urllib.request

    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    try:
        request = urllib.request.Request(f"{hub}/{repository}/resolve/main/config.json")
        if token := os.environ.get("HF_TOKEN", "").strip():
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.urlopen(request, timeout=_HUB_TIMEOUT_S) as answer:
            config = answer.read(_MAX_CONFIG_BYTES)
    except (OSError, ValueError, HTTPException) as error:
        reason = getattr(error, "reason", type(error).__name__)
        why = f"Hugging Face gave no config.json ({reason}); if gated, set HF_TOKEN."
        raise unknown("model", repository, table("models"), why) from None
    return _from_json(config, repository, place=f"The config.json of {repository}")


def _from_path(path: Path) -> Shape:
    path = path / "config.json" if path.is_dir() else path
    try:
        with path.open("rb") as raw:
            if raw.read(4) == b"GGUF":
                return _from_gguf(path)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None
    name = path.resolve().parent.name if path.name == "config.json" else path.stem
    try:
        text = read_text(path)
    except InputError:
        text = ""  # That it is no text says less than that it is no model.
    return _from_json(text, name, place=str(path))


def _from_json(text: str | bytes, name: str, place: str) -> Shape:
    try:
        config = json.loads(text)
        # A model with eyes or ears keeps its language model's settings inside.
        config |= config.get("text_config") or config.get("llm_config") or {}
    except (ValueError, RecursionError, TypeError, AttributeError):
        raise InputError(f"{place} is neither a model's config.json nor a GGUF.") from None
    quantization = config.get("quantization_config")
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    return replace(_from_config(config, name, place), precision=_QUANT_METHODS.get(str(method)))


def _from_gguf(path: Path) -> Shape:
    values, tensors = read_header(path)
    family = values.get("general.architecture")
    config: dict[str, Any] = {
        "model_type": family,
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    config["vocab_size"] = values.get("tokenizer.ggml.tokens") or values.get(f"{family}.vocab_size")
    if isinstance(config["vocab_size"], list):
        config["vocab_size"] = len(config["vocab_size"])
    for theirs, ours in _GGUF_NAMES.items():
        config[ours] = values.get(f"{family}.{theirs}", config.get(ours))
    is_split = bool(values.get("split.count"))
    return replace(
        _from_config(config, path.stem, str(path)),
        precision=_FILE_TYPES.get(values.get("general.file_type", 0), "gguf"),
        file_bytes=sum(each.stat().st_size for each in (shards_of(path) if is_split else [path])),
    )


def _from_config(config: dict[str, Any], name: str, place: str) -> Shape:
    def count(*names: str, default: int | None = 0) -> int:
        value = next((config[each] for each in names if config.get(each)), default)
        if isinstance(value, list) and all(isinstance(each, int) for each in value):
            value = max(value)  # By layer.
        elif re.fullmatch(r"\d{1,10}(\.0*)?", str(value)):  # As a converter may have saved it.
            value = int(float(str(value)))
        if not isinstance(value, int) or not 0 <= value < 1 << 31:
            raise InputError(f"{place} has no usable {names[0]}. Is it a language model's?")
        return value

    if any(config.get(each) for each in _RECURRENT):
        raise InputError(f"{name} has recurrent layers, which the estimate does not model.")
    layers = count("num_hidden_layers", "n_layer", default=None)
    hidden = count("hidden_size", "n_embd", default=None)
    heads = count("num_attention_heads", "n_head", default=None)
    rank = count("kv_lora_rank")
    rope_dim = count("qk_rope_head_dim") if rank else 0
    head_dim = count("head_dim", default=hidden // heads)
    if config.get("qk_nope_head_dim"):
        head_dim = count("qk_nope_head_dim") + rope_dim
    # The older kind has two matrices in a layer, and not three.
    ffn = count("intermediate_size") or count("n_inner", default=4 * hidden) * 2 // 3
    experts = count("num_experts", "num_local_experts", "n_routed_experts")
    expert_ffn = count("moe_intermediate_size", default=ffn) if experts else 0
    shared = count("shared_expert_intermediate_size") // max(expert_ffn, 1)
    window = count("sliding_window") if config.get("use_sliding_window", True) else 0
    if isinstance(kinds := config.get("layer_types"), list):
        sliding_layers = kinds.count("sliding_attention")
    else:
        pattern = count("sliding_window_pattern") or _WINDOW_PATTERNS.get(
            str(config.get("model_type"))
        )
        sliding_layers = layers - layers // pattern if pattern else layers
    return Shape(
        name,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=count("num_key_value_heads", default=heads),
        head_dim=head_dim,
        v_head_dim=count("v_head_dim", default=head_dim),
        dense_layers=min(count("first_k_dense_replace"), layers) if experts else layers,
        ffn=ffn,
        vocab=count("vocab_size", default=None),
        tied_embeddings=bool(config.get("tie_word_embeddings", "n_embd" in config)),
        experts=experts,
        active_experts=min(count("num_experts_per_tok", "experts_per_token", default=1), experts),
        shared_experts=count("n_shared_experts", default=shared) if experts else 0,
        expert_ffn=expert_ffn,
        kv_lora_rank=rank,
        q_lora_rank=count("q_lora_rank"),
        rope_head_dim=rope_dim,
        sliding_window=window,
        sliding_layers=min(sliding_layers, layers) if window else 0,
    )
