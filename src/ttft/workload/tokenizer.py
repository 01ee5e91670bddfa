"""Setting prompt lengths by a model's own tokenizer, for servers that report no counts."""

import os
from collections.abc import Callable
from pathlib import Path

from tokenizers import CompiledTokenizer, Tokenizer

from ttft.errors import InputError
from ttft.workload.text import WORDS, TokenScale

_ENOUGH_WORDS = 64


def calibrate(name: str) -> tuple[list[str], TokenScale]:
    """Words that are one token each where there are enough, so that lengths are exact."""
    count = token_counter(name)
    tokens = {word: count(f"the {word}") - count("the") for word in WORDS}
    words = [word for word in WORDS if tokens[word] == 1]
    words = words if len(words) >= _ENOUGH_WORDS else WORDS
    scale = TokenScale()
    scale.tokens_per_word = max(sum(tokens[word] for word in words) / len(words), 0.1)
    return words, scale


def token_counter(name: str) -> Callable[[str], int]:
    tokenizer = _load(name)
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False, padding=None).ids)


def _load(name: str) -> CompiledTokenizer:
    path = Path(name).expanduser()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        if path.exists() or path.suffix == ".json":
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # The library raises nothing narrower.
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Can't load the tokenizer {name} ({reason}). Give a tokenizer.json, its folder, or a "
            "Hugging Face repository."
        ) from None
    return tokenizer.compile()
