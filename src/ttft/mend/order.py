"""The mend for tools and schema keys that come in a changing order: the first order stays."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from ttft.apis.request import Body

_TOOL_LISTS = ("tools", "functions", "functionDeclarations", "function_declarations")
_SCHEMA_FIELDS = ("response_format", "format", "text", "output_config")
MOST_REMEMBERED_VALUES = 1024
MOST_REMEMBERED_BYTES = 8 << 20  # As JSON.
_COMPARED_VALUES = 8  # An agent's side requests and helpers have sets of their own.


@dataclass(frozen=True, slots=True, eq=False)
class _Ordered:
    """A field's value as it was sent on."""

    scope: str
    field: str
    value: Any
    names: set[str]
    encoded: bytes


class KnownOrder:
    """Earlier requests of the same scope give the order, and never a value."""

    def __init__(self) -> None:
        self._sent: dict[_Ordered, None] = {}  # The latest last.
        self._held_bytes = 0

    def mended(self, scope: str, body: Body) -> Body | None:
        changed = {}
        for field in (*_TOOL_LISTS, *_SCHEMA_FIELDS):
            if not (isinstance(value := body.get(field), list | dict) and value):
                continue
            asked = sent = _Ordered(scope, field, value, _names(value), msgspec.json.encode(value))
            if model := self._most_alike(asked):
                if model.encoded != asked.encoded:
                    value = _ordered_as(model.value, value, field)
                    sent = replace(asked, value=value, encoded=msgspec.json.encode(value))
                if model.names == asked.names:
                    self._forget(model)
            if sent.encoded != asked.encoded:
                changed[field] = value
            self._remember(sent)
        return body | changed if changed else None

    def _most_alike(self, asked: _Ordered) -> _Ordered | None:
        own = [s for s in self._sent if s.scope == asked.scope and s.field == asked.field]
        latest_first = own[::-1][:_COMPARED_VALUES]
        if asked.field in _SCHEMA_FIELDS:  # A model answers in a schema's order, which is meant.
            return next((each for each in latest_first if each.value == asked.value), None)

        def shared_share(other: _Ordered) -> float:
            return len(asked.names & other.names) / max(len(asked.names | other.names), 1)

        best = max(latest_first, key=shared_share, default=None)
        return best if best and shared_share(best) > 1 / 2 else None

    def _remember(self, sent: _Ordered) -> None:
        self._sent[sent] = None
        self._held_bytes += len(sent.encoded)
        while len(self._sent) > MOST_REMEMBERED_VALUES or self._held_bytes > MOST_REMEMBERED_BYTES:
            self._forget(next(iter(self._sent)))

    def _forget(self, sent: _Ordered) -> None:
        del self._sent[sent]
        self._held_bytes -= len(sent.encoded)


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
    return [_item_ordered_as(by_name.get(_name(item)), item) for item in in_order]


def _item_ordered_as(model: Any, item: Any) -> Any:
    """Most tools are already in order within, which is far quicker to check than to bring about."""
    is_in_order = msgspec.json.encode(model) == msgspec.json.encode(item)
    return item if is_in_order else _ordered_as(model, item, "")
