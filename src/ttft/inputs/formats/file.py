"""What a format is given, and what it must offer."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec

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


@dataclass(frozen=True, slots=True)
class InputFile:
    path: Path
    head: str  # How its text begins.
    renames: Mapping[str, str]  # From our column names to a table's.
    is_wide: bool  # Whether to keep the marks and every digit.
    run: Run  # For warnings, and whatever else the file tells besides requests.

    def has_key(self, *names: str) -> bool:
        """Whether it is JSON with any of these near its start."""
        return self.head.startswith(("{", "[")) and any(f'"{n}"' in self.head for n in names)

    def from_json(self, tool: str, requests_in: Callable[[Any], Iterator[Json]]) -> Columns:
        """`requests_in` turns one JSON value into the fields of records. None is unknown."""
        return tabulate(self._records(tool, requests_in), self.is_wide)

    def _records(self, tool: str, requests_in: Callable[[Any], Iterator[Json]]) -> Iterator[Record]:
        for line, value in json_values(read_text(self.path), self.path):
            try:
                for number, fields in enumerate(requests_in(value), 1):
                    known = {name: each for name, each in fields.items() if each is not None}
                    defaults = {"id": f"request {number}", "due_at": math.nan}
                    yield msgspec.convert(defaults | known, Record, strict=False)
            except SummaryOnlyError as error:
                raise InputError(f"{self.path} {error}") from None
            except SHAPE_ERRORS as error:
                raise InputError(
                    f"{self.path}, line {line}: not as {tool} writes it ({error!r})."
                ) from None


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
