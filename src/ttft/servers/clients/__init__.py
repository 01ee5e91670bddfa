"""The programs that people talk to a model through, one file each, and how to find one."""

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


def client_named(name: str | None) -> ClientProgram | None:
    return next((each for each in CLIENTS if each.name == name), None)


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
