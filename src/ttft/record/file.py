"""The records file: versioned JSON Lines, appended as requests finish."""

import codecs
import contextlib
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from types import TracebackType
from typing import IO, Self

import msgspec

from ttft.errors import InputError
from ttft.record.record import FORMAT_VERSION, Line, Paint, Record
from ttft.record.run import Run, RunInfo

MAX_LINE_CHARS = 1 << 24
_BLOCK_CHARS = 1 << 18
_LINE_OPENING = '{"type":"'
_AS_WINDOWS_TEXT = "ttft.cp1252"

_version = attrgetter("version")
_encoder = msgspec.json.Encoder()
_AnyLine = Record | RunInfo | Paint
_decoder: msgspec.json.Decoder[_AnyLine] = msgspec.json.Decoder(_AnyLine)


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


def open_text(path: Path) -> IO[str]:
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


def line_blocks(path: Path) -> Iterator[tuple[int, str]]:
    """Yield whole lines, many at a time, with the number of the first."""
    with open_text(path) as file:
        number = 1
        while True:
            try:
                block, rest = file.read(_BLOCK_CHARS), file.readline(MAX_LINE_CHARS + 1)
            except (OSError, EOFError, zlib.error) as error:
                raise InputError(f"{path}, line {number}: the file is damaged ({error}).") from None
            if not block:
                return
            if len(rest) > MAX_LINE_CHARS:
                number += block.count("\n")
                raise InputError(f"{path}, line {number}: longer than the limit of 16 MiB.")
            yield number, block + rest
            number += block.count("\n") + 1


def read_run(path: Path) -> Run:
    """Read a records file, or the one in a doctor's folder. Records come in the order sent."""
    run = Run(None, [])
    run.records = sorted(stream_records(path, run), key=lambda record: record.due_at)
    return run


def stream_records(path: Path, run: Run, blocks: slice = slice(None)) -> Iterator[Record]:
    """Yield records in the file's order, noting its other lines and its faults in `run`.

    `blocks` picks a share of the file, for one of several readers.
    """
    if path.is_dir():
        path /= "records.jsonl"
    run_ids, is_empty, torn_lines = set(), True, list[int]()
    for lines in _decoded_blocks(path, blocks, torn_lines):
        is_empty = is_empty and not lines
        for line in lines:
            if isinstance(line, Record):
                yield line
            elif isinstance(line, Paint):
                run.painted_ms.setdefault(line.id, line.ms)
            else:
                run.info = line
                run_ids.add(line.id)
    if is_empty:
        raise InputError(f"{path} holds no ttft records.")
    if torn_lines:
        others = f", and {len(torn_lines) - 1:,} more like it" if torn_lines[1:] else ""
        run.warnings.append(f"Skipped line {torn_lines[0]}, which was only partly written{others}.")
    if len(run_ids) > 1:
        run.warnings.append(f"This file holds {len(run_ids)} runs; their requests are pooled.")


def _decoded_blocks(path: Path, blocks: slice, torn_lines: list[int]) -> Iterator[list[_AnyLine]]:
    """Any line that begins as ours do may be torn, as a restarted writer goes on after it."""
    stray_line = None
    for first, block in itertools.islice(line_blocks(path), blocks.start, None, blocks.step):
        with contextlib.suppress(ValueError, RecursionError):
            lines = _decoder.decode_lines(block)
            if not stray_line and max(map(_version, lines), default=0) <= FORMAT_VERSION:
                yield lines
                continue
        for number, text in enumerate(block.split("\n"), first):
            if not (text := text.lstrip("\ufeff").strip()):
                continue
            if stray_line:
                raise InputError(
                    f"{path}, line {stray_line}: not valid JSON, so not a ttft record."
                )
            if line := _decode(text, path, number):
                yield [line]
            else:
                torn_lines.append(number)
                stray_line = (
                    None if _LINE_OPENING.startswith(text[: len(_LINE_OPENING)]) else number
                )


def _decode(text: str, path: Path, number: int) -> _AnyLine | None:
    """Return None for broken JSON."""
    try:
        line = _decoder.decode(text)
    except msgspec.ValidationError as error:
        try:
            fields = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return None
        if isinstance(fields, dict) and "type" in fields:
            _check_version(fields.get("version"), path, number)
        raise InputError(f"{path}, line {number}: not a ttft record ({error}).") from None
    except (msgspec.DecodeError, RecursionError):
        return None
    _check_version(line.version, path, number)
    return line


def _check_version(version: object, path: Path, number: int) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path}, line {number}: format version {version} is newer than this ttft reads "
            f"({FORMAT_VERSION}). Upgrade ttft."
        )
