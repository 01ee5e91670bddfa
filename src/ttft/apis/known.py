"""The APIs that ttft speaks, and how to find one."""

from functools import lru_cache

from ttft.apis import (
    anthropic,
    gemini,
    llama_completion,
    ollama,
    openai_chat,
    openai_completions,
    openai_responses,
    sglang_generate,
)
from ttft.apis.api import Api
from ttft.apis.request import Body
from ttft.apis.serving import Serving

# The first whose path fits wins. An unknown server is tried with them in this order.
APIS: list[Api] = [
    openai_chat.OPENAI_CHAT,
    openai_completions.OPENAI_COMPLETIONS,
    openai_responses.OPENAI_RESPONSES,
    anthropic.ANTHROPIC,
    ollama.OLLAMA,
    gemini.GEMINI,
    llama_completion.LLAMA_COMPLETION,
    sglang_generate.SGLANG_GENERATE,
]

# The routes on which `ttft serve` generates.
SERVED: list[type[Serving]] = [
    openai_chat.ChatServing,
    openai_completions.CompletionsServing,
    openai_responses.ResponsesServing,
    anthropic.MessagesServing,
    ollama.OllamaChatServing,
    ollama.OllamaGenerateServing,
]

API_NAMES = [api.name for api in APIS]


def api_named(name: str) -> Api:
    return APIS[API_NAMES.index(name)]


@lru_cache(256)
def api_of_path(path: str) -> Api | None:
    """Which API a request to this path would generate with."""
    return next((api for api in APIS if api.generates_at(path)), None)


@lru_cache(256)
def model_of_path(path: str) -> str | None:
    api = api_of_path(path)
    match = api.find_path(path) if api else None
    return match.groupdict().get("model") if match else None


def api_of_body(body: Body, spoken: Api) -> Api:
    """By its shape. One that several APIs would take is for the one that is spoken."""
    for api in reversed(APIS):  # The rarer an API, the more telling are its fields.
        if api.is_own_body(body):
            return api
    return next(api for api in (spoken, *APIS) if api.would_take(body))


def output_limit(body: Body) -> int | None:
    """Of a body of any API."""
    for api in APIS:
        holder = body.get(api.limit_holder) if api.limit_holder else body
        if not isinstance(holder, dict):
            continue
        for name in api.limit_fields:
            if isinstance(limit := holder.get(name), int) and limit > 0:
                return limit
    return None
