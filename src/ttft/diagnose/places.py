"""A place in a prompt, as its author would call it."""

import re

from ttft.apis.segments import ASSISTANT, INSTRUCTION_FIELDS, RESULT, SYSTEM, TOOLS, USER

_NAMES = {
    TOOLS: "the list of tools",
    SYSTEM: "the system prompt",
    USER: "a user message",
    ASSISTANT: "an earlier answer",
    RESULT: "a tool result",
}


def name_place(where: str, role: str | None = None) -> str:
    """`where` is a path in the request, as messages[0].content. Older records hold no role."""
    if name := _NAMES.get(role or where):
        return name
    if where.startswith(INSTRUCTION_FIELDS):
        return _NAMES[SYSTEM]
    if index := re.search(r"\[(\d{1,9})\]", where):
        return f"message {int(index[1]) + 1} of the prompt"
    return where


def describe_place(where: str, role: str | None = None) -> str:
    """With the path to find it by: "the system prompt (messages[0].content)"."""
    name = name_place(where, role)
    return name if where in (name, role, TOOLS) else f"{name} ({where})"
