"""Turning a stream of tokens into text that is safe to send."""

import codecs
from collections.abc import Callable, Sequence


def partial_match_length(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` with which some marker begins."""
    for length in range(min(len(text), max(map(len, markers), default=0)), 0, -1):
        if any(marker.startswith(text[-length:]) for marker in markers):
            return length
    return 0


class TextStream:
    """Holds back half a character, and text that may yet turn out to be a stop string."""

    def __init__(self, piece: Callable[[int], bytes], stops: Sequence[str]) -> None:
        self.stop_text: str | None = None  # The one that was met.
        self._piece = piece
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def feed(self, token: int | None, is_last: bool = False) -> str:
        piece = b"" if token is None else self._piece(token)
        text = self._held + self._decoder.decode(piece, is_last)
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.stop_text = min(found)
            return text[:start]
        safe = len(text) if is_last else len(text) - partial_match_length(text, self._stops)
        self._held = text[safe:]
        return text[:safe]
