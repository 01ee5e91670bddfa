"""The stream parser: bytes and the time they arrived go in, a reading comes out."""

import json
import re

import msgspec

from ttft.apis.api import Api
from ttft.apis.events import Event, read_error
from ttft.apis.framing import EventTooLargeError, JsonLines, ServerSentEvents
from ttft.apis.reading import Reading

_decode_strictly = msgspec.json.Decoder().decode
# From the end of an event's text to the end of the random padding that OpenAI adds.
_PADDED = rb'(?:(".*"obfuscation": ?")\w*)?'
_BETWEEN_READS = b"\0"
_padded = re.compile(_PADDED).match
_CHAR = rb'[^"\\<\x00-\x1f]'
_ESCAPE = rb'\\["\\nrt]'  # Not \u, which may stand for the start of a tag.
_TEXT = rb"(?:%b|%b)%b*(?:%b%b*)*" % (_CHAR, _ESCAPE, _CHAR, _ESCAPE, _CHAR)
_plain_text = re.compile(_TEXT + _PADDED).fullmatch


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
        # Of those that were decoded, which always include these two.
        self.first_event: Event = {}
        self.last_event: Event = {}
        self._api = api
        self._read = api.read_event
        self._framing = JsonLines() if api.is_json_lines else ServerSentEvents()
        # What stood before and after the text in the last read, if that was one event of text.
        self._head = self._tail = b""
        self._middle: bytes | None = None  # Between its text and its padding.

    def feed(self, data: bytes, at_ns: int) -> None:
        reading = self.reading
        reading.now_ns = at_ns
        # Most events differ from the last in their text alone, and so need no decoding.
        head, tail = self._head, self._tail
        if (
            head
            and data.startswith(head)
            and data.endswith(tail)
            and (inside := _plain_text(data, len(head), len(data) - len(tail)))
            and inside[1] == self._middle
        ):
            self.event_count += 1
            reading.token_times_ns.append(at_ns)
            return
        self._head, reading.last_text = b"", None
        is_whole, reasoning_events = self._framing.is_between_events, reading.reasoning_events
        try:
            payloads = self._framing.feed(data)
        except EventTooLargeError:
            self.malformed = "an event is longer than the limit of 16 MiB"
            return
        for payload in payloads:
            self._on_payload(payload)
        is_one_event = is_whole and len(payloads) == 1 and self._framing.is_between_events
        if is_one_event and reading.reasoning_events == reasoning_events:
            self._remember_envelope(data)

    def feed_each(self, reads: list[bytes], times_ns: list[int]) -> None:
        """The same as feeding them in turn, and quicker if all differ in their text alone."""
        if self._are_all_text(reads):
            self.event_count += len(reads)
            self.reading.token_times_ns += times_ns
            self.reading.now_ns = times_ns[-1]
        else:
            for data, at_ns in zip(reads, times_ns, strict=True):
                self.feed(data, at_ns)

    def _are_all_text(self, reads: list[bytes]) -> bool:
        head, tail, joined = self._head, self._tail, _BETWEEN_READS.join(reads)
        if not (head and joined.startswith(head) and joined.endswith(tail)):
            return False
        insides = joined[len(head) : len(joined) - len(tail)].split(tail + _BETWEEN_READS + head)
        if len(insides) != len(reads) or joined.count(_BETWEEN_READS) != len(reads) - 1:
            return False
        middle = self._middle
        return all(text and text[1] == middle for text in map(_plain_text, insides))

    def _remember_envelope(self, data: bytes) -> None:
        text = self.reading.last_text
        if self.reading.only_counts_text and isinstance(text, str) and b"\\" not in data:
            head, *rest = data.split(b'"%b"' % text.encode(errors="replace"))
            if len(rest) == 1 and (padded := _padded(after := b'"' + rest[0])):
                self._head, self._middle = head + b'"', padded[1]
                self._tail = after[padded.end() :]

    def finish(self) -> None:
        """Call when the body has ended cleanly."""
        leftover = decode_json(self._framing.leftover())
        if isinstance(leftover, dict) and (leftover.get("error") or self._api.is_json_lines):
            self._on_payload(self._framing.leftover())

    def _on_payload(self, payload: bytes) -> None:
        reading = self.reading
        event = None if payload == b"[DONE]" else decode_json(payload)
        if not isinstance(event, dict):
            if payload.strip() == b"[DONE]":
                self.event_count += 1
                if self._api.ends_with_done:
                    reading.on_end()
            elif payload.strip() not in (b"", b"ping", b"keep-alive"):
                self.malformed = "an event is not a JSON object"
            return
        self.event_count += 1
        self.first_event = self.first_event or event
        self.last_event = event
        if error := event.get("error"):
            read_error(error, reading)
            return
        try:
            self._read(event, reading)
        except (AttributeError, TypeError):
            self.malformed = f"an event does not have the shape of the {self._api} API"
        if reading.has_output:
            reading.has_output = False
            reading.token_times_ns.append(reading.now_ns)
