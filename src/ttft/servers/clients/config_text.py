"""Reading clients' settings. A file that can't be read is its client's to complain of."""

import json
import re
import tomllib
from collections.abc import Iterable
from typing import Any

Config = dict[str, Any]

_STRING = r'("(?:\\.|[^"\\])*")'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")


def json_config(text: str) -> Config:
    """It may have comments and trailing commas."""
    plain = _TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text))
    try:
        return table_at(json.loads(plain))
    except (ValueError, RecursionError):
        return {}


def toml_config(text: str) -> Config:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError):
        return {}


def last_assigned(name: str, texts: Iterable[str]) -> str | None:
    """The value of `NAME=value` in .env files, or of `name: value` in YAML."""
    line = rf"""^[ \t]*(?:export +)?{re.escape(name)} *[=:] *["']?([^\s"'#]+)"""
    values = re.findall(line, "\n".join(texts), re.MULTILINE)
    return values[-1] if values else None


def merged(layers: Iterable[Config]) -> Config:
    """Later layers win, key by key."""
    result: Config = {}
    for layer in layers:
        for key, value in layer.items():
            is_table = isinstance(value, dict)
            result[key] = merged([table_at(result, key), value]) if is_table else value
    return result


def table_at(config: object, *keys: str) -> Config:
    for key in keys:
        config = table_at(config).get(key)
    return config if isinstance(config, dict) else {}


def text_at(config: Config, *keys: str) -> str | None:
    value = table_at(config, *keys[:-1]).get(keys[-1])
    return value if value and isinstance(value, str) else None
