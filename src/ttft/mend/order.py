"""The mend for tools and schema keys that come in a changing order: the first order stays."""

from collections import deque
from typing import Any

import msgspec

from ttft.apis.request import Body

_FIELDS = ("tools", "functions", "response_format", "format", "text", "output_config")
_TOOL_LISTS = ("tools", "functions", "functionDeclarations", "function_declarations")
_REMEMBERED_VALUES = 6  # An agent's side requests and helpers have sets of their own.
_MOST_REMEMBERED_BYTES = 1 << 20


class Order:
    """For one credential and model. Earlier requests give the order, and never a value."""

    def __init__(self) -> None:
        self._sent: dict[str, deque[Any]] = {}

    def mended(self, body: Body) -> Body | None:
        changed = {}
        for name in _FIELDS:
            value = body.get(name)
            if not (value and isinstance(value, list | dict)):
                continue
            if len(encoded := msgspec.json.encode(value)) > _MOST_REMEMBERED_BYTES:
                continue
            earlier = self._sent.setdefault(name, deque(maxlen=_REMEMBERED_VALUES))
            if (model := _most_alike(value, earlier)) is not None:
                if _names(model) == _names(value):
                    earlier.remove(model)
                if msgspec.json.encode(model) != encoded:
                    value = _ordered_as(model, value, name)
                    if msgspec.json.encode(value) != encoded:
                        changed[name] = value
            earlier.append(value)
        return body | changed if changed else None


def tool_names(body: Body) -> list[str]:
    tools = body.get("tools") or body.get("functions")
    names: list[str] = []
    for tool in tools if isinstance(tools, list) else ():
        inner = (tool.get(field) for field in _TOOL_LISTS) if isinstance(tool, dict) else ()
        names += map(_name, next((each for each in inner if isinstance(each, list)), [tool]))
    return names


def _name(item: object) -> str:
    """Of a tool or a key. Gemini's tools, and those that a provider runs, have only a kind."""
    if not isinstance(item, dict):
        return str(item)
    inner = item.get("function") or item.get("custom")
    holder = inner if isinstance(inner, dict) else item
    return str(holder.get("name") or item.get("type") or sorted(item))


def _names(value: Any) -> set[str]:
    return set(tool_names({"tools": value}) if isinstance(value, list) else value)


def _most_alike(value: Any, earlier: deque[Any]) -> Any:
    names = _names(value)

    def likeness(other: object) -> float:
        theirs = _names(other)
        return len(names & theirs) / max(len(names | theirs), 1) + float(other == value)

    best = max(reversed(earlier), key=likeness, default=None)
    return best if best is not None and likeness(best) > 1 / 2 else None


def _ordered_as(model: Any, value: Any, field: str) -> Any:
    """What the model lacks comes last, where it costs a cache the least."""
    if isinstance(value, dict) and isinstance(model, dict):
        keys = [key for key in model if key in value] + [key for key in value if key not in model]
        return {key: _ordered_as(model.get(key), value[key], key) for key in keys}
    if not (isinstance(value, list) and isinstance(model, list)):
        return value
    if field not in _TOOL_LISTS and field != "required":
        models = model + [None] * (len(value) - len(model))
        return [_ordered_as(one, item, "") for one, item in zip(models, value, strict=False)]
    by_name = {_name(item): item for item in model}
    places = {name: place for place, name in enumerate(by_name)}
    known = [places[name] for name in map(_name, value) if name in places]
    in_order = value  # One that was only added to is left as its client has it.
    if known != sorted(known):
        in_order = sorted(value, key=lambda item: places.get(_name(item), len(places)))
    return [_ordered_as(by_name.get(_name(item)), item, "") for item in in_order]
