"""How many tokens a text has, where no tokenizer is at hand."""

# Of UTF-8, so that it also roughly holds outside the Latin alphabet.
BYTES_PER_TOKEN = 4


def size_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def estimate_tokens(text: str) -> int:
    return round(size_bytes(text) / BYTES_PER_TOKEN)
