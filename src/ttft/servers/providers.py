"""Hosted APIs, by host name."""

from typing import NamedTuple

from ttft.apis.api import Api
from ttft.record.run import ServerKind


class Provider(NamedTuple):
    key_variables: tuple[str, ...]
    kind: ServerKind = ServerKind.HOSTED
    api: Api = Api.OPENAI_CHAT
    key_header: str | None = None


_OPENAI = Provider(("OPENAI_API_KEY",), ServerKind.OPENAI)
# A leading dot stands for any name under it.
_PROVIDERS = {
    "api.openai.com": _OPENAI,
    ".api.openai.com": _OPENAI,
    ".openai.azure.com": Provider(("AZURE_OPENAI_API_KEY",), key_header="api-key"),
    "api.anthropic.com": Provider(("ANTHROPIC_API_KEY",), ServerKind.ANTHROPIC, Api.ANTHROPIC),
    "generativelanguage.googleapis.com": Provider(
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"), ServerKind.GEMINI, Api.GEMINI
    ),
    "ollama.com": Provider(("OLLAMA_API_KEY",), api=Api.OLLAMA),
    "openrouter.ai": Provider(("OPENROUTER_API_KEY",)),
    "api.groq.com": Provider(("GROQ_API_KEY",)),
    "api.together.xyz": Provider(("TOGETHER_API_KEY",)),
    "api.fireworks.ai": Provider(("FIREWORKS_API_KEY",)),
    "api.mistral.ai": Provider(("MISTRAL_API_KEY",)),
    "api.deepseek.com": Provider(("DEEPSEEK_API_KEY",)),
    "api.cerebras.ai": Provider(("CEREBRAS_API_KEY",)),
    "api.x.ai": Provider(("XAI_API_KEY",)),
}


def provider_at(host: str) -> Provider | None:
    return _PROVIDERS.get(host) or _PROVIDERS.get("." + host.partition(".")[2])
