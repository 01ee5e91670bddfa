"""The programs that people talk to a model through, one file each, and how to find one."""

import re
from collections.abc import Mapping, Sequence

from ttft.apis.segments import TOOLS, Segment
from ttft.servers.clients import aider, claude_code, cline, codex, open_webui, opencode, qwen_code
from ttft.servers.clients.program import ClientProgram

CLIENTS = [
    claude_code.CLAUDE_CODE,
    aider.AIDER,
    opencode.OPENCODE,
    codex.CODEX,
    qwen_code.QWEN_CODE,
    open_webui.OPEN_WEBUI,
    cline.CLINE,
]

_NAMING_HEADERS = ("user-agent", "originator", "x-title")
_OPENING_PARTS = 3
# Programs that start another, and their words for doing so.
_LAUNCHER = re.compile(
    "npx|p?npm|pnpx|yarn|bunx?|node|uvx?|pipx|poetry|python|env|nice|nohup|time|timeout"
    "|run|tool|exec|dlx|x"
)
_ENDING = re.compile(r"(?<=.)@.*|==.*|\.(?:exe|[cm]?js)$|(?<=python)[\d.]+$")


def client_named(name: str | None) -> ClientProgram | None:
    return next((each for each in CLIENTS if each.name == name), None)


def client_of_command(command: Sequence[str]) -> tuple[ClientProgram | None, int]:
    """The client that a command line starts, and the place of the client's first argument."""
    names = [_ENDING.sub("", word.rpartition("/")[2]) for word in command]
    for place, name in enumerate(names):
        before = command[place - 1] if place else ""
        is_package = before in ("-p", "--package", "--from", "--spec", "--with")
        client = next((each for each in CLIENTS if name in each.commands), None)
        if client and not is_package:
            return client, place + 1
        is_option = command[place].startswith("-") or "=" in command[place] or name[:1].isdigit()
        if not (_LAUNCHER.fullmatch(name) or is_option or before.startswith("-")):
            break
    return None, len(command)


def client_of_request(
    headers: Mapping[str, str], segments: Sequence[Segment]
) -> ClientProgram | None:
    """Header names are in lower case."""
    names = [name.lower() for header in _NAMING_HEADERS if (name := headers.get(header))]
    for client in CLIENTS:
        if any(name.startswith(client.agents) for name in names):
            return client
        if any(header in headers for header in client.headers):
            return client
    texts = [each.text for each in segments[:_OPENING_PARTS] if each.role != TOOLS]
    return next((each for each in CLIENTS if any(t.startswith(each.openings) for t in texts)), None)
