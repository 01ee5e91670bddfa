"""The doctor's own prompts, in text that no server has seen."""

import itertools
from dataclasses import dataclass

from ttft.apis.request import TextPrompt
from ttft.workload.text import FreshText, TokenScale

QUESTION = "Explain tides in 100 words."
TINY_WORDS = 4


@dataclass(frozen=True, slots=True)
class Prefix:
    text: str
    words: int
    tokens: int
    group: int


@dataclass(frozen=True, slots=True)
class Ask:
    """A request about to be sent."""

    prompt: TextPrompt
    words: int
    group: int | None = None
    cached_tokens: int = 0


class Prompts:
    """Each opens with words of its own, which displace a template's default system text."""

    def __init__(self, scale: TokenScale, run_id: str) -> None:
        self.groups = itertools.count(1)
        self._scale = scale
        self._run_id = run_id
        self._text = FreshText()

    def fresh_words(self) -> str:
        return self._text.words(TINY_WORDS)

    def tiny(self, output_tokens: int = 1, group: int | None = None) -> Ask:
        return Ask(
            TextPrompt(QUESTION, output_tokens, self._text.words(TINY_WORDS)), TINY_WORDS, group
        )

    def without_system_prompt(self) -> Ask:
        return Ask(TextPrompt(f"{self._text.words(TINY_WORDS)} {QUESTION}", 1), TINY_WORDS)

    def never_seen(self, tokens: int, group: int | None = None) -> Ask:
        words = max(self._scale.words_for(tokens), TINY_WORDS)
        user = f"{self._text.words(words - TINY_WORDS)} {QUESTION}".lstrip()
        return Ask(TextPrompt(user, 1, self._text.words(TINY_WORDS)), words, group)

    def new_prefix(self, tokens: int) -> Prefix:
        words = max(round(tokens / self._scale.tokens_per_word), TINY_WORDS)
        return Prefix(self._text.words(words), words, tokens, next(self.groups))

    def on_prefix(self, prefix: Prefix, input_tokens: int, is_repeat: bool) -> Ask:
        own_words = max(self._scale.words_for(input_tokens) - prefix.words, 1)
        user = f"{self._text.words(own_words)} {QUESTION}"
        prompt = TextPrompt(user, 1, prefix.text, cache_key=f"ttft-{self._run_id}-{prefix.group}")
        cached_tokens = prefix.tokens if is_repeat else 0
        return Ask(prompt, prefix.words + own_words, prefix.group, cached_tokens)
