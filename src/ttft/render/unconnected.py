"""What `ttft run` says if its command never called the proxy."""

from ttft.render.blocks import Block, Headline, Report, Text
from ttft.servers.clients.program import ClientProgram

_ANY_CLIENT = (
    "The command must take its address from a variable such as OPENAI_BASE_URL, "
    "ANTHROPIC_BASE_URL, GOOGLE_GEMINI_BASE_URL or OLLAMA_HOST."
)
_BY_HAND = (
    "To set the address by hand, give `ttft run` a fixed `--port 8100`, and make the client's "
    "base URL http://127.0.0.1:8100/v1."
)


def unconnected_report(client: ClientProgram | None) -> Report:
    blocks: list[Block] = [
        Headline("No request to a model came through the proxy."),
        Text(client.connecting if client else _ANY_CLIENT),
        Text(_BY_HAND),
    ]
    return Report("ttft run", "", blocks, [])
