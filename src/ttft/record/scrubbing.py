"""Keeping credentials out of what is stored or shown: bodies, tags, cells and a server's words."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from ttft.record.record import MAX_LINE_CHARS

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
_ISSUED_KEY = r"(sk-|gsk_|hf_|xai-|gh[pousr]_|github_pat_|xox[abp]-|AIza|AKIA)[\w-]{12,}"
_BEARER = r"Bearer \S{8,}"
_WEB_TOKEN = r"eyJ[\w-]+\.[\w-]+\."
_SECRET_VALUE = re.compile(rf"{_ISSUED_KEY}$|{_BEARER}$|{_WEB_TOKEN}")
_SECRET_IN_TEXT = re.compile(rf"\b({_ISSUED_KEY}|{_BEARER}|{_WEB_TOKEN}[\w-]*)")
_URL_IN_TEXT = re.compile(r"\b[a-z][a-z0-9+]{0,20}://[^\s\"'\\]+")
# NAME=value or "name": "value", also inside a string of JSON.
_SETTING = re.compile(
    r"(?P<name>\b[A-Za-z][\w-]{0,60})(?P<sign>[\\\"']{0,2} ?[:=] ?[\\\"']{0,2})"
    r"(?P<value>[^\s\\\"',;=:]{6,})"
)
_CODE_WORD = re.compile(r"[A-Za-z_.]+[(\[].*|self\..*")  # A call or an attribute holds no key.
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]*://)([^/?#\s]*@)?(?P<rest>[^?\s]*)(\?(?P<query>\S*))?"
)
# Hiding a harmless value in a message loses little, so there a hint in its name is enough.
_HINT_OF_SECRET = re.compile(r"(?i)auth|key|token|pass|sig|cred|code|session")
_HINT_OF_CALLER = re.compile(r"(?i)user(?!-agent)|tenant|org|project|account|team|forwarded-for")
_LONG_HEADER_CHARS = 16  # So long a value may be a key, whatever its header is called.
_LEAST_SECRET_CHARS = 6  # A shorter text would be found inside ordinary words.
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


def may_tell_caller(header: str) -> bool:
    """Whether it may hold a credential, or name the person behind one that many share."""
    if "idempotency" in header.lower():  # A key that differs for every request.
        return False
    return _is_secret_name(header) or bool(_HINT_OF_CALLER.search(header))


def without_url_secrets(text: str) -> str:
    """A URL loses its user, password and secret parameters. Any other text stays as it is."""
    if not (url := _URL.fullmatch(text)):
        return text
    pairs = (url["query"] or "").split("&")
    query = "&".join(p for p in pairs if not is_secret(p.partition("=")[0], p.partition("=")[2]))
    return url["scheme"] + url["rest"] + (f"?{query}" if query else "")


def secrets_sent(headers: Mapping[str, str], query: str, body: dict[str, Any]) -> list[str]:
    """What may be a credential among the things that a user adds to each request."""
    named = [*headers.items(), *parse_qsl(query), *_named_values(body, "")]
    named += [(name, value) for name, _, value in (p.partition("=") for p in query.split("&"))]
    values = [
        value for name, value in named if is_secret(name, value) or _HINT_OF_SECRET.search(name)
    ]
    values += [value for value in headers.values() if len(value) >= _LONG_HEADER_CHARS]
    without_scheme = [value.rpartition(" ")[2] for value in values]
    return values + without_scheme


def _named_values(value: object, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for field, item in value.items():
            yield from _named_values(item, field)
    elif isinstance(value, list):
        for item in value:
            yield from _named_values(item, name)
    else:
        yield name, str(value)


def redacted(text: str, secrets: Iterable[str]) -> str:
    """Without these secrets, or any character that would steer a terminal."""
    for secret in sorted(secrets, key=len, reverse=True):  # One may hold another.
        if len(secret) >= _LEAST_SECRET_CHARS:
            text = text.replace(secret, "[redacted]")
    return "".join(char if char.isprintable() else " " for char in text)


def without_credentials(text: str, secrets: Iterable[str]) -> str:
    """A line of a prompt, to be shown: without `secrets`, or what looks or is named like one."""

    def scrubbed_setting(setting: re.Match[str]) -> str:
        is_hidden = _is_secret_name(setting["name"]) and not _CODE_WORD.fullmatch(setting["value"])
        return f"{setting['name']}{setting['sign']}[redacted]" if is_hidden else setting[0]

    text = _SECRET_IN_TEXT.sub("[redacted]", redacted(text.expandtabs(4), secrets))
    text = _URL_IN_TEXT.sub(lambda url: without_url_secrets(url[0]), text)
    return _SETTING.sub(scrubbed_setting, text)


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
