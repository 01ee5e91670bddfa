"""The short way for an answer's later tokens, which are nearly all that a busy proxy handles.

Once an answer is chosen and has a token, nothing is left to decide. A read that is one whole HTTP
chunk then goes to the client as it came. The tap gets it later, with its time, together with the
next few: with many streams, most of a token's cost is in bringing the parser's state to the CPU.
"""

from itertools import accumulate

from ttft.proxy.attempt import Attempt
from ttft.proxy.front import Front
from ttft.proxy.usage import UsageFilter
from ttft.servers.tap import Tap

# How a whole chunk begins, by its length. Not the last chunk, nor one so large as to be a flood.
_SIZE_LINES = {
    len(b"%x\r\n\r\n" % size) + size: (b"%x\r\n" % size, b"%X\r\n" % size)
    for size in range(1, 1 << 10)
}
_MOST_UNTAPPED_READS = 24


class Shortcut:
    """Stands between a connection and its attempt, which still gets all that is out of the way."""

    __slots__ = (
        "_attempt",
        "_filter",
        "_front",
        "_is_open",
        "_tap",
        "_times_ns",
        "_untapped",
    )

    def __init__(
        self, attempt: Attempt, tap: Tap, front: Front, usage_filter: UsageFilter | None
    ) -> None:
        self._attempt = attempt
        self._tap = tap
        self._front = front
        self._filter = usage_filter
        self._is_open = attempt.is_between_chunks
        self._untapped: list[bytes] = []
        self._times_ns: list[int] = []

    def catch_up(self) -> None:
        """Until this is called, the tap and the attempt may be behind."""
        if self._untapped:
            attempt = self._attempt
            _, *times_ns = accumulate(self._times_ns, max, initial=attempt.at_ns)
            self._tap.feed_each(self._untapped, times_ns)
            attempt.at_ns = self._tap.end_ns = times_ns[-1]
            self._untapped.clear()
            self._times_ns.clear()

    # The connection calls the rest.

    def on_bytes(self, data: bytes, at_ns: int) -> None:
        size_lines = self._is_open and _SIZE_LINES.get(len(data))
        if size_lines and data.startswith(size_lines) and data.endswith(b"\r\n"):
            part = data[len(size_lines[0]) : -2]
            if self._filter is None or self._filter.would_pass(part):
                self._untapped.append(part)
                self._times_ns.append(at_ns)
                self._front.write(data)
                if len(self._untapped) >= _MOST_UNTAPPED_READS:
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
