"""The live view of a load run: one line, cheap enough to draw beside the timing."""

import shutil
import sys
import time
from collections import deque
from typing import Self

from ttft.explain.units import duration
from ttft.measure.bench.runs import Level
from ttft.record.record import Record

_RECENT = 200
_REDRAW_S = 0.25
_LOG_EVERY_S = 10.0


class BenchProgress:
    """Off a terminal, it logs a line now and then instead."""

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty()
        self._level: Level | None = None
        self._recent_ms: deque[float] = deque(maxlen=_RECENT)
        self._done = self._failed = 0
        self._started_s = self._drawn_s = time.monotonic()

    def __enter__(self) -> Self:
        self._draw("warming up")
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")

    def on_level(self, level: Level) -> None:
        self._level, self._done, self._failed = level, 0, 0
        self._recent_ms.clear()
        self._started_s = self._drawn_s = time.monotonic()
        self._draw(self._line(level, 0.0))

    def on_record(self, record: Record) -> None:
        self._done += 1
        if not record.ok:
            self._failed += 1
        elif record.ttft_ms is not None:
            self._recent_ms.append(record.ttft_ms)
        now_s = time.monotonic()
        if self._level and now_s - self._drawn_s >= (_REDRAW_S if self._is_live else _LOG_EVERY_S):
            self._drawn_s = now_s
            line = self._line(self._level, now_s - self._started_s)
            if self._is_live:
                self._draw(line)
            else:
                print(line, file=sys.stderr, flush=True)

    def _line(self, level: Level, elapsed_s: float) -> str:
        load = level.load
        total = load.requests or (
            len(load.given) if load.is_trace and not load.duration_s else None
        )
        parts = [
            level.label,
            f"{elapsed_s:.0f}{f'/{load.duration_s:g}' if load.duration_s else ''} s",
            f"{self._done:,}{f'/{total:,}' if total else ''} done",
        ]
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        if recent_ms := sorted(self._recent_ms):
            p50, p95 = (duration(recent_ms[len(recent_ms) * share // 100]) for share in (50, 95))
            parts += [f"{self._done / elapsed_s:,.1f}/s", f"TTFT p50 {p50}, p95 {p95}"]
        return "  ".join(parts)

    def _draw(self, line: str) -> None:
        if self._is_live:
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{line[:width]}", end="", file=sys.stderr, flush=True)
