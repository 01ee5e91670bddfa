"""Models of random weights, small enough to write in milliseconds."""

import json
import string

import gguf
import numpy as np

from ttft.engine.weights.vocabulary import write_vocabulary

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
    "qwen3": ({"model_type": "qwen3", "head_dim": 32}, r"\p{N}"),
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


def write_safetensors_model(folder, variant, script=(), template=TEMPLATE):
    """With a script of distinct tokens, the model says that whatever it is asked."""
    family, digits = VARIANTS[variant]
    tokenizer = tokenizer_json(digits)
    ids = tokenizer["model"]["vocab"]
    for text in script:
        if text not in ids:
            ids[text] = len(ids)
            added = {**tokenizer["added_tokens"][0], "id": ids[text], "content": text}
            tokenizer["added_tokens"].append(added | {"special": text.startswith(("[T", "<|"))})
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
    settings = {"chat_template": template, "bos_token": SPECIAL[1], "eos_token": SPECIAL[2]}
    for name, value in (
        ("config", config),
        ("tokenizer", tokenizer),
        ("tokenizer_config", settings),
    ):
        (folder / f"{name}.json").write_text(json.dumps(value))

    head_size = family.get("head_dim", WIDTH // HEADS)
    kv_width = KV_HEADS * head_size
    layer = {
        "self_attn.q_proj.weight": (HEADS * head_size, WIDTH),
        "self_attn.o_proj.weight": (WIDTH, HEADS * head_size),
        **{f"self_attn.{n}_proj.weight": (kv_width, WIDTH) for n in "kv"},
        **{f"mlp.{n}_proj.weight": (HIDDEN, WIDTH) for n in ("gate", "up")},
        "mlp.down_proj.weight": (WIDTH, HIDDEN),
        **{f"{n}_layernorm.weight": (WIDTH,) for n in ("input", "post_attention")},
    }
    if variant == "qwen2":
        layer |= {f"self_attn.{n}_proj.bias": (WIDTH if n == "q" else kv_width,) for n in "qkv"}
    if variant == "qwen3":
        layer |= {f"self_attn.{n}_norm.weight": (head_size,) for n in "qk"}
    shapes = {
        f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()
    }
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (vocabulary, WIDTH))
    shapes["model.norm.weight"] = (WIDTH,)
    random, header, data = np.random.default_rng(0), {"__metadata__": {"format": "pt"}}, b""
    weights = {name: random.normal("norm" in name, 0.2, shape) for name, shape in shapes.items()}
    if script:
        weights = _reciting([ids[text] for text in script], shapes)
    for name, shape in shapes.items():
        values = weights[name].astype(np.float16).tobytes()
        header[name] = {
            "dtype": "F16",
            "shape": shape,
            "data_offsets": [len(data), len(data) + len(values)],
        }
        data += values
    head = json.dumps(header).encode()
    head += b" " * (-len(head) % 8)
    (folder / "model.safetensors").write_bytes(len(head).to_bytes(8, "little") + head + data)


def _reciting(tokens, shapes):
    """The layers do nothing, and each token of the script points to the next."""
    weights = {name: np.full(shape, float("norm" in name)) for name, shape in shapes.items()}
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = 1
    embedding[tokens] = np.eye(WIDTH)[1 : len(tokens) + 1]
    head[[*tokens, SPECIAL.index("<|im_end|>")], range(len(tokens) + 1)] = 8
    return weights


_KV_WIDTH, _HEAD = WIDTH * KV_HEADS // HEADS, WIDTH // HEADS
_ATTENTION = {
    **dict.fromkeys(("attn_q.weight", "attn_output.weight"), (WIDTH, WIDTH)),
    **dict.fromkeys(("attn_k.weight", "attn_v.weight"), (_KV_WIDTH, WIDTH)),
    **dict.fromkeys(("attn_q_norm.weight", "attn_k_norm.weight"), (_HEAD,)),
}
_FEED_FORWARD = {
    **dict.fromkeys(("attn_norm.weight", "ffn_norm.weight"), (WIDTH,)),
    **dict.fromkeys(("ffn_gate.weight", "ffn_up.weight"), (HIDDEN, WIDTH)),
    "ffn_down.weight": (WIDTH, HIDDEN),
}
_MAMBA = {
    "attn_norm.weight": (WIDTH,),
    "ssm_in.weight": (2 * HIDDEN, WIDTH),
    "ssm_conv1d.weight": (HIDDEN, 4),
    "ssm_x.weight": (4 + 2 * 16, HIDDEN),
    "ssm_dt.weight": (HIDDEN, 4),
    "ssm_a": (HIDDEN, 16),
    **dict.fromkeys(("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d"), (HIDDEN,)),
    "ssm_out.weight": (WIDTH, HIDDEN),
}
_CONVOLUTION = {
    "shortconv.conv.weight": (WIDTH, 3),
    "shortconv.in_proj.weight": (3 * WIDTH, WIDTH),
    "shortconv.out_proj.weight": (WIDTH, WIDTH),
}
_GEMMA_NORMS = dict.fromkeys(("post_attention_norm.weight", "post_ffw_norm.weight"), (WIDTH,))
# Kind: the architecture, its own settings, and each layer's tensors.
UNCUTTABLE = {
    "recurrent": (
        "mamba",
        {"ssm.conv_kernel": 4, "ssm.inner_size": HIDDEN, "ssm.state_size": 16}
        | {"ssm.time_step_rank": 4, "attention.head_count": 0, "feed_forward_length": 0},
        [_MAMBA] * 2,
    ),
    "hybrid": (
        "lfm2",
        {"shortconv.l_cache": 3, "attention.head_count_kv": [0, KV_HEADS]},
        [_CONVOLUTION | _FEED_FORWARD, _ATTENTION | _FEED_FORWARD],
    ),
    "sliding window": (
        "gemma3",
        {"attention.sliding_window": 16, "attention.head_count_kv": KV_HEADS},
        [_ATTENTION | _FEED_FORWARD | _GEMMA_NORMS] * 6,
    ),
}


def write_uncuttable_gguf(folder, kind):
    architecture, own_settings, layers = UNCUTTABLE[kind]
    write_safetensors_model(folder, "qwen2")  # For its tokenizer.
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    writer = gguf.GGUFWriter(path := folder / "tiny.gguf", architecture)
    settings = {"context_length": 2048, "embedding_length": WIDTH, "block_count": len(layers)}
    settings |= {"feed_forward_length": HIDDEN, "attention.head_count": HEADS, **own_settings}
    for name, value in settings.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{architecture}.{name}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    write_vocabulary(writer, folder, vocabulary)
    last_norm = "token_embd_norm.weight" if kind == "hybrid" else "output_norm.weight"
    shapes = dict.fromkeys(("token_embd.weight", "output.weight"), (vocabulary, WIDTH))
    shapes |= {f"blk.{n}.{name}": s for n, layer in enumerate(layers) for name, s in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in (shapes | {last_norm: (WIDTH,)}).items():
        values = random.normal("norm" in name, 0.2, shape).astype(np.float32)
        writer.add_tensor(name, -abs(values) / 4 if name.endswith("ssm_a") else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
