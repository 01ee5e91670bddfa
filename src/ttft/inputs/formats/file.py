"""What a format is given, and what it must offer."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from ttft.errors import InputError
from ttft.inputs.documents import json_values
from ttft.inputs.text import read_text
from ttft.record.record import Record
from ttft.record.run import Run
from ttft.record.table import Columns
from ttft.record.tabulate import tabulate

Json = dict[str, Any]

# What code that expects one shape of JSON raises on another.
SHAPE_ERRORS = (AttributeError, LookupError, TypeError, ValueError, OverflowError)


class SummaryOnlyError(Exception):
    """The file has no figures for each request. The message follows the file's name."""


class Guess(NamedTuple):
    """One of two readings of a file that both remain plausible."""

    text: str  # Which was taken, and the flag that settles it.
    violation: str  # The same for a gate, as a clause.
    bears_on_ttft: bool = True


@dataclass(frozen=True, slots=True)
class InputFile:
    path: Path
    head: str  # How its text begins.
    renames: Mapping[str, str]  # From our column names to a table's.
    is_wide: bool  # Whether to keep the marks and every digit.
    run: Run  # For warnings, and whatever else the file tells besides requests.
    is_unbroken: bool = False  # Whether one process must read it all.
    guesses: list[Guess] = field(default_factory=list)

    def has_key(self, *names: str) -> bool:
        """Whether it is JSON with any of these near its start."""
        return self.head.startswith(("{", "[")) and any(f'"{n}"' in self.head for n in names)

    def from_json(self, tool: str, requests_in: Callable[[Any], Iterator[Json]]) -> Columns:
        """`requests_in` turns one JSON value into the fields of records. None is unknown.

        It may add `concurrency`: the most requests that the tool let be in flight.
        """
        limits: list[float] = []
        columns = tabulate(self._records(tool, requests_in, limits), self.is_wide)
        if not np.isnan(limits).all():
            columns.numbers["concurrency"] = np.array(limits, np.float32)
        return columns

    def _records(
        self, tool: str, requests_in: Callable[[Any], Iterator[Json]], limits: list[float]
    ) -> Iterator[Record]:
        for line, value in json_values(read_text(self.path), self.path):
            try:
                for number, fields in enumerate(requests_in(value), 1):
                    known = {name: each for name, each in fields.items() if each is not None}
                    limits.append(float(known.pop("concurrency", math.nan)))
                    defaults = {"id": f"request {number}", "due_at": math.nan}
                    yield msgspec.convert(defaults | known, Record, strict=False)
            except SummaryOnlyError as error:
                raise InputError(f"{self.path} {error}") from None
            except SHAPE_ERRORS as error:
                raise InputError(
                    f"{self.path}, line {line}: not as {tool} writes it ({error!r})."
                ) from None


def counted_from_due(fields: Json, lag_s: float | None) -> Json:
    """Other tools count from sending, which hides the time that a request waited in the tool."""
    if lag_s is None or lag_s < 0:
        return fields
    lag_ms = 1000 * lag_s
    instants = ("ttft_ms", "ttfv_ms", "e2e_ms")
    later = {name: fields[name] + lag_ms for name in instants if fields.get(name)}
    # A record's lag runs until the request is written, so it includes connecting.
    send_lag_ms = lag_ms + (fields.get("connect_ms") or 0)
    due_at = fields["due_at"] and fields["due_at"] - lag_s
    return fields | later | {"due_at": due_at, "send_lag_ms": send_lag_ms}


class Format(Protocol):
    """A module with these two functions."""

    def recognises(self, file: InputFile) -> bool: ...

    def read(self, file: InputFile) -> Columns: ...


@contextmanager
def collector_paused() -> Iterator[None]:
    """Rows hold no cycles, and looking for some takes much of the time to read a large file."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
