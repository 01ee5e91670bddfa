"""Telling an answer's first token from whatever else an application sends its user."""

import re
from collections.abc import Iterator
from enum import IntEnum

from ttft.apis.stream import decode_json

_TOKEN_TYPE = re.compile(r"(?i)token|delta|text|message|content|chunk|answer|stream")
_OTHER_TYPE = re.compile(r"(?i)progress|status|start|think|reason|ping|error")
_TOKEN_FIELDS = ("token", "text", "content", "delta", "answer", "response", "chunk", "completion")
_MAX_DEPTH = 6
_AMBIGUOUS_CHARS = 15  # An opening this short also begins many a progress message.


class Likeness(IntEnum):
    NONE = 0
    POSSIBLE = 1  # Text that nothing marks as a token, nor as anything else.
    TOKEN = 2


class TokenSpotter:
    """Reads server-sent events, JSON, JSON Lines or plain text."""

    def __init__(self, is_sse: bool) -> None:
        self._is_sse = is_sse
        self._event = ""

    def likeness(self, data: bytes, opening: str) -> Likeness:
        """`opening` is how the model's answer began, if that is known."""
        best = Likeness.NONE
        for text, likeness in self._texts(data):
            if text := text.strip():
                begins_alike = opening and text[: len(opening)] == opening[: len(text)]
                if begins_alike and (
                    len(text) <= len(opening) + 1 or len(opening) > _AMBIGUOUS_CHARS
                ):
                    return Likeness.TOKEN
                best = max(best, likeness)
        return best

    def _texts(self, data: bytes) -> Iterator[tuple[str, Likeness]]:
        if not self._is_sse:
            is_one_value = data.lstrip()[:1] in b"{[" and decode_json(data) is not None
            for payload in [data] if is_one_value else data.splitlines():
                yield from _payload_texts(payload, Likeness.POSSIBLE)
            return
        for line in data.splitlines():
            field, _, value = line.partition(b":")
            if not line or field == b"event":
                self._event = value.strip().decode(errors="replace")
            elif field == b"data" and value.strip() != b"[DONE]" and _may_hold_token(self._event):
                is_named = self._event not in ("", "message")
                yield from _payload_texts(value, Likeness.TOKEN if is_named else Likeness.POSSIBLE)


def _may_hold_token(kind: object) -> bool:
    if not kind or not isinstance(kind, str):
        return True
    return bool(_TOKEN_TYPE.search(kind)) and not _OTHER_TYPE.search(kind)


def _payload_texts(payload: bytes, likeness: Likeness) -> Iterator[tuple[str, Likeness]]:
    value = decode_json(payload) if payload.lstrip()[:1] in b'{["' else None
    if value is None:
        yield payload.decode(errors="replace"), likeness
    else:
        yield from _value_texts(value, likeness, 0)


def _value_texts(value: object, likeness: Likeness, depth: int) -> Iterator[tuple[str, Likeness]]:
    if isinstance(value, str):
        yield value, likeness
    elif isinstance(value, list) and depth < _MAX_DEPTH:
        for item in value:
            yield from _value_texts(item, likeness, depth + 1)
    elif isinstance(value, dict) and depth < _MAX_DEPTH:
        if not _may_hold_token(value.get("type") or value.get("event")):
            return
        for name, item in value.items():
            own = Likeness.TOKEN if name in _TOKEN_FIELDS else Likeness.NONE
            yield from _value_texts(item, own, depth + 1)
