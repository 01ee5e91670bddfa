"""Hosted APIs that serve others' models. Records give them all one name.

The paths are from each vendor's SDK, and from LiteLLM 1.108's `llms/`.
"""

import re
from dataclasses import replace

from ttft.apis import anthropic, ollama
from ttft.apis.api import Dialect
from ttft.servers import openai
from ttft.servers.server import Server

HOSTED = Server(name="hosted API", is_hosted=True)

# Azure's older API, which gateways imitate, names the model in the path and the version after it.
AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)$")
AZURE_API_VERSION = "api-version=2024-10-21"  # The last of that API that was no preview.


def _with_breakpoints(dialect: Dialect) -> Dialect:
    """Azure and OpenRouter pass OpenAI's breakpoints on, and a shared prefix misses without one."""
    takes_them = openai.takes_cache_breakpoints(dialect.model)
    return replace(dialect, takes_cache_key=takes_them, takes_cache_breakpoints=takes_them)


def _openrouter_quirks(dialect: Dialect) -> Dialect:
    """From its guide to prompt caching: Claude caches nothing without cache_control."""
    is_claude = dialect.model.startswith("anthropic/")
    return replace(_with_breakpoints(dialect), takes_cache_control=is_claude)


def _at(host: str, key_variable: str, base_path: str = "") -> Server:
    return replace(
        HOSTED, hosts=(host,), key_variables=(key_variable,), base_path=lambda api: base_path
    )


_AZURE = replace(
    HOSTED,
    hosts=(".openai.azure.com", ".services.ai.azure.com", ".cognitiveservices.azure.com"),
    base_path=lambda api: "/anthropic" if api == anthropic.ANTHROPIC else "/openai",
    key_variables=("AZURE_OPENAI_API_KEY",),
    key_header="api-key",
    quirks=_with_breakpoints,
)

PROVIDERS = [
    HOSTED,
    _AZURE,
    replace(_at("ollama.com", "OLLAMA_API_KEY"), own_api=ollama.OLLAMA),
    replace(_at("openrouter.ai", "OPENROUTER_API_KEY", "/api"), quirks=_openrouter_quirks),
    _at("api.groq.com", "GROQ_API_KEY", "/openai"),
    _at("api.together.xyz", "TOGETHER_API_KEY"),
    _at("api.fireworks.ai", "FIREWORKS_API_KEY", "/inference"),
    _at("api.mistral.ai", "MISTRAL_API_KEY"),
    _at("api.deepseek.com", "DEEPSEEK_API_KEY"),
    _at("api.cerebras.ai", "CEREBRAS_API_KEY"),
    _at("api.x.ai", "XAI_API_KEY"),
]
