"""The servers that ttft knows, and how to find one."""

import re

from ttft.apis.api import Api
from ttft.record.record import ServerTimings
from ttft.record.run import UNRECOGNISED
from ttft.servers import (
    anthropic,
    gemini,
    hosted,
    kong,
    litellm,
    llama_server,
    nginx,
    ollama,
    openai,
    sglang,
    tensorrt_llm,
    ttft_serve,
    vllm,
)
from ttft.servers.server import Server

UNKNOWN = Server(name=UNRECOGNISED)

# The first that fits wins, so one that imitates another comes before it.
SERVERS = [
    openai.OPENAI,
    anthropic.ANTHROPIC,
    gemini.GEMINI,
    *hosted.PROVIDERS,
    ollama.OLLAMA,
    ttft_serve.TTFT_SERVE,
    llama_server.LLAMA_SERVER,
    vllm.VLLM,
    sglang.SGLANG,
    tensorrt_llm.TENSORRT_LLM,
    tensorrt_llm.NIM,
    litellm.LITELLM,
    kong.KONG,
    nginx.NGINX,
]

PROVIDER_NAMES = [server.provider_name for server in SERVERS if server.provider_name]


def server_named(name: str | None) -> Server:
    """By any of its names, in any case."""
    wanted = (name or "").lower()
    return next((each for each in SERVERS if wanted in map(str.lower, each.names)), UNKNOWN)


def server_at(host: str) -> Server | None:
    """The provider at a host, which may have a port."""
    name = host.partition(":")[0]
    parent = "." + name.partition(".")[2]
    return next((each for each in SERVERS if name in each.hosts or parent in each.hosts), None)


def server_of_model(model: str) -> Server | None:
    for server in SERVERS:
        if server.model_pattern and re.match(server.model_pattern, model, re.IGNORECASE):
            return server
    return None


def server_owning(owned_by: object) -> Server | None:
    return next((each for each in SERVERS if owned_by and each.owned_by == owned_by), None)


def gateway_named(server_header: str | None) -> Server | None:
    return next((each for each in SERVERS if each.is_gateway and _signs(each, server_header)), None)


def server_of_answer(
    host: str,
    api: Api | None = None,
    server_header: str | None = None,
    timings: ServerTimings | None = None,
) -> Server | None:
    """As far as one answer gives it away."""
    if provider := server_at(host):
        return provider
    for server in SERVERS:
        if not (server.is_hosted or server.is_gateway) and (
            (api and api == server.own_api)
            or (server.port and host.endswith(f":{server.port}"))
            or (
                server.telltale_timing
                and getattr(timings, server.telltale_timing, None) is not None
            )
            or _signs(server, server_header)
        ):
            return server
    return None


def _signs(server: Server, server_header: str | None) -> bool:
    return any(word in (server_header or "") for word in server.headers)
