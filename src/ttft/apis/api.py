"""The APIs that ttft speaks, and the protocols that carry them."""

import re
from enum import StrEnum
from functools import lru_cache


class Api(StrEnum):
    OPENAI_CHAT = "openai-chat"
    OPENAI_COMPLETIONS = "openai-completions"
    OPENAI_RESPONSES = "openai-responses"
    ANTHROPIC = "anthropic"
    GEMINI = "gemini"
    OLLAMA = "ollama"


PATH_ENDINGS = {
    Api.OLLAMA: "/api/chat",
    Api.OPENAI_CHAT: "/chat/completions",
    Api.OPENAI_COMPLETIONS: "/completions",
    Api.OPENAI_RESPONSES: "/responses",
    Api.ANTHROPIC: "/messages",
}
GEMINI_PATH = re.compile(r"/models/([^/:]+):(?:streamG|g)enerateContent$")


@lru_cache(256)
def api_of_path(path: str) -> Api | None:
    """Which API a request to this path would generate with."""
    if GEMINI_PATH.search(path):
        return Api.GEMINI
    if path.endswith("/api/generate"):
        return Api.OLLAMA
    if path.endswith("/messages") and not path.endswith("/v1/messages"):  # Many APIs have those.
        return None
    return next((api for api, ending in PATH_ENDINGS.items() if path.endswith(ending)), None)


def model_of_path(path: str) -> str | None:
    match = GEMINI_PATH.search(path)
    return match[1] if match else None


class Transport(StrEnum):
    HTTP1 = "http1"
    HTTP2 = "http2"
    WEBSOCKET = "websocket"


class Caching(StrEnum):
    """Whose rules for caching a prefix apply."""

    OPENAI = "openai"
    ANTHROPIC = "anthropic"
    GEMINI = "gemini"
    VLLM = "vllm"
    SGLANG = "sglang"
    LLAMA_SERVER = "llama-server"
    OLLAMA = "ollama"
    TTFT = "ttft"
