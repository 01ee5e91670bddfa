"""The latest records, encoded, until the painter wants them."""

from collections import deque
from itertools import islice
from typing import NamedTuple

from ttft.proxy.held_prompts import HeldPrompt

RECENT_RECORDS = 2000
MAX_RECENT_BYTES = 64 << 20  # A long prompt's fingerprints, or a long answer's gaps, take room.
_BACKLOG_BYTES = 1 << 20


class Backlog(NamedTuple):
    lines: list[bytes]
    first_serial: int  # Of these lines.


class Remembered(NamedTuple):
    """What the proxy still has of one request."""

    line: bytes
    prompt: HeldPrompt | None


class RecentLines:
    """A line's serial is the count of those before it. Ids won't do: clients may repeat them."""

    def __init__(self) -> None:
        self.next_serial = 0
        self._lines: deque[bytes] = deque()
        self._size_bytes = 0

    @property
    def oldest_serial(self) -> int:
        return self.next_serial - len(self._lines)

    def add(self, line: bytes) -> int:
        self._lines.append(line)
        self._size_bytes += len(line)
        while len(self._lines) > RECENT_RECORDS or self._size_bytes > MAX_RECENT_BYTES:
            self._size_bytes -= len(self._lines.popleft())
        self.next_serial += 1
        return self.next_serial - 1

    def bytes_since(self, serial: int) -> int:
        return sum(map(len, islice(self._lines, max(serial - self.oldest_serial, 0), None)))

    def get(self, serial: int) -> bytes | None:
        return self._lines[serial - self.oldest_serial] if serial >= self.oldest_serial else None

    def since(self, serial: int) -> Backlog:
        """The first few from there on, as sending them to another process copies them twice."""
        first_serial = max(serial, self.oldest_serial)
        lines, size_bytes = [], 0
        for line in islice(self._lines, first_serial - self.oldest_serial, None):
            lines.append(line)
            size_bytes += len(line)
            if size_bytes > _BACKLOG_BYTES:
                break
        return Backlog(lines, first_serial)
