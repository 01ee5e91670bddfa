"""Results go to standard output, and everything else to standard error."""

import os
import select
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ttft.errors import InputError
from ttft.runs.files import to_json, write_page

if TYPE_CHECKING:
    from ttft.render.blocks import Report

_MOST_CHARS_AT_ONCE = 1000  # A pipe that has any room takes 4 KiB without blocking.


def say(text: str) -> None:
    print(
        "".join(char if char.isprintable() else " " for char in text), file=sys.stderr, flush=True
    )


def say_if_room(text: str) -> bool:
    """For a server that must not wait on a full pipe or a paused terminal. Returns if it did."""
    try:
        _, writable, _ = select.select([], [sys.stderr], [], 0)
        if writable:
            say(text[:_MOST_CHARS_AT_ONCE])
    except (OSError, ValueError):  # Its reader has gone, or it is no file.
        return False
    return bool(writable)


def warn(text: str) -> None:
    say(f"Warning: {text}")


def print_json(value: object) -> None:
    print(to_json(value), flush=True)


def emit(
    report: "Report",
    json: object,
    *,
    as_json: bool,
    html: Path | None = None,
    files: Mapping[str, Path | None] | None = None,
) -> None:
    """Write the page if one is wanted, then print the JSON or the report and the files written."""
    from ttft.render.terminal import print_report

    if html:
        write_page(html, report)
        files = {**(files or {}), "Page": html}
    if as_json:
        print_json(json)
    else:
        print_report(report, files)


def default_path(command: str, suffix: str = "") -> Path:
    """Its random ending keeps apart runs that start in the same second."""
    name = f"{command}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    return Path("ttft-runs") / f"{name}{suffix}"


def refuse_to_overwrite(sources: Iterable[Path], target: Path | None) -> None:
    if target is None or not target.exists():
        return
    for source in filter(Path.exists, sources):
        is_inside = source.resolve() in target.resolve().parents and target.suffix != ".html"
        if is_inside or target.samefile(source):
            raise InputError(f"{target} is a file being read. Write to another.")


def check_outputs(sources: list[Path], out: Path, html: Path | None) -> None:
    """Before a run that writes records, and perhaps a page."""
    refuse_to_overwrite(sources, out)
    refuse_to_overwrite(sources, html)
    if html and html.resolve() == out.resolve():
        raise InputError("--html and --out name the same file.")
