"""Hosted APIs of which only the address and the key are known. Records give them all one name."""

from dataclasses import replace

from ttft.apis import ollama
from ttft.servers.server import Server

HOSTED = Server(name="hosted API", is_hosted=True)


def _at(host: str, key_variable: str) -> Server:
    return replace(HOSTED, hosts=(host,), key_variables=(key_variable,))


PROVIDERS = [
    HOSTED,
    replace(_at(".openai.azure.com", "AZURE_OPENAI_API_KEY"), key_header="api-key"),
    replace(_at("ollama.com", "OLLAMA_API_KEY"), own_api=ollama.OLLAMA),
    _at("openrouter.ai", "OPENROUTER_API_KEY"),
    _at("api.groq.com", "GROQ_API_KEY"),
    _at("api.together.xyz", "TOGETHER_API_KEY"),
    _at("api.fireworks.ai", "FIREWORKS_API_KEY"),
    _at("api.mistral.ai", "MISTRAL_API_KEY"),
    _at("api.deepseek.com", "DEEPSEEK_API_KEY"),
    _at("api.cerebras.ai", "CEREBRAS_API_KEY"),
    _at("api.x.ai", "XAI_API_KEY"),
]
