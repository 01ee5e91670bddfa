"""A place in a prompt, as its author would call it."""

from ttft.apis.segments import ASSISTANT, RESULT, SYSTEM, TOOLS, USER

_NAMES = {
    TOOLS: "the list of tools",
    SYSTEM: "the system prompt",
    USER: "a user message",
    ASSISTANT: "an earlier answer",
    RESULT: "a tool result",
}


def name_place(where: str, role: str | None = None) -> str:
    """`where` is a path in the request, as messages[0].content. It serves if no role is known."""
    return _NAMES.get(role or where, where)


def describe_place(where: str, role: str | None = None) -> str:
    """With the path to find it by: "the system prompt (messages[0].content)"."""
    name = name_place(where, role)
    return name if where in (name, role, TOOLS) else f"{name} ({where})"
