"""Codex. Its settings are described at developers.openai.com/codex/config-reference."""

from ttft.servers.clients.program import ClientProgram
from ttft.servers.remedy import Advice

CODEX = ClientProgram(
    name="Codex",
    agents=("codex",),
    openings=("You are Codex", "You are a coding agent running in the Codex CLI"),
    shorter_prompt_remedies=[
        Advice(
            "In Codex's config.toml, give unused MCP servers `enabled = false`, and lower "
            "`project_doc_max_bytes` and `tool_output_token_limit`."
        )
    ],
)
