"""opencode. Its settings are described at opencode.ai/docs/config."""

import json
import re
from collections.abc import Mapping

from ttft.servers.clients.addressing import Addressing, AddressSetting, Invocation, Redirection
from ttft.servers.clients.config_text import Config, json_config, merged, table_at, text_at
from ttft.servers.clients.program import ClientProgram
from ttft.servers.remedy import Advice, Remedy

_INLINE_VARIABLE = "OPENCODE_CONFIG_CONTENT"  # It outranks the user's files.
_FILES = ("opencode.json", "opencode.jsonc")
_VARIABLE = re.compile(r"\{env:(\w+)\}")


def _prefix_remedies(where: str) -> list[Remedy]:
    if where.startswith(("messages", "input")) and "[0]." not in where:
        text = 'In opencode.json, set "compaction": {"prune": false}.'
        return [Advice(text, note="It then keeps old tool results as they were.")]
    return []


def _config(invocation: Invocation) -> Config:
    environment = invocation.environment
    settings_folder = environment.get("XDG_CONFIG_HOME") or f"{invocation.home}/.config"
    paths = [f"{settings_folder}/opencode/{name}" for name in ("config.json", *_FILES)]
    paths.append(environment.get("OPENCODE_CONFIG", ""))
    hidden = [f"{folder}/.opencode" for folder in (*invocation.folders, invocation.home)]
    for folder in filter(
        None, [*invocation.folders, *hidden, environment.get("OPENCODE_CONFIG_DIR")]
    ):
        paths += (f"{folder}/{name}" for name in _FILES)
    texts = [*map(invocation.read, paths), environment.get(_INLINE_VARIABLE, "")]
    return merged(map(json_config, texts))


def _address_settings(invocation: Invocation) -> list[AddressSetting]:
    """One for each provider that has a base URL, and for that of the chosen model."""
    config = _config(invocation)
    model = invocation.flag("-m", "--model") or text_at(config, "model") or ""
    chosen = model.partition("/")[0]
    settings = []
    for provider in dict.fromkeys(filter(None, [chosen, *table_at(config, "provider")])):
        written = text_at(config, "provider", provider, "options", "baseURL") or ""
        url = _VARIABLE.sub(lambda match: invocation.environment.get(match[1], ""), written)
        if url or provider == chosen:
            version = "/v1beta" if provider == "google" else "/v1"
            settings.append(AddressSetting(provider, url or None, version))
    return settings


def _redirect(invocation: Invocation, urls: Mapping[str, str], host: str) -> Redirection:
    providers = {name: {"options": {"baseURL": url}} for name, url in urls.items()}
    inline = json_config(invocation.environment.get(_INLINE_VARIABLE, ""))
    content = json.dumps(merged([inline, {"provider": providers}]))
    return Redirection(invocation.arguments, {_INLINE_VARIABLE: content})


OPENCODE = ClientProgram(
    name="opencode",
    agents=("opencode",),
    gives_tools=True,
    openings=("You are opencode", "You are OpenCode"),
    prefix_remedies=_prefix_remedies,
    side_request_remedies=[
        Advice(
            'In opencode.json, set "agent": {"title": {"disable": true}}, or point "small_model" '
            "at a model on another server."
        )
    ],
    shorter_prompt_remedies=[
        Advice(
            'In opencode.json, give unused MCP servers "enabled": false, and turn off unused tools '
            'under "tools". Keep AGENTS.md short.'
        )
    ],
    commands=("opencode", "opencode-ai"),
    addressing=Addressing(_address_settings, _redirect),
    connecting=(
        'In opencode.json, add a provider with `"npm": "@ai-sdk/openai-compatible"` and the '
        "server's address as `options.baseURL`. Choose it with `-m PROVIDER/MODEL`."
    ),
)
