"""A line in the terminal for each request, as long as a person could read them."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from ttft.proxy.painter import Painter
from ttft.units import counted

LINES_A_SECOND = 5
LINES_AT_ONCE = 50  # After a quiet time.
_ROUND_S = 0.25
_TELL_LEFT_OUT_EVERY_S = 5.0
_LAST_LINES_WITHIN_S = 10.0
_REST_FACTOR = 4  # The painter rests for so many times as long as a round took.
_LONGEST_REST_S = 2.0

# Prints a line, unless that would block. Returns whether it did.
PrintLine = Callable[[str], bool]


class RequestLines:
    """Over the limit no request is explained, so that heavy load pays only for a counter."""

    def __init__(self, painter: Painter, print_line: PrintLine) -> None:
        self._painter = painter
        self._print_line = print_line
        self._serials: list[int] = []
        self._allowance = float(LINES_AT_ONCE)
        self._allowed_s = time.monotonic()
        self._left_out = 0
        self._told_s = time.monotonic()
        self._has_header = False
        self._is_ending = asyncio.Event()

    def on_request(self, serial: int) -> None:
        """Requests that are left out use up the allowance too, so lines return once load falls."""
        now_s = time.monotonic()
        earned = (now_s - self._allowed_s) * LINES_A_SECOND
        self._allowance = max(min(self._allowance + earned, LINES_AT_ONCE) - 1, -1)
        self._allowed_s = now_s
        if self._allowance >= 0:
            self._serials.append(serial)
        else:
            self._left_out += 1

    def start(self) -> None:
        self._task = asyncio.create_task(self._keep_printing())

    async def finish(self) -> None:
        self._is_ending.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._task, _LAST_LINES_WITHIN_S)

    async def _keep_printing(self) -> None:
        while self._serials or not self._is_ending.is_set():
            started_s = time.monotonic()
            await self._print_lines()
            if started_s - self._told_s > _TELL_LEFT_OUT_EVERY_S:
                self._tell_left_out()
            rest_s = min(_REST_FACTOR * (time.monotonic() - started_s), _LONGEST_REST_S)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_ending.wait(), max(rest_s, _ROUND_S))
        self._tell_left_out()

    async def _print_lines(self) -> None:
        serials, self._serials = self._serials, []
        if not serials:
            return
        try:
            header, lines = await self._painter.lines(serials)
        except Exception:  # Whatever becomes of the painter, requests go on and are counted.
            header, lines = "", []
        if lines and not self._has_header:
            self._has_header = self._print_line(header)
        self._left_out += len(serials) - sum(map(self._print_line, lines))

    def _tell_left_out(self) -> None:
        text = (
            f"No line for {counted(self._left_out, 'request')}: lines stop above {LINES_A_SECOND} "
            "a second, or while nothing reads them. The records have every request."
        )
        if self._left_out and self._print_line(text):
            self._left_out = 0
            self._told_s = time.monotonic()
