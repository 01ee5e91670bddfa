"""Asking for a stream's token counts on behalf of a client that did not ask. No I/O."""

import re

from ttft.apis.api import Api, Dialect
from ttft.apis.request import Body
from ttft.apis.stream import decode_json

_OPTIONS = "stream_options"
_EVENT_END = re.compile(rb"\r?\n\r?\n")
_HAS_USAGE = re.compile(rb'"usage": ?\{')
_MAX_HELD_BYTES = 1 << 16  # A usage event is far shorter.


def asking_for_usage(api: Api, body: Body) -> Body | None:
    """None if the client has made its own choice, or if its API tells usage unasked."""
    wanted = api.streaming({}, Dialect(api, model="")).get(_OPTIONS)
    given = body.get(_OPTIONS) or {}
    if not (wanted and body.get("stream") is True and isinstance(given, dict)):
        return None
    return None if given.keys() & wanted.keys() else {**body, _OPTIONS: {**given, **wanted}}


class UsageFilter:
    """Takes out the event that holds only usage, as a client may expect a choice in each."""

    def __init__(self) -> None:
        self._held = b""

    def would_pass(self, data: bytes) -> bool:
        """Whether `feed` would give it back as it is, and so need not be called."""
        return not self._held and data.endswith(b"\n\n") and not _HAS_USAGE.search(data)

    def feed(self, data: bytes, is_last: bool) -> bytes:
        """Whole events pass at once and unchanged."""
        data = self._held + data
        kept = []
        start = 0
        for end in _EVENT_END.finditer(data):
            if not _is_only_usage(event := data[start : end.end()]):
                kept.append(event)
            start = end.end()
        self._held = data[start:]
        if is_last or len(self._held) > _MAX_HELD_BYTES:
            kept.append(self._held)
            self._held = b""
        return b"".join(kept)


def _is_only_usage(data: bytes) -> bool:
    event = decode_json(data.partition(b"data:")[2]) if _HAS_USAGE.search(data) else None
    if not isinstance(event, dict) or event.get("error"):
        return False
    choices = event.get("choices") or []
    return isinstance(choices, list) and all(map(_is_empty, choices))


def _is_empty(choice: object) -> bool:
    """LiteLLM sends such a choice with the usage."""
    if not isinstance(choice, dict) or choice.get("finish_reason") or choice.get("text"):
        return False
    delta = choice.get("delta") or {}
    return isinstance(delta, dict) and not any(delta.values())
