"""From messages to tokens, by the model's own chat template, run in a sandbox."""

import re
from functools import lru_cache
from itertools import pairwise
from typing import Any

import jinja2

from ttft.apis.templates import compile_template, to_json
from ttft.engine.backends.seam import Model
from ttft.engine.chat.calls import CALL_CLOSE, CALL_OPEN
from ttft.engine.chat.plainer import ever_plainer
from ttft.engine.chat.requests import Json

# A non-character, set inside any control token that a user's text spells out. The prompt is
# tokenised piece by piece between them, so that such text stays text.
_BREAK = "\ufdd0"

# A prompt's messages are tokenised one by one, and the latest are remembered for the next turn.
_REMEMBERED_MESSAGES = 4096
_REMEMBERED_CHARS = 1 << 23

# Without this, a small model that was not taught the format just makes the same call again.
_AFTER_RESULT = "\nIf that is enough, tell me the answer in your own words."


class TemplateError(ValueError):
    """The messages don't suit this model."""


class ChatTemplate:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._template: jinja2.Template | None = None
        self._problem = "This model has no chat template. Use /v1/completions."
        self.source = model.chat_template
        try:
            if self.source:
                self._template = compile_template(
                    self.source,
                    bos_token=self._spelling(model.first_token),
                    eos_token=self._spelling(model.last_token),
                )
        except jinja2.TemplateError as error:
            self._problem = f"This model's chat template can't be read: {error}"
        spellings = [text for text in map(self._spelling, model.control_tokens) if len(text) > 1]
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._remembered = lru_cache(_REMEMBERED_MESSAGES)(self._tokens_of)
        self._remembered_chars = 0

    def render(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        """What the template refuses is said more plainly, a step at a time, until it is taken."""
        if self._template is None:
            raise TemplateError(self._problem)
        knows_tools = re.search(r"\btools\b", self.source)
        if tools and knows_tools:
            variables = {**variables, "tools": tools}
        elif tools:
            messages = _with_tool_instructions(messages, tools)
        if "tool_calls" not in self.source:
            after_result = "" if knows_tools else _AFTER_RESULT
            messages = [_with_calls_as_text(message, after_result) for message in messages]
        if ".thinking" in self.source:  # gpt-oss's name for it, which it refuses beside content.
            messages = [_with_thinking(message) for message in messages]
        complaints = []
        for context in ever_plainer(
            {**variables, "add_generation_prompt": True, "messages": messages}
        ):
            try:
                return self._template.render(self._defuse(context))
            except Exception as error:  # A template is foreign code, and may raise anything.
                complaints.append(error)
        raise TemplateError(f"The model's chat template refuses these messages: {complaints[0]}")

    def tokenize(self, rendered: str, salt: int = 0) -> list[int]:
        """No token reaches across the start of a control token, so the text is cut there."""
        cuts = [0, *(found.start() for found in self._control.finditer(rendered)), len(rendered)]
        tokens: list[int] = []
        for start, end in pairwise(cuts):
            tokens += self._remembered(rendered[start:end], salt)
        return with_first_token(tokens, self._model)

    def _tokens_of(self, text: str, salt: int) -> list[int]:
        """The salt keeps one tenant from timing what another has sent."""
        self._remembered_chars += len(text)
        if self._remembered_chars > _REMEMBERED_CHARS:
            self._remembered.cache_clear()
            self._remembered_chars = len(text)
        return [token for piece in text.split(_BREAK) for token in self._model.tokenize(piece)]

    def _spelling(self, token: int) -> str:
        return self._model.piece(token, True).decode(errors="replace")

    def _defuse(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda match: match[0][0] + _BREAK + match[0][1:], value)
        if isinstance(value, list):
            return [self._defuse(item) for item in value]
        if isinstance(value, dict):
            return {self._defuse(name): self._defuse(item) for name, item in value.items()}
        return value


def _with_tool_instructions(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that knows no tools, in the format that most small models have seen."""
    listing = "\n".join(to_json(tool["function"]) for tool in tools)
    text = (
        f"You may call these functions:\n<tools>\n{listing}\n</tools>\nTo call one, answer with:\n"
        f'{CALL_OPEN}\n{{"name": NAME, "arguments": OBJECT}}\n{CALL_CLOSE}'
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def _with_thinking(message: Json) -> Json:
    thought = message.get("reasoning_content")
    return message | {"thinking": thought} if thought and not message["content"] else message


def _with_calls_as_text(message: Json, after_result: str) -> Json:
    if message["role"] == "tool":
        return {
            "role": "user",
            "content": f"<tool_response>\n{message['content']}\n</tool_response>{after_result}",
        }
    calls = [
        f"{CALL_OPEN}\n{to_json(call['function'])}\n{CALL_CLOSE}"
        for call in message.get("tool_calls", ())
    ]
    return {**message, "content": "\n".join(filter(None, (message["content"], *calls)))}


def with_first_token(tokens: list[int], model: Model) -> list[int]:
    needs_one = model.wants_first_token and tokens[:1] != [model.first_token]
    return [model.first_token, *tokens] if needs_one else tokens
