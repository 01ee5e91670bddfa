"""The short way for an answer's later tokens, which are nearly all that a busy proxy handles.

Once an answer is chosen and has a token, nothing is left to decide. A read that is one whole HTTP
chunk then goes to the client as it came. The tap gets it later, with its time, together with the
next few: with many streams, most of a token's cost is in bringing the parser's state to the CPU.
"""

import re

from ttft.proxy.attempt import Attempt
from ttft.proxy.front import Front
from ttft.proxy.usage import UsageFilter
from ttft.servers.tap import Tap

# Not the last chunk, nor one so large that it may be a flood.
_size_line = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,2})\r\n").match
_MOST_UNTAPPED_BYTES = 1 << 12


class Shortcut:
    """Stands between a connection and its attempt, which still gets all that is out of the way."""

    __slots__ = (
        "_attempt",
        "_filter",
        "_front",
        "_is_open",
        "_tap",
        "_untapped",
        "_untapped_bytes",
    )

    def __init__(
        self, attempt: Attempt, tap: Tap, front: Front, usage_filter: UsageFilter | None
    ) -> None:
        self._attempt = attempt
        self._tap = tap
        self._front = front
        self._filter = usage_filter
        self._is_open = attempt.is_between_chunks
        self._untapped: list[tuple[bytes, int]] = []
        self._untapped_bytes = 0

    def catch_up(self) -> None:
        """Until this is called, the tap and the attempt may be behind."""
        attempt, tap = self._attempt, self._tap
        latest_ns = attempt.at_ns
        for part, at_ns in self._untapped:
            if at_ns > latest_ns:
                latest_ns = at_ns
            tap.feed(part, latest_ns)
        attempt.at_ns = tap.end_ns = latest_ns
        self._untapped.clear()
        self._untapped_bytes = 0

    # The connection calls the rest.

    def on_bytes(self, data: bytes, at_ns: int) -> None:
        if self._is_open and (size := _size_line(data)):
            part = data[size.end() : -2]
            is_one_chunk = len(part) == int(size[1], 16) and data.endswith(b"\r\n")
            if is_one_chunk and (self._filter is None or self._filter.would_pass(part)):
                self._untapped.append((part, at_ns))
                self._untapped_bytes += len(part)
                self._front.write(data)
                if self._untapped_bytes > _MOST_UNTAPPED_BYTES:
                    self.catch_up()
                return
        self.catch_up()
        self._attempt.on_bytes(data, at_ns)
        self._is_open = self._attempt.is_between_chunks

    def on_sent(self, at_ns: int) -> None:
        self._attempt.on_sent(at_ns)

    def on_closed(self, reset: bool) -> None:
        self.catch_up()
        self._attempt.on_closed(reset)
