"""The records file: versioned JSON Lines, appended as requests finish."""

import codecs
import gzip
import io
import itertools
import zlib
from pathlib import Path
from types import TracebackType
from typing import IO, Self

import msgspec

from ttft.errors import InputError
from ttft.record.record import Line
from ttft.record.run import Run

MAX_LINE_CHARS = 1 << 24
_AS_WINDOWS_TEXT = "ttft.cp1252"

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


def open_text(path: Path) -> IO[str]:  # SHIM
    """Open a user's file however it was saved: gzip, a byte-order mark, UTF-16, any line ending."""
    try:
        raw: io.BufferedReader | gzip.GzipFile = path.open("rb")
        if raw.peek(2)[:2] == b"\x1f\x8b":
            raw.close()
            raw = gzip.open(path)  # noqa: SIM115 (the caller closes it)
        utf16 = raw.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Can't read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    encoding = "utf-16" if utf16 else "utf-8-sig"
    return io.TextIOWrapper(raw, encoding=encoding, errors=_AS_WINDOWS_TEXT)


def _read_as_windows_text(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 are most likely from a spreadsheet saved on Windows."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_WINDOWS_TEXT, _read_as_windows_text)


def read_run(path: Path) -> Run:  # SHIM
    import importlib

    run: Run = importlib.import_module("ttft.inputs.records").read_run(path)
    return run
