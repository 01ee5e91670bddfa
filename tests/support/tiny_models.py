"""Models of random weights, small enough to write in milliseconds."""

import json
import string

import numpy as np

WIDTH, HIDDEN, HEADS, KV_HEADS, LAYERS = 64, 128, 4, 2, 2
SPECIAL = ["<unk>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
)
MERGES = [("t", "h"), ("h", "e"), ("th", "e"), ("a", "n"), ("e", "r"), ("1", "2"), ("s", "t")]
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "qwen2": ({"model_type": "qwen2"}, r"\p{N}"),
    "llama3": ({"model_type": "llama", "rope_scaling": LLAMA3_ROPE}, r"\p{N}{1,3}"),
    "llama2": ({"model_type": "llama"}, None),
}


def byte_alphabet():
    """Byte-level BPE spells each byte as one printable character."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [*map(chr, shown), *(chr(256 + n) for n in range(256 - len(shown)))]


def tokenizer_json(digits):
    if digits:
        letters, merges = byte_alphabet(), [*MERGES, ("Ġ", "the")]
        split = {"type": "Split", "pattern": {"Regex": SPLIT.replace("DIGITS", digits)}}
        steps = [
            split | {"behavior": "Isolated", "invert": False},
            {
                "type": "ByteLevel",
                "add_prefix_space": False,
                "trim_offsets": False,
                "use_regex": False,
            },
        ]
        rules = {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    else:
        letters = [
            *(f"<0x{n:02X}>" for n in range(256)),
            "▁",
            *string.ascii_letters,
            *string.digits,
        ]
        merges = [*MERGES, ("▁", "the")]
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        rules = {
            "normalizer": {
                "type": "Sequence",
                "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces],
            }
        }
    texts = [*SPECIAL, *letters, *map("".join, merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        **rules,
        "added_tokens": [
            {"id": n, "content": text, "special": True, **flags} for n, text in enumerate(SPECIAL)
        ],
        "model": {
            "type": "BPE",
            "byte_fallback": not digits,
            "vocab": {text: number for number, text in enumerate(texts)},
            "merges": merges,
        },
    }


def write_safetensors_model(folder, variant):
    family, digits = VARIANTS[variant]
    tokenizer = tokenizer_json(digits)
    vocabulary = len(tokenizer["model"]["vocab"]) + 5  # Padded, as real ones are.
    config = family | {
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": LAYERS,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1000.0,
        "vocab_size": vocabulary,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    settings = {"chat_template": TEMPLATE, "bos_token": SPECIAL[1], "eos_token": SPECIAL[2]}
    for name, value in (
        ("config", config),
        ("tokenizer", tokenizer),
        ("tokenizer_config", settings),
    ):
        (folder / f"{name}.json").write_text(json.dumps(value))

    kv_width = WIDTH * KV_HEADS // HEADS
    layer = {
        **{f"self_attn.{n}_proj.weight": (WIDTH, WIDTH) for n in "qo"},
        **{f"self_attn.{n}_proj.weight": (kv_width, WIDTH) for n in "kv"},
        **{f"mlp.{n}_proj.weight": (HIDDEN, WIDTH) for n in ("gate", "up")},
        "mlp.down_proj.weight": (WIDTH, HIDDEN),
        **{f"{n}_layernorm.weight": (WIDTH,) for n in ("input", "post_attention")},
    }
    if variant == "qwen2":
        layer |= {f"self_attn.{n}_proj.bias": (WIDTH if n == "q" else kv_width,) for n in "qkv"}
    shapes = {
        f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()
    }
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (vocabulary, WIDTH))
    shapes["model.norm.weight"] = (WIDTH,)
    random, header, data = np.random.default_rng(0), {"__metadata__": {"format": "pt"}}, b""
    for name, shape in shapes.items():
        values = random.normal("norm" in name, 0.2, shape).astype(np.float16).tobytes()
        header[name] = {
            "dtype": "F16",
            "shape": shape,
            "data_offsets": [len(data), len(data) + len(values)],
        }
        data += values
    head = json.dumps(header).encode()
    head += b" " * (-len(head) % 8)
    (folder / "model.safetensors").write_bytes(len(head).to_bytes(8, "little") + head + data)
