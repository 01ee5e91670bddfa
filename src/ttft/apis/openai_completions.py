"""OpenAI's plain completions, which take one text. They stream as its chat does."""

from ttft.apis.api import Dialect
from ttft.apis.openai_chat import OpenAiChat, ignore_eos_field
from ttft.apis.request import Body, TextPrompt


class OpenAiCompletions(OpenAiChat):
    name = "openai-completions"
    path = "/completions"
    prompt_field = "prompt"

    def body(self, prompt: TextPrompt, dialect: Dialect) -> Body:
        text = "\n\n".join(filter(None, (prompt.system, *prompt.history, prompt.user)))
        return {"prompt": text, "max_tokens": prompt.max_tokens, **ignore_eos_field(dialect)}


OPENAI_COMPLETIONS = OpenAiCompletions()
