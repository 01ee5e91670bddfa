"""The files that a run leaves. Importing this loads no library, as `--help` does."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ttft.errors import InputError

if TYPE_CHECKING:
    from ttft.record.file import RecordWriter
    from ttft.render.blocks import Report


def to_json(value: object) -> str:
    import msgspec

    return msgspec.json.format(msgspec.json.encode(value)).decode()


def open_records(path: Path, on_notice: Callable[[str], None]) -> "RecordWriter":
    from ttft.record.file import RecordWriter

    writer = RecordWriter(path)
    if writer.moved_to:
        on_notice(f"The earlier {path} is now {writer.moved_to}.")
    return writer


@contextlib.contextmanager
def readable(out: Path) -> Iterator[Path]:
    """Where to write records that are to be read back. A device or a pipe gets them at the end."""
    import tempfile

    if not (out.is_char_device() or out.is_fifo()):
        yield out
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "records.jsonl")
        yield path
        with path.open("rb") as records:
            write_file(out, records)


def check_writable(folder: Path) -> None:
    """Makes it, before a long run that will write there."""
    import tempfile

    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Can't write in {folder}: {error.strerror}.") from None


def write_page(path: Path, report: "Report") -> None:
    from ttft.render.html import page_of

    write_file(path, page_of(report))


def write_file(path: Path, content: str | Iterable[bytes]) -> None:
    parts = [content.encode(errors="replace")] if isinstance(content, str) else content
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(parts)
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}.") from None
