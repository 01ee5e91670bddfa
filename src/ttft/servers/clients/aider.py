"""aider, checked against 0.86 (args.py, main.py, and the prompts under coders/).

It calls through a library whose headers do not name it, so its prompts have to.
"""

from collections.abc import Mapping

from ttft.servers.clients.addressing import Addressing, AddressSetting, Invocation, Redirection
from ttft.servers.clients.config_text import last_assigned
from ttft.servers.clients.program import ClientProgram
from ttft.servers.clients.variables import URL_VARIABLES
from ttft.servers.remedy import Advice, Flags, Remedy

_NAME = "aider"
_BASE_OPTION = "openai-api-base"


def _prefix_remedies(where: str) -> list[Remedy]:
    """Its repository map comes after a number of examples that depends on the edit format."""
    if not where.startswith("messages") or where.startswith("messages[0]"):
        return []
    note = (
        "The repository map, which comes before the conversation, then changes only with the "
        "files in the chat. With --map-refresh manual it waits for /map-refresh."
    )
    return [Flags(_NAME, add=("--map-refresh", "files"), note=note)]


def _address_settings(invocation: Invocation) -> list[AddressSetting]:
    """Its flags and files, .env too, outrank the environment."""
    folders = [invocation.home, *invocation.folders[:1], *invocation.folders[-1:]]
    configs = [f"{folder}/.aider.conf.yml" for folder in folders]
    if config := invocation.flag("-c", "--config"):
        configs = [config]
    dotenvs = [*(f"{folder}/.env" for folder in folders), invocation.flag("--env-file") or ""]
    assignments = [*map(invocation.read, dotenvs)]
    assignments += (value for _, value in invocation.flag_values("--set-env"))

    option = (
        invocation.flag(f"--{_BASE_OPTION}")
        or last_assigned("AIDER_OPENAI_API_BASE", assignments)
        or invocation.environment.get("AIDER_OPENAI_API_BASE")
        or last_assigned(_BASE_OPTION, map(invocation.read, configs))
    )
    urls = {each.name: last_assigned(each.name, assignments) for each in URL_VARIABLES}
    urls["OPENAI_API_BASE"] = option or urls["OPENAI_API_BASE"]
    urls["OLLAMA_HOST"] = None  # It does not read that one.
    return [AddressSetting(v.name, urls[v.name], v.version) for v in URL_VARIABLES if urls[v.name]]


def _redirect(invocation: Invocation, urls: Mapping[str, str], host: str) -> Redirection:
    added = []
    for name, url in urls.items():
        if name == "OPENAI_API_BASE":
            added += [f"--{_BASE_OPTION}", url]
        else:
            added += ["--set-env", f"{name}={url}"]
    return Redirection(invocation.with_arguments(invocation.flags_end, added))


AIDER = ClientProgram(
    name=_NAME,
    agents=("aider",),
    openings=(
        "Act as an expert software developer",
        "Act as an expert code analyst",
        "Act as an expert architect engineer",
        "You are an expert software engineer that generates concise",
        "*Briefly* summarize this partial conversation",
    ),
    prefix_remedies=_prefix_remedies,
    side_request_remedies=[
        Flags(_NAME, add=("--no-auto-commits",), note="It then asks for no commit messages."),
        Advice("Or send those and its summaries to another server's model, with --weak-model."),
    ],
    shorter_prompt_remedies=[
        Flags(_NAME, add=("--map-tokens", "512"), note="0 leaves out the repository map."),
        Advice("/tokens shows what fills the prompt, and /drop removes a file from it."),
    ],
    commands=("aider", "aider-chat"),
    addressing=Addressing(_address_settings, _redirect),
    connecting=(
        "Give aider a model whose name starts with the server's API, as in `--model openai/NAME` "
        "or `--model ollama_chat/NAME`. Remove any `api_base` from .aider.model.settings.yml."
    ),
)
