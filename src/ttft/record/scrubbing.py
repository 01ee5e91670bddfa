"""Keeping credentials out of what is stored or shown: request bodies, tags and a table's cells."""

import contextlib
import re
from functools import lru_cache
from typing import Any

import msgspec

from ttft.record.file import MAX_LINE_CHARS

_WORD_BREAK = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z0-9])(?=[A-Z])")
# These match a name whose words are joined by underscores.
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authori[sz]ation|authentication|cookie"
    r"|(^|_)(o?auth|jwt|bearer|pwd|sig|signature|headers?|dsn)(_|$)"
    r"|(^|_|api|access|auth)(keys?|token)(_id)?$|connection_string"
)
_HARMLESS_NAME = re.compile(
    r"(^|_)((cache|routing|partition|sort)_key|(first|last|per|bos|eos|pad|stop)_token)$"
)
# How the common issuers' keys begin, a header's value, and a JSON Web Token.
_SECRET_VALUE = re.compile(
    r"(sk-|gsk_|hf_|xai-|gh[pousr]_|github_pat_|xox[abp]-|AIza|AKIA)[\w-]{12,}$"
    r"|Bearer \S{8,}$|eyJ[\w-]+\.[\w-]+\."
)
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]*://)([^/?#\s]*@)?(?P<rest>[^?\s]*)(\?(?P<query>\S*))?"
)
# The prompt itself, which is what was asked to be kept.
_PROMPT_FIELDS = ("messages", "input", "contents", "prompt", "system", "instructions")


@lru_cache(1024)
def _is_secret_name(name: str) -> bool:
    words = _WORD_BREAK.sub("_", name).strip("_").lower()
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def is_secret(name: str, value: object) -> bool:
    """By what it is called, or by how it looks."""
    if isinstance(value, str):
        return _is_secret_name(name) or bool(_SECRET_VALUE.match(value))
    return isinstance(value, dict | list) and _is_secret_name(name)


def without_url_secrets(text: str) -> str:
    """A URL loses its user, password and secret parameters. Any other text stays as it is."""
    if not (url := _URL.fullmatch(text)):
        return text
    pairs = (url["query"] or "").split("&")
    query = "&".join(p for p in pairs if not is_secret(p.partition("=")[0], p.partition("=")[2]))
    return url["scheme"] + url["rest"] + (f"?{query}" if query else "")


def keepable_body(body: dict[str, Any]) -> dict[str, Any] | None:
    """A request's body without credentials, at any depth; None if it can't be stored."""
    try:  # Half a character, or a line too long to read back, would spoil the file.
        kept = {
            name: value if name in _PROMPT_FIELDS else _scrubbed(value, name)
            for name, value in body.items()
            if name in _PROMPT_FIELDS or not is_secret(name, value)
        }
        return kept if kept and len(msgspec.json.encode(kept)) < MAX_LINE_CHARS // 2 else None
    except (ValueError, RecursionError, OverflowError):
        return None


def _scrubbed_text(text: str) -> str:
    """Metadata takes only strings, so an object is often put there as its JSON."""
    if text.startswith("{"):
        with contextlib.suppress(msgspec.DecodeError):
            inner = msgspec.json.decode(text)
            kept = _scrubbed(inner, "")
            return text if kept == inner else msgspec.json.encode(kept).decode()
    return without_url_secrets(text)


def _scrubbed(value: object, name: str) -> object:
    if isinstance(value, str):
        return _scrubbed_text(value)
    if isinstance(value, list):
        return [_scrubbed(item, "") for item in value if not is_secret("", item)]
    if not isinstance(value, dict):
        return value
    # In a JSON schema, `"api_key": {"type": "string"}` describes an argument and holds no key.
    is_schema = name in ("properties", "$defs", "definitions")
    return {
        field: _scrubbed(item, field)
        for field, item in value.items()
        if (is_schema and isinstance(item, dict)) or not is_secret(field, item)
    }
