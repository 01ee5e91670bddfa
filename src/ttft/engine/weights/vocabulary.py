"""Writing a Hugging Face `tokenizer.json` into a GGUF."""

import json
import re
from pathlib import Path
from typing import Any

import gguf

from ttft.errors import InputError


def write_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8-sig"))
    model = tokenizer["model"]
    if model["type"] != "BPE":
        raise InputError(f"{folder} has a {model['type']} tokenizer; only BPE can be converted.")
    sentencepiece = bool(model.get("byte_fallback"))

    # The embedding table is often padded beyond the last real token.
    texts = [f"[PAD{token}]" for token in range(size)]
    kinds = [gguf.TokenType.UNUSED] * size
    for text, token in model["vocab"].items():
        is_byte = sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        texts[token] = text
        kinds[token] = gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in tokenizer.get("added_tokens", ()):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        texts[added["id"]] = added["content"]
        kinds[added["id"]] = kind

    writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
    writer.add_tokenizer_pre("default" if sentencepiece else _splitting_rule(tokenizer, folder))
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    if sentencepiece:
        writer.add_token_scores(_merge_scores(model["merges"], texts))
    special = gguf.SpecialVocab(folder, load_merges=not sentencepiece, n_vocab=size)
    special.add_to_gguf(writer, quiet=True)


def _merge_scores(merges: list[str | list[str]], texts: list[str]) -> list[float]:
    """llama.cpp joins the pair with the highest score first, where BPE takes the earliest merge."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    return [-float(ranks.get(text, len(merges))) for text in texts]


def _splitting_rule(tokenizer: dict[str, Any], folder: Path) -> str:
    """Name the rule by which text is split before merging. A wrong one silently changes tokens."""
    rule = tokenizer.get("pre_tokenizer") or {}
    steps = rule.get("pretokenizers", [rule])
    kinds = [step.get("type") for step in steps]
    if kinds == ["ByteLevel"]:
        return "gpt-2"
    if kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]:
        return "smollm"
    if kinds == ["Split", "ByteLevel"]:
        pattern = steps[0]["pattern"].get("Regex", "")
        for name, digits in (("llama-bpe", r"\p{N}{1,3}"), ("qwen2", r"\p{N}")):
            if pattern.startswith("(?i:'s|") and rf"?\p{{L}}+|{digits}| ?" in pattern:
                return name
    raise InputError(
        f"{folder} splits text by a rule that ttft can't convert. Use a GGUF of this model."
    )
