"""A GGUF's vocabulary, on the `tokenizers` library. It gives the tokens that llama.cpp gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import llguidance
import msgspec
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

Json = dict[str, Any]

_PREFIX = "tokenizer.ggml."
_SPACE = "▁"
_BYTE_OF_LETTER = {ord(letter): byte for byte, letter in bytes_to_unicode().items()}
_WHOLE_KINDS = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
# A file names only one end token, but a model may stop with any of these.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("</s>", "<｜end▁of▁sentence｜>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),  # noqa: RUF001
    "<reponame>",
)


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _bytes(splits_words: bool) -> Json:
    flags = {"add_prefix_space": False, "trim_offsets": False, "use_regex": splits_words}
    return {"type": "ByteLevel", **flags}


def _words(digits: str) -> list[Json]:
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    return [_split(pattern), _bytes(splits_words=False)]


_LLAMA3_RULES = ("llama-bpe", "llama3", "llama-v3", "falcon3")
# How text is split before merging, by the name that a GGUF gives the rule.
_SPLITTING = {
    "gpt-2": [_bytes(splits_words=True)],
    "smollm": [{"type": "Digits", "individual_digits": True}, _bytes(splits_words=True)],
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _words(r"\p{N}")),
    **dict.fromkeys(_LLAMA3_RULES, _words(r"\p{N}{1,3}")),
}


def is_readable(settings: Json) -> bool:
    kind, rule = settings.get(f"{_PREFIX}model"), settings.get(f"{_PREFIX}pre")
    return kind == "llama" or (kind == "gpt2" and rule in _SPLITTING)


@dataclass
class _GrammarVocabulary:
    """What llguidance asks of a tokenizer."""

    vocabulary: "GgufVocabulary"
    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.vocabulary.tokenize(text.decode(errors="replace"))


class GgufVocabulary:
    def __init__(self, settings: Json) -> None:
        from tokenizers import Tokenizer  # An install with only llama.cpp may lack it.

        own = {k.removeprefix(_PREFIX): v for k, v in settings.items() if k.startswith(_PREFIX)}
        self._texts: list[str] = own["tokens"]
        self._kinds: list[int] = own.get("token_type") or [TokenType.NORMAL] * len(self._texts)
        self._is_sentencepiece = own["model"] == "llama"
        ids = {text: token for token, text in enumerate(self._texts)}
        self.vocabulary_size = len(self._texts)
        self.first_token: int = own.get("bos_token_id", 1 if self._is_sentencepiece else -1)
        self.last_token: int = own.get("eos_token_id", 2 if self._is_sentencepiece else -1)
        opens = self._is_sentencepiece or own.get("pre") in _LLAMA3_RULES
        self.wants_first_token: bool = own.get("add_bos_token", opens)
        self.chat_template: str = settings.get("tokenizer.chat_template", "")
        named_ends = [self.last_token, own.get("eot_token_id", -1), own.get("eom_token_id", -1)]
        ends = {*named_ends, *(ids.get(text, -1) for text in _ENDS)}
        self.end_tokens = sorted(token for token in ends if 0 <= token < len(self._texts))
        for token in self.end_tokens:
            self._kinds[token] = TokenType.CONTROL
        self.control_tokens = [t for t, kind in enumerate(self._kinds) if kind == TokenType.CONTROL]
        rules = _sentencepiece(own, ids) if self._is_sentencepiece else _byte_level(own, ids)
        described = {"version": "1.0", "added_tokens": self._whole_tokens(), **rules}
        self._tokenizer = Tokenizer.from_str(msgspec.json.encode(described).decode()).compile()

    def tokenize(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # A lone surrogate is no character.
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def piece(self, token: int, with_control: bool = False) -> bytes:
        if token < 0:
            return b""
        text, kind = self._texts[token], self._kinds[token]
        if kind == TokenType.NORMAL:
            if self._is_sentencepiece:
                return text.replace(_SPACE, " ").encode()
            return text.translate(_BYTE_OF_LETTER).encode("latin-1", errors="replace")
        if kind == TokenType.BYTE:
            return bytes.fromhex(text.removeprefix("<0x").removesuffix(">"))
        is_shown = kind == TokenType.USER_DEFINED or (with_control and kind in _WHOLE_KINDS)
        return text.encode() if is_shown else b""

    def grammar_tokenizer(self) -> llguidance.LLTokenizer:
        pieces = [self.piece(token, True) for token in range(self.vocabulary_size)]
        # Such as <tool_call>, which a grammar spells letter by letter.
        marks = [
            token
            for token, kind in enumerate(self._kinds)
            if kind == TokenType.CONTROL or (kind in _WHOLE_KINDS and pieces[token][:1] == b"<")
        ]
        vocabulary = _GrammarVocabulary(self, pieces, marks, self.last_token)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary))

    def _whole_tokens(self) -> list[Json]:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        return [
            {"id": token, "content": text, **flags}
            for token, (text, kind) in enumerate(zip(self._texts, self._kinds, strict=True))
            if kind in _WHOLE_KINDS and text
        ]


def _byte_level(own: Json, ids: dict[str, int]) -> Json:
    merges = [merge.split(" ") for merge in own.get("merges", ())]
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _SPLITTING[own["pre"]]},
        "model": model | {"ignore_merges": own["pre"] in _LLAMA3_RULES},
    }


def _sentencepiece(own: Json, ids: dict[str, int]) -> Json:
    steps: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    if own.get("add_space_prefix", True):
        steps.insert(0, {"type": "Prepend", "prepend": _SPACE})
    merges = _merges_by_score(ids, own.get("scores") or [0.0] * len(own["tokens"]))
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True},
    }


def _merges_by_score(ids: dict[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that make a token, the highest score first."""
    ranked = sorted(ids, key=lambda text: -scores[ids[text]])
    return [
        (text[:cut], text[cut:])
        for text in ranked
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
