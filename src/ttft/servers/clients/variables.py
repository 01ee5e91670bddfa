"""The environment variables from which the providers' SDKs, and LiteLLM, take a base URL."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ttft.servers.clients.addressing import AddressSetting

_OLLAMA_PORT = 11434


class UrlVariable(NamedTuple):
    name: str
    sdk: str
    version: str  # What its reader expects at the end of the URL.
    key_variables: tuple[str, ...]


_OPENAI_KEYS = ("OPENAI_API_KEY",)
_ANTHROPIC_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
_GEMINI_KEYS = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
_OLLAMA_KEYS = ("OLLAMA_API_KEY",)

# OLLAMA_HOST is last, as it is often set for the server's sake alone.
URL_VARIABLES = [
    UrlVariable("OPENAI_BASE_URL", "OpenAI", "/v1", _OPENAI_KEYS),
    UrlVariable("OPENAI_API_BASE", "OpenAI", "/v1", _OPENAI_KEYS),
    UrlVariable("ANTHROPIC_BASE_URL", "Anthropic", "", _ANTHROPIC_KEYS),
    UrlVariable("ANTHROPIC_API_BASE", "Anthropic", "", _ANTHROPIC_KEYS),
    UrlVariable("GOOGLE_GEMINI_BASE_URL", "Gemini", "", _GEMINI_KEYS),
    UrlVariable("GEMINI_API_BASE", "Gemini", "/v1beta", _GEMINI_KEYS),
    UrlVariable("OLLAMA_API_BASE", "Ollama", "", _OLLAMA_KEYS),
    UrlVariable("OLLAMA_HOST", "Ollama", "", _OLLAMA_KEYS),
]


def setting_of(variable: UrlVariable, environment: Mapping[str, str]) -> AddressSetting:
    url = environment.get(variable.name, "").strip() or None
    if url and variable.name == "OLLAMA_HOST":
        url = _ollama_url(url)
    return AddressSetting(variable.name, url, variable.version)


def _ollama_url(text: str) -> str:
    """It may lack its scheme, host or port, or be the address that the server listens on."""
    scheme, _, rest = text.rpartition("://")
    authority, slash, path = rest.partition("/")
    authority = re.sub(r"^(0\.0\.0\.0|\[::\]|)(?=:\d+$|$)", "127.0.0.1", authority)
    if not scheme and not re.search(r":\d+$", authority):
        authority += f":{_OLLAMA_PORT}"
    return f"{scheme or 'http'}://{authority}{slash}{path}"
