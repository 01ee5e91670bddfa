"""Claude Code. Its variables are listed at code.claude.com/docs/en/env-vars."""

from ttft.servers.clients.program import ClientProgram
from ttft.servers.remedy import Advice, Remedy, Variable

_NAME = "Claude Code"
# Where its billing line stands, as sent and after a gateway has turned it into a chat message.
_FIRST_INSTRUCTIONS = ("system", "system[0]", "messages[0].content", "messages[0].content[0]")


def _prefix_remedies(where: str) -> list[Remedy]:
    if where in _FIRST_INSTRUCTIONS:
        note = "That leaves out the line of its own that opens the system prompt."
        return [Variable(_NAME, "CLAUDE_CODE_ATTRIBUTION_HEADER", "0", note=note)]
    if where.startswith("system"):
        note = "That leaves its section on git out of the system prompt."
        return [Variable(_NAME, "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS", "1", note=note)]
    if where == "tools":
        return [Advice("Connect MCP servers before a session starts, and not during it.")]
    return []


CLAUDE_CODE = ClientProgram(
    name=_NAME,
    agents=("claude-cli/", "claude-code/"),
    gives_tools=True,
    headers=("x-claude-code-session-id",),
    openings=("x-anthropic-billing-header:", "You are Claude Code"),
    prefix_remedies=_prefix_remedies,
    side_request_remedies=[
        Variable(_NAME, "CLAUDE_CODE_DISABLE_TERMINAL_TITLE", "1"),
        Variable(_NAME, "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION", "false"),
        Advice("Its other background requests go to the model in ANTHROPIC_DEFAULT_HAIKU_MODEL."),
    ],
    shorter_prompt_remedies=[
        Advice(
            "In Claude Code, /context shows what fills the prompt. Turn off unused MCP servers "
            "with /mcp, name only the tools that you need with --tools, and keep CLAUDE.md short."
        )
    ],
    commands=("claude", "claude-code"),
    connecting=(
        "Claude Code reads ANTHROPIC_BASE_URL. Remove that from `env` in its settings.json, and "
        "unset CLAUDE_CODE_USE_BEDROCK and CLAUDE_CODE_USE_VERTEX."
    ),
)
