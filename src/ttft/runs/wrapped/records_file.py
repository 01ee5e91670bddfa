"""Finding the records a place. The command runs even if there is none."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ttft.record.outbox import append

_OWNER_ONLY = 0o600


def hide_from_git(folder: Path, pattern: str) -> None:
    """An agent would commit the records, or show them in its prompt and so break its own cache."""
    with suppress(OSError):
        folder.mkdir(exist_ok=True)
        with (folder / ".gitignore").open("x") as file:
            file.write(f"/.gitignore\n/{pattern}\n")


def remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        if path.is_file() and not path.stat().st_size:
            path.unlink()


def writable_place(wanted: Path, warn: Callable[[str], None]) -> Path:
    try:
        wanted.parent.mkdir(parents=True, exist_ok=True)
        if not wanted.exists():
            wanted.touch(_OWNER_ONLY)
        append(wanted, [])
        return wanted
    except OSError as error:
        warn(f"Can't write {wanted}: {error.strerror}.")
    try:
        return Path(tempfile.mkdtemp(prefix="ttft-"), "records.jsonl")
    except OSError:
        return Path(os.devnull)
