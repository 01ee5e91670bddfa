"""The doctor in a terminal."""

import time
from pathlib import Path
from typing import Self

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from ttft.explain.doctor.diagnosis import Diagnosis
from ttft.explain.doctor.results import Status
from ttft.explain.units import duration
from ttft.record.record import Record
from ttft.record.run import Probe, Reference
from ttft.render.terminal import (
    describe_endpoint,
    hanging,
    heading,
    new_console,
    print_ending,
    print_findings,
    waterfall,
)


def describe_reference(reference: Reference) -> str:
    together = "one at a time" if reference.concurrency == 1 else f"{reference.concurrency} at once"
    return (
        f"{reference.input_tokens:,} tokens in ({reference.shared_tokens:,} shared), "
        f"{reference.output_tokens:,} out, {together}"
    )


class DoctorProgress:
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
        if self._console.is_terminal:
            self._progress.start()
        return self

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


def print_diagnosis(diagnosis: Diagnosis, page: Path | None) -> None:
    console = new_console()
    console.print()
    hanging(console, "", describe_endpoint(diagnosis.evidence.info), style="dim")
    hanging(
        console, "", diagnosis.verdict, style="bold green" if diagnosis.meets_target else "bold"
    )
    if diagnosis.meets_target is not None:
        heading(console, f"Where it goes: {describe_reference(diagnosis.evidence.reference)}")
        console.print(waterfall(diagnosis.waterfall))

    print_findings(console, diagnosis.findings)
    heading(console, "Probes")
    for result in diagnosis.probes:
        style = "" if result.status is Status.DONE else "yellow"
        hanging(console, f"  {result.probe:<15}", result.summary, style=style)
    print_ending(console, diagnosis.warnings, page)
