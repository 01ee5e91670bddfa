"""Qwen Code. Its settings are described in its docs/users/configuration/settings.md."""

from ttft.servers.clients.program import ClientProgram
from ttft.servers.remedy import Advice

QWEN_CODE = ClientProgram(
    name="qwen-code",
    agents=("qwencode/",),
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
)
