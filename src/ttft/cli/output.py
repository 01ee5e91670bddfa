"""Results go to standard output, and everything else to standard error."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ttft.errors import InputError

if TYPE_CHECKING:
    from ttft.record.file import RecordWriter


def say(text: str) -> None:
    print(
        "".join(char if char.isprintable() else " " for char in text), file=sys.stderr, flush=True
    )


def warn(text: str) -> None:
    say(f"Warning: {text}")


def print_json(value: object) -> None:
    print(to_json(value), flush=True)


def to_json(value: object) -> str:
    import msgspec

    return msgspec.json.format(msgspec.json.encode(value)).decode()


def default_path(command: str, suffix: str = "") -> Path:
    return Path("ttft-runs") / f"{command}-{time.strftime('%Y%m%d-%H%M%S')}{suffix}"


def open_records(path: Path) -> "RecordWriter":
    from ttft.record.file import RecordWriter

    writer = RecordWriter(path)
    if writer.moved_to:
        say(f"The earlier {path} is now {writer.moved_to}.")
    return writer


def write_file(path: Path, content: str | Iterable[bytes]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(
                [content.encode(errors="replace")] if isinstance(content, str) else content
            )
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}.") from None


def refuse_to_overwrite(sources: Iterable[Path], target: Path | None) -> None:
    if target is None or not target.exists():
        return
    for source in filter(Path.exists, sources):
        is_inside = source.resolve() in target.resolve().parents and target.suffix != ".html"
        if is_inside or target.samefile(source):
            raise InputError(f"{target} is a file being read. Write to another.")
