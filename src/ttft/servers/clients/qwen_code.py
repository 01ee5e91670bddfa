"""Qwen Code. Its settings are described in its docs/users/configuration/settings.md."""

from collections.abc import Mapping

from ttft.servers.clients.addressing import Addressing, AddressSetting, Invocation, Redirection
from ttft.servers.clients.config_text import json_config, last_assigned, merged, text_at
from ttft.servers.clients.program import ClientProgram
from ttft.servers.remedy import Advice

_VARIABLE = "OPENAI_BASE_URL"
_FLAG = "--openai-base-url"


def _address_settings(invocation: Invocation) -> list[AddressSetting]:
    """The flag outranks the environment, which outranks its files."""
    if url := invocation.flag(_FLAG):
        return [AddressSetting(_FLAG, url)]
    folders = [invocation.home, *invocation.folders]
    dotenvs = [f"{folder}/{name}" for folder in folders for name in (".env", ".qwen/.env")]
    config = merged(json_config(invocation.read(f"{each}/.qwen/settings.json")) for each in folders)
    url = (
        invocation.environment.get(_VARIABLE)
        or last_assigned(_VARIABLE, map(invocation.read, dotenvs))
        or text_at(config, "env", _VARIABLE)
        or text_at(config, "security", "auth", "baseUrl")
    )
    return [AddressSetting(_VARIABLE, url)]


def _redirect(invocation: Invocation, urls: Mapping[str, str], host: str) -> Redirection:
    if _FLAG not in urls:
        return Redirection(invocation.arguments, urls)
    arguments = list(invocation.arguments)
    for end, url in invocation.flag_values(_FLAG):
        arguments[end - 1] = arguments[end - 1].removesuffix(url) + urls[_FLAG]
    return Redirection(arguments)


QWEN_CODE = ClientProgram(
    name="qwen-code",
    agents=("qwencode/",),
    gives_tools=True,
    openings=("You are Qwen Code",),
    side_request_remedies=[
        Advice(
            "In Qwen Code's settings.json, set ui.enableFollowupSuggestions and "
            "memory.enableManagedAutoMemory to false, or point fastModel at a model on another "
            "server."
        )
    ],
    shorter_prompt_remedies=[
        Advice("Start Qwen Code with --exclude-tools for unused tools, and keep QWEN.md short.")
    ],
    commands=("qwen", "qwen-code"),
    addressing=Addressing(_address_settings, _redirect),
    connecting=(
        "Set OPENAI_API_KEY and OPENAI_MODEL, and start Qwen Code with `--auth-type openai`. A "
        "model under `modelProviders` in its settings.json keeps the `baseUrl` that it has there."
    ),
)
