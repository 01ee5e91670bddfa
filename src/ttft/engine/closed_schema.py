"""Closing a schema's objects to keys that it does not name.

JSON Schema allows any other key, and a small model then invents them until it is cut off. An
answer without them still fits the schema.
"""

from collections.abc import Iterator
from copy import deepcopy

from ttft.engine.chat.requests import Json

_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_LISTED_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_LONE_SCHEMAS = ("items", "additionalProperties")
_COMBINING = {"anyOf", "oneOf", "$ref"}
_ABOUT_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}


def closed(schema: Json) -> Json:
    parts = list(_parts_of(copy := deepcopy(schema)))
    if any(map(_spreads_its_keys, parts)):
        return schema
    for part in parts:
        named, required = part.get("properties"), part.get("required", [])
        if not (named and isinstance(named, dict) and isinstance(required, list)):
            continue
        names_all = all(isinstance(key, str) and key in named for key in required)
        if names_all and not part.keys() & _ABOUT_OTHER_KEYS:
            part["additionalProperties"] = False
    return copy


def _spreads_its_keys(part: Json) -> bool:
    """Over several schemas, each of which would then forbid those of the others."""
    if part.keys() & _COMBINING and part.keys() & {"properties", "required"}:
        return True
    return "allOf" in part


def _parts_of(schema: object) -> Iterator[Json]:
    if not isinstance(schema, dict):
        return
    yield schema
    inner = [schema.get(name) for name in _LONE_SCHEMAS]
    for name in _NAMED_SCHEMAS:
        if isinstance(schema.get(name), dict):
            inner += schema[name].values()
    for name in _LISTED_SCHEMAS:
        if isinstance(schema.get(name), list):
            inner += schema[name]
    for each in inner:
        yield from _parts_of(each)
