"""OpenAI's plain completions, which take one text. They stream as its chat does."""

from ttft.apis.api import Dialect
from ttft.apis.events import Event
from ttft.apis.llama_completion import LLAMA_COMPLETION
from ttft.apis.openai_chat import ChatServing, OpenAiChat, ignore_eos_field
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt
from ttft.apis.serving import PieceKind


class OpenAiCompletions(OpenAiChat):
    name = "openai-completions"
    path = "/completions"
    prompt_field = "prompt"

    def would_take(self, body: Body) -> bool:
        return "messages" not in body

    def body(self, prompt: TextPrompt, dialect: Dialect) -> Body:
        text = prompt.as_one_text()
        return {"prompt": text, "max_tokens": prompt.max_tokens, **ignore_eos_field(dialect)}

    def read_event(self, event: Event, reading: Reading) -> None:
        if "content" in event and "choices" not in event:
            # At /completions without /v1, llama-server answers in its own API.
            LLAMA_COMPLETION.read_event(event, reading)
        else:
            super().read_event(event, reading)


OPENAI_COMPLETIONS = OpenAiCompletions()


class CompletionsServing(ChatServing):
    api = OPENAI_COMPLETIONS
    path = "/v1/completions"
    id_prefix = "cmpl-"
    _object = "text_completion"

    @property
    def is_chat(self) -> bool:
        return False

    def _whole_part(self) -> Body:
        return {"text": self.text_of(PieceKind.TEXT)}

    def _chunk(self, delta: Body, finish_reason: str | None = None) -> Body:
        return self._with_choice({"text": delta.get("content", "")}, finish_reason)
