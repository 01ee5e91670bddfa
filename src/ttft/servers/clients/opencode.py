"""opencode. Its settings are described at opencode.ai/docs/config."""

from ttft.servers.clients.program import ClientProgram
from ttft.servers.remedy import Advice, Remedy


def _prefix_remedies(where: str) -> list[Remedy]:
    if where.startswith(("messages", "input")) and "[0]." not in where:
        text = 'In opencode.json, set "compaction": {"prune": false}.'
        return [Advice(text, note="It then keeps old tool results as they were.")]
    return []


OPENCODE = ClientProgram(
    name="opencode",
    agents=("opencode",),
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
)
