"""The records file: versioned JSON Lines, appended as requests finish."""

import itertools
from pathlib import Path
from types import TracebackType
from typing import Self

import msgspec

from ttft.errors import InputError
from ttft.record.record import Line

_encoder = msgspec.json.Encoder()


class RecordWriter:
    """Hands each line to the kernel at once, so that a killed run keeps all that had finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.moved_to = _move_aside(path)
            self._file = path.open("wb", buffering=0)
        except OSError as error:
            raise InputError(f"Can't write {path}: {error.strerror}.") from None

    def write(self, line: Line) -> None:
        data = _encoder.encode(line) + b"\n"
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise InputError(f"Can't write {self.path}: {error.strerror}.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._file.close()


def _move_aside(path: Path) -> Path | None:
    """Rename an earlier run's file rather than overwrite it."""
    if not path.is_file() or path.is_symlink() or path.stat().st_size == 0:
        return None
    names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
