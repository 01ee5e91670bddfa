"""Codex. Its settings are described at developers.openai.com/codex/config-reference."""

import json
from collections.abc import Mapping

from ttft.servers.clients.addressing import Addressing, AddressSetting, Invocation, Redirection
from ttft.servers.clients.config_text import Config, merged, text_at, toml_config
from ttft.servers.clients.program import ClientProgram
from ttft.servers.openai import OPENAI
from ttft.servers.remedy import Advice

_OVERRIDE_FLAGS = ("-c", "--config")
_OPENAI_SETTING = "openai_base_url"
_LOCAL_VARIABLE = "CODEX_OSS_BASE_URL"
_LOCAL_PORTS = {"ollama": 11434, "lmstudio": 1234}  # Of its built-in providers.


def _config(invocation: Invocation) -> Config:
    folder = invocation.environment.get("CODEX_HOME") or f"{invocation.home}/.codex"
    layers = [toml_config(invocation.read(f"{folder}/config.toml"))]
    if profile := invocation.flag("-p", "--profile"):
        layers.append(toml_config(invocation.read(f"{folder}/{profile}.config.toml")))
    for _, override in invocation.flag_values(*_OVERRIDE_FLAGS):
        key, _, value = override.partition("=")  # A value that is no TOML is a string.
        layers.append(toml_config(override) or toml_config(f"{key}={json.dumps(value)}"))
    return merged(layers)


def _address_settings(invocation: Invocation) -> list[AddressSetting]:
    config = _config(invocation)
    provider = text_at(config, "model_provider") or "openai"
    if "--oss" in invocation.arguments:
        provider = (
            invocation.flag("--local-provider") or text_at(config, "oss_provider") or "ollama"
        )
    if provider in _LOCAL_PORTS:
        port = invocation.environment.get("CODEX_OSS_PORT") or _LOCAL_PORTS[provider]
        url = invocation.environment.get(_LOCAL_VARIABLE) or f"http://localhost:{port}/v1"
        return [AddressSetting(_LOCAL_VARIABLE, url)]
    if provider == "openai":
        return [AddressSetting(_OPENAI_SETTING, text_at(config, _OPENAI_SETTING))]
    base_url = text_at(config, "model_providers", provider, "base_url")
    return [AddressSetting(f"model_providers.{provider}.base_url", base_url)]


def _redirect(invocation: Invocation, urls: Mapping[str, str], host: str) -> Redirection:
    if _LOCAL_VARIABLE in urls:
        return Redirection(invocation.arguments, urls)
    overrides = urls
    if _OPENAI_SETTING in urls and host not in OPENAI.hosts:
        overrides = _overrides_for_another_host(invocation, urls[_OPENAI_SETTING])
    added = [
        word for key, text in overrides.items() for word in ("-c", f"{key}={json.dumps(text)}")
    ]
    # Right behind the user's own, as those after a subcommand replace those before it.
    place = max((end for end, _ in invocation.flag_values(*_OVERRIDE_FLAGS)), default=0)
    return Redirection(invocation.with_arguments(place, added))


def _overrides_for_another_host(invocation: Invocation, url: str) -> dict[str, str]:
    """Its built-in provider sends the user's OpenAI login, so only the user may move that."""
    if text_at(_config(invocation), _OPENAI_SETTING):
        return {_OPENAI_SETTING: url}
    provider = {"name": "ttft", "base_url": url, "wire_api": "responses"}
    if invocation.environment.get("OPENAI_API_KEY"):
        provider["env_key"] = "OPENAI_API_KEY"
    fields = {f"model_providers.ttft.{key}": value for key, value in provider.items()}
    return {"model_provider": "ttft", **fields}


CODEX = ClientProgram(
    name="Codex",
    agents=("codex",),
    gives_tools=True,
    openings=("You are Codex", "You are a coding agent running in the Codex CLI"),
    shorter_prompt_remedies=[
        Advice(
            "In Codex's config.toml, give unused MCP servers `enabled = false`, and lower "
            "`project_doc_max_bytes` and `tool_output_token_limit`."
        )
    ],
    commands=("codex",),
    addressing=Addressing(_address_settings, _redirect),
    connecting=(
        "Codex takes its address from the `base_url` of the `model_provider` in its config.toml. "
        "ttft overrides that if `codex` itself follows the --, and not a script that starts it."
    ),
)
