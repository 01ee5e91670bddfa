"""The live view of a run: one line, cheap enough to draw beside the timing."""

import math
import shutil
import sys
import time
from collections import deque
from typing import TYPE_CHECKING, Self

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from ttft.cli.output import say
from ttft.record.record import Record
from ttft.record.run import Probe
from ttft.render.terminal import new_console
from ttft.runs.observer import Observer
from ttft.units import counted, duration
from ttft.workload.load import Load

if TYPE_CHECKING:
    from ttft.diagnose.verdicts.fix import ChangeTrial

_RECENT = 200
_REDRAW_S = 0.25
_LOG_EVERY_S = 10.0


class Notices(Observer):
    def on_notice(self, text: str) -> None:
        say(text)


class BenchProgress(Notices):
    """Off a terminal, it logs a line now and then instead."""

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty()
        self._label = ""
        self._load: Load | None = None
        self._recent_ms: deque[float] = deque(maxlen=_RECENT)
        self._done = self._failed = 0
        self._started_s = self._drawn_s = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def on_start(self) -> None:
        self._draw("warming up")

    def __exit__(self, *_: object) -> None:
        self._draw("")

    def on_level(self, label: str, load: Load) -> None:
        self._label, self._load = label, load
        self._done = self._failed = 0
        self._recent_ms.clear()
        self._started_s = self._drawn_s = time.monotonic()
        self._draw(self._line(load, 0.0))

    def on_record(self, record: Record) -> None:
        self._done += 1
        if not record.ok:
            self._failed += 1
        elif record.ttft_ms is not None:
            self._recent_ms.append(record.ttft_ms)
        now_s = time.monotonic()
        if self._load and now_s - self._drawn_s >= (_REDRAW_S if self._is_live else _LOG_EVERY_S):
            self._drawn_s = now_s
            line = self._line(self._load, now_s - self._started_s)
            if self._is_live:
                self._draw(line)
            else:
                print(line, file=sys.stderr, flush=True)

    def _line(self, load: Load, elapsed_s: float) -> str:
        total = load.requests
        if load.is_trace and not (total or load.duration_s):
            total = len(load.given)
        of_time = f"/{load.duration_s:g}" if load.duration_s else ""
        of_total = f"/{total:,}" if total else ""
        parts = [self._label, f"{elapsed_s:.0f}{of_time} s", f"{self._done:,}{of_total} done"]
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        if recent_ms := sorted(self._recent_ms):
            p50, p95 = (duration(recent_ms[len(recent_ms) * share // 100]) for share in (50, 95))
            parts += [f"{self._done / elapsed_s:,.1f}/s", f"TTFT p50 {p50}, p95 {p95}"]
        return "  ".join(parts)

    def _draw(self, line: str) -> None:
        _draw_over(line, self._is_live)


class DoctorProgress(Notices):
    """A live line on a terminal; elsewhere, a line for each probe."""

    def __init__(self, budget_s: float) -> None:
        self._console = new_console(stderr=True)
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description:<14}"),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[detail]}"),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # Drawing competes with the server for a small machine's cores.
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("connecting", total=budget_s, detail="")
        self._started_s = time.monotonic()
        self._requests = 0

    def __enter__(self) -> Self:
        return self

    def on_start(self) -> None:
        self._started_s = time.monotonic()
        if self._console.is_terminal:
            self._progress.start()

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._progress.stop()

    def on_probe(self, probe: Probe) -> None:
        self._progress.update(self._task, description=probe.value)
        if not self._console.is_terminal:
            self._console.print(f"{time.monotonic() - self._started_s:3.0f} s  probing {probe}")

    def on_record(self, record: Record) -> None:
        self._requests += 1
        last = f", the last {duration(record.ttft_ms)}" if record.ttft_ms else ""
        elapsed_s = time.monotonic() - self._started_s
        self._progress.update(
            self._task, completed=elapsed_s, detail=f"{self._requests} requests{last}"
        )


class FixProgress(Notices):
    """A line for each trial that has ended, and on a terminal a live one for the present."""

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty()
        self._change = ""
        self._requests = 0
        self._started_s = self._ends_s = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _draw_over("", self._is_live)

    def on_notice(self, text: str) -> None:
        _draw_over("", self._is_live)
        say(text)

    def on_trial(self, change: str, left_s: float) -> None:
        self._change, self._requests, self._ends_s = change, 0, time.monotonic() + left_s
        if self._is_live:
            _draw_over(self._line(), self._is_live)
        else:
            say(self._line())

    def on_trial_end(self, trial: "ChangeTrial") -> None:
        from ttft.render.fix import trial_line

        self.on_notice(f"{time.monotonic() - self._started_s:4.0f} s  {trial_line(trial)}")

    def on_record(self, record: Record) -> None:
        self._requests += 1
        last = f", the last {duration(record.ttft_ms)}" if record.ttft_ms else ""
        _draw_over(f"{self._line()}  {counted(self._requests, 'request')}{last}", self._is_live)

    def _line(self) -> str:
        now_s = time.monotonic()
        minutes = math.ceil(max(self._ends_s - now_s, 1) / 60)
        return f"{now_s - self._started_s:4.0f} s  {self._change} (up to {minutes} min left)"


def _draw_over(line: str, is_live: bool) -> None:
    """In place of the last line that was drawn so."""
    if is_live:
        width = shutil.get_terminal_size().columns - 1
        shown = "".join(filter(str.isprintable, line))[:width]
        print(f"\r\x1b[K{shown}", end="", file=sys.stderr, flush=True)
