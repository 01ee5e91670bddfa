"""The stream parser: bytes and the time they arrived go in, a reading comes out."""

import json
from collections.abc import Callable

import msgspec

from ttft.wire import events
from ttft.wire.api import Api
from ttft.wire.framing import EventTooLargeError, JsonLines, ServerSentEvents
from ttft.wire.reading import Reading

_READERS: dict[Api, Callable[[events.Event, Reading], None]] = {
    Api.OPENAI_CHAT: events.read_openai,
    Api.OPENAI_COMPLETIONS: events.read_openai,
    Api.OPENAI_RESPONSES: events.read_responses,
    Api.ANTHROPIC: events.read_anthropic,
    Api.GEMINI: events.read_gemini,
    Api.OLLAMA: events.read_ollama,
}
_decode_strictly = msgspec.json.Decoder().decode


def decode_json(payload: bytes) -> object:
    """Decode, forgiving half a character or a NaN. Returns None for what isn't JSON."""
    try:
        return _decode_strictly(payload)
    except (ValueError, RecursionError):
        try:
            return json.loads(payload.decode(errors="replace"))
        except (ValueError, RecursionError):
            return None


class StreamParser:
    """A token arrives when the last byte of its event does. Bad input never raises."""

    def __init__(self, api: Api) -> None:
        self.reading = Reading()
        self.event_count = 0
        self.malformed: str | None = None
        self._api = api
        self._read = _READERS[api]
        self._framing = JsonLines() if api is Api.OLLAMA else ServerSentEvents()

    def feed(self, data: bytes, at_ns: int) -> None:
        self.reading.now_ns = at_ns
        try:
            payloads = self._framing.feed(data)
        except EventTooLargeError:
            self.malformed = "an event is longer than the limit of 16 MiB"
            return
        for payload in payloads:
            self._on_payload(payload)

    def finish(self) -> None:
        """Call when the body has ended cleanly."""
        leftover = decode_json(self._framing.leftover())
        if isinstance(leftover, dict) and (leftover.get("error") or self._api is Api.OLLAMA):
            self._on_payload(self._framing.leftover())

    def _on_payload(self, payload: bytes) -> None:
        reading = self.reading
        event = decode_json(payload)
        if not isinstance(event, dict):
            if payload.strip() == b"[DONE]":
                self.event_count += 1
                if self._read is events.read_openai:
                    reading.on_end()
            elif payload.strip() not in (b"", b"ping", b"keep-alive"):
                self.malformed = "an event is not a JSON object"
            return
        self.event_count += 1
        if error := event.get("error"):
            events.read_error(error, reading)
            return
        try:
            self._read(event, reading)
        except (AttributeError, TypeError):
            self.malformed = f"an event does not have the shape of the {self._api} API"
        if reading.has_output:
            reading.has_output = False
            reading.token_times_ns.append(reading.now_ns)
