"""Open WebUI, checked against its env.py, config.py and routers/tasks.py.

Its chat requests name it only if it forwards its users' names, but its background tasks do.
"""

from ttft.servers.clients.program import ClientProgram
from ttft.servers.remedy import Advice, Remedy, Variable

_NAME = "Open WebUI"


def _prefix_remedies(where: str) -> list[Remedy]:
    if where.startswith("messages[0]"):
        return [Advice("Take {{CURRENT_TIME}} and {{CURRENT_DATETIME}} out of the system prompt.")]
    if where.startswith("messages"):
        note = "Attached documents then stay at the start, and no longer move with each turn."
        return [Variable(_NAME, "RAG_SYSTEM_CONTEXT", "true", note=note)]
    return []


OPEN_WEBUI = ClientProgram(
    name=_NAME,
    agents=("open webui",),
    headers=("x-openwebui-user-id", "x-openwebui-chat-id"),
    openings=(
        "### Task:\nGenerate a concise",
        "### Task:\nGenerate 1-3 broad tags",
        "### Task:\nSuggest 3-5 relevant follow-up",
        "### Task:\nAnalyze the chat history",
        "### Task:\nYou are an autocompletion system",
    ),
    prefix_remedies=_prefix_remedies,
    side_request_remedies=[
        Advice(
            "In Open WebUI's Admin Settings, under Interface, turn off title, tag, follow-up and "
            "autocomplete generation, or choose a task model on another server."
        )
    ],
    shorter_prompt_remedies=[
        Advice("In Open WebUI's Admin Settings, under Documents, lower Top K or the chunk size.")
    ],
    commands=("open-webui",),
    connecting="Open WebUI keeps its addresses in its Admin Settings, under Connections.",
)
