"""A request's tools as one line of names and keyed digests, and how two such lines differ."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

UNNAMED = "?"


class ToolDigest(NamedTuple):
    name: str
    description: str
    parameters: str


class ToolEdit(StrEnum):
    ADDED = "added"
    REMOVED = "removed"
    DESCRIPTION = "description"
    PARAMETERS = "parameters"
    ORDER = "order"


def tools_line(tools: Iterable[ToolDigest]) -> str:
    return " ".join(":".join(tool) for tool in tools)


def _tools_of(line: str) -> dict[str, ToolDigest]:
    """A name that recurs, as that of the unnamed does, is told apart by its count."""
    tools: dict[str, ToolDigest] = {}
    for text in line.split():
        name, _, digests = text.partition(":")
        description, _, parameters = digests.partition(":")
        key = f"{name} {len(tools)}" if name in tools else name
        tools[key] = ToolDigest(name, description, parameters)
    return tools


def tool_edits(before: str, after: str) -> list[tuple[ToolEdit, str]]:
    """Each with the name of its tool. A change of order has none."""
    old, new = _tools_of(before), _tools_of(after)
    edits = [(ToolEdit.REMOVED, tool.name) for key, tool in old.items() if key not in new]
    for key, tool in new.items():
        if key not in old:
            edits.append((ToolEdit.ADDED, tool.name))
            continue
        if tool.description != old[key].description:
            edits.append((ToolEdit.DESCRIPTION, tool.name))
        if tool.parameters != old[key].parameters:
            edits.append((ToolEdit.PARAMETERS, tool.name))
    if [key for key in old if key in new] != [key for key in new if key in old]:
        edits.append((ToolEdit.ORDER, ""))
    return edits


def edits_label(edits: list[tuple[ToolEdit, str]]) -> str | None:
    """As a table's column holds them."""
    return " ".join(f"{edit}:{name}" for edit, name in edits) or None


def edits_of(label: str) -> list[tuple[ToolEdit, str]]:
    pairs = (text.partition(":") for text in label.split())
    return [(ToolEdit(edit), name) for edit, _, name in pairs]
