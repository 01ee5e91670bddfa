"""Putting turns into words, and those into an API's request body."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

from ttft.apis.api import Dialect
from ttft.apis.known import APIS, output_limit
from ttft.apis.request import Body, TextPrompt, merged
from ttft.apis.segments import INSTRUCTION_FIELDS, PROMPT_FIELDS
from ttft.workload.text import WORDS, FreshText, TokenScale
from ttft.workload.turns import Job, Turn

# For servers that can't be told to ignore the end of an answer.
_INSTRUCTION = "now write a very long story"
_INSTRUCTION_WORDS = len(_INSTRUCTION.split())
_LEAST_WORDS_TO_INSTRUCT = 4 * _INSTRUCTION_WORDS  # So that most of a prompt is still fresh.
_OPENING_WORDS = 4
_TEXT_FIELDS = (*INSTRUCTION_FIELDS, *PROMPT_FIELDS, "content", "parts", "text")
_TOP_LEVEL_LIMITS = [name for api in APIS if not api.limit_holder for name in api.limit_fields]


@dataclass(slots=True)
class Wording:
    """What the workers of one step must agree on. A new `seed` makes every prefix new."""

    dialect: Dialect
    scale: TokenScale = field(default_factory=TokenScale)
    vocabulary: Sequence[str] = field(default_factory=lambda: WORDS)
    is_verbatim: bool = False
    seed: int = 0


@dataclass(slots=True)
class Conversation:
    """The requests of one job so far."""

    job: Job
    system: str = ""
    history: tuple[str, ...] = ()
    tokens: int = 0  # Of all that has been said.


@dataclass(frozen=True, slots=True)
class Composed:
    body: Body
    user: str
    input_tokens: int | None
    cached_tokens: int | None


class Composer:
    def __init__(self, wording: Wording) -> None:
        self.wording = wording
        self._text = FreshText(wording.vocabulary, wording.seed)
        self._tokens_per_word = wording.scale.tokens_per_word

    def compose(self, conversation: Conversation, turn: Turn) -> Composed:
        if turn.body is not None:
            return Composed(self._own_body(turn, turn.body, conversation.job.lap), "", None, None)
        input_tokens = cached_tokens = None
        if turn.text is not None:
            user = self._own_text(conversation, turn, turn.text)
        elif conversation.history:
            user = self._question(max(round(turn.input_tokens / self._tokens_per_word), 1))
            cached_tokens = conversation.tokens
        else:
            user = self._first_prompt(conversation, turn)
            input_tokens = turn.input_tokens
            cached_tokens = sum(tokens for _, tokens in turn.blocks)
        cache_key = f"ttft-{self.wording.seed}-{turn.blocks[0][0]}" if turn.blocks else None
        prompt = TextPrompt(
            user, turn.output_tokens, conversation.system, conversation.history, cache_key
        )
        return Composed(self.wording.dialect.body(prompt), user, input_tokens, cached_tokens)

    def _first_prompt(self, conversation: Conversation, turn: Turn) -> str:
        left = max(self.wording.scale.words_for(turn.input_tokens), 1)
        texts = []
        for key, tokens in turn.blocks:
            # A chat needs a user's turn, so one word is always left for it.
            if count := min(max(round(tokens / self._tokens_per_word), 1), left - 1):
                texts.append(self._text.block(key, count))
                left -= count
        conversation.system = " ".join(texts)
        return self._question(left)

    def _question(self, words: int) -> str:
        if words < _LEAST_WORDS_TO_INSTRUCT:
            return self._text.words(words)
        return f"{self._text.words(words - _INSTRUCTION_WORDS)} {_INSTRUCTION}"

    def _opening(self, lap: int) -> str:
        """The same for a whole pass through a file, so that its prompts share what they did."""
        if self.wording.is_verbatim:
            return ""
        return f"({self._text.block(-1 - lap, _OPENING_WORDS)})\n"

    def _own_text(self, conversation: Conversation, turn: Turn, text: str) -> str:
        if conversation.history:
            return text
        opening = self._opening(conversation.job.lap)
        conversation.system = turn.system and opening + turn.system
        return text if turn.system else opening + text

    def _own_body(self, turn: Turn, body: Body, lap: int) -> Body:
        dialect = self.wording.dialect
        body = copy.deepcopy(body)
        _open_with(body, self._opening(lap))
        if not (turn.keeps_own_limit and output_limit(body)):
            ours = dialect.body(TextPrompt("", turn.output_tokens))
            # Each takes our value, or goes if we have none.
            names = filter(None, (*_TOP_LEVEL_LIMITS, dialect.api.limit_holder, "ignore_eos"))
            body = merged(body, {name: ours.get(name) for name in names})
        return dialect.streaming(body)


def _open_with(holder: object, opening: str) -> bool:
    """Put the opening before the first text that the model reads. Returns whether there was one."""
    if isinstance(holder, list):
        return any(_open_with(item, opening) for item in holder)
    if not isinstance(holder, dict):
        return False
    for name in _TEXT_FIELDS:
        if isinstance(value := holder.get(name), str) and value:
            holder[name] = opening + value
            return True
        if _open_with(value, opening):
            return True
    return False
