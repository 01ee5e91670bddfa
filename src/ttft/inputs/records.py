"""Reading a file of ttft's own records."""

import contextlib
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

import msgspec

from ttft.errors import InputError
from ttft.inputs.text import RECORD_OPENING, WHOLE_FILE, line_blocks
from ttft.record.record import FORMAT_VERSION, Paint, Record, SideCall
from ttft.record.run import Run, RunInfo

_version = attrgetter("version")
_AnyLine = Record | RunInfo | Paint | SideCall
_decoder: msgspec.json.Decoder[_AnyLine] = msgspec.json.Decoder(_AnyLine)


def read_run(path: Path) -> Run:
    """Read a records file, or the one in a doctor's folder. Records come in the order sent."""
    run = Run(None, [])
    run.records = sorted(stream_records(path, run), key=lambda record: record.due_at)
    return run


def stream_records(path: Path, run: Run, stretch: range = WHOLE_FILE) -> Iterator[Record]:
    """Yield records in the file's order, noting its other lines and its faults in `run`.

    `stretch` picks some of the file's bytes, for one of several readers.
    """
    if path.is_dir():
        path /= "records.jsonl"
    run_ids = set()
    torn_lines: list[int] = []
    is_empty = True
    for lines in _decoded_blocks(path, stretch, torn_lines):
        is_empty = is_empty and not lines
        for line in lines:
            if isinstance(line, Record):
                yield line
            elif isinstance(line, Paint):
                run.painted_ms.setdefault(line.id, line.ms)
            elif isinstance(line, SideCall):
                run.side_calls.append(line)
            else:
                run.info = line
                run_ids.add(line.id)
    if is_empty and stretch == WHOLE_FILE:
        raise InputError(f"{path} holds no ttft records.")
    if torn_lines:
        others = f", and {len(torn_lines) - 1:,} more like it" if torn_lines[1:] else ""
        run.warnings.append(f"Skipped line {torn_lines[0]}, which was only partly written{others}.")
    if len(run_ids) > 1:
        run.warnings.append(f"This file holds {len(run_ids)} runs; their requests are pooled.")


def _decoded_blocks(path: Path, stretch: range, torn_lines: list[int]) -> Iterator[list[_AnyLine]]:
    """Any line that begins as ours do may be torn, as a restarted writer goes on after it."""
    stray_line = None
    for first, block in line_blocks(path, stretch):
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
                if not RECORD_OPENING.startswith(text[: len(RECORD_OPENING)]):
                    stray_line = number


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
