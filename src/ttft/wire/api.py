"""The APIs that ttft speaks, and the protocols that carry them."""

from enum import StrEnum


class Api(StrEnum):
    OPENAI_CHAT = "openai-chat"
    OPENAI_COMPLETIONS = "openai-completions"
    OPENAI_RESPONSES = "openai-responses"
    ANTHROPIC = "anthropic"
    GEMINI = "gemini"
    OLLAMA = "ollama"


class Transport(StrEnum):
    HTTP1 = "http1"
    HTTP2 = "http2"
    WEBSOCKET = "websocket"
