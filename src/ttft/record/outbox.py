"""Handing records to a file or an exporter from a thread of its own, so that no request waits."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import msgspec

from ttft.errors import InputError
from ttft.record.record import Line, Record

Item = TypeVar("Item")

MAX_WAITING_RECORDS = 20_000
_SEND_EVERY_S = 0.1
_BATCH_RECORDS = 16  # A large batch would hold the interpreter from the requests' threads.
_FLUSH_WITHIN_S = 3.0
_OWNER_ONLY = 0o600
_AS_UMASK_ALLOWS = 0o666
_encoder = msgspec.json.Encoder()


class Outbox(Generic[Item]):
    """Records that the sink refuses, or that find the outbox full, are dropped and counted."""

    def __init__(
        self,
        sink: Callable[[Sequence[Item]], object],
        on_first_error: Callable[[Exception], object],
    ) -> None:
        self._sink = sink
        self._on_first_error = on_first_error
        self.restart()

    def restart(self) -> None:
        """Also for a forked child, which has no thread, and whose parent sends what was waiting."""
        self._overflowed = self._refused = 0
        self._waiting: deque[Item] = deque()
        self._wake = threading.Event()
        self._flushes: deque[threading.Event] = deque()
        self._is_open = True
        self._thread = threading.Thread(target=self._run, name="ttft-outbox", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._overflowed + self._refused

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def put(self, record: Item) -> None:
        if len(self._waiting) < MAX_WAITING_RECORDS:
            self._waiting.append(record)
        else:
            self._overflowed += 1

    def flush(self) -> None:
        """Wait until all is sent, unless the sink hangs."""
        # The collector may finish a trace on any thread, and this one can't wait for itself.
        if self._is_open and threading.current_thread() is not self._thread:
            self._flushes.append(done := threading.Event())
            self._wake.set()
            done.wait(_FLUSH_WITHIN_S)

    def close(self) -> None:
        self.flush()
        self._is_open = False

    def _run(self) -> None:
        while self._is_open or self._waiting:
            self._wake.wait(_SEND_EVERY_S)
            self._wake.clear()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            self._send()
            for done in flushes:
                done.set()

    def _send(self) -> None:
        while count := min(len(self._waiting), _BATCH_RECORDS):
            try:
                self._sink([self._waiting.popleft() for _ in range(count)])
            except Exception as error:  # Whatever a sink does, requests go on.
                if not self._refused:
                    self._on_first_error(error)
                self._refused += count
            time.sleep(0)  # Lets a request's thread have the interpreter.


def append(path: Path, records: Sequence[Line]) -> None:
    """Safe beside other processes, as it is one write to a file opened for appending.

    The file is opened each time, so it may be rotated or deleted meanwhile.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    data = _encoder.encode_lines(records)
    has_prompts = any(isinstance(record, Record) and record.body for record in records)
    opener = partial(os.open, mode=_OWNER_ONLY if has_prompts else _AS_UMASK_ALLOWS)
    with open(path, "a+b", buffering=0, opener=opener) as file:
        if has_prompts and path.is_file():
            with suppress(PermissionError):  # Another user's file, or a disk that has no modes.
                path.chmod(_OWNER_ONLY)
        if data and path.is_file() and file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # A killed writer or a full disk left half a line.
                data = b"\n" + data
        if file.write(data) < len(data):
            raise OSError("the disk is full")


class Rotation(NamedTuple):
    at_bytes: int
    kept_files: int | None = None


def _append_rotating(path: Path, rotation: Rotation, records: Sequence[Line]) -> None:
    """A full FILE becomes FILE.1, the next FILE.2, and so on. No file is renamed twice."""
    if path.is_file() and not path.is_symlink() and path.stat().st_size >= rotation.at_bytes:
        names = (each.name.rpartition(".") for each in path.parent.iterdir())
        numbers = sorted(int(n) for stem, _, n in names if stem == path.name and n.isdecimal())
        numbers.append(max(numbers, default=0) + 1)
        path.rename(path.with_name(f"{path.name}.{numbers[-1]}"))
        for number in numbers[: -rotation.kept_files] if rotation.kept_files else ():
            path.with_name(f"{path.name}.{number}").unlink(missing_ok=True)
    if not path.exists():  # It may hold prompts.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(_OWNER_ONLY)
    append(path, records)


@contextmanager
def appending(
    path: Path | None, warn: Callable[[str], None], rotation: Rotation | None = None
) -> Iterator[Callable[[Line], None]]:
    """For a server's --out, if it was given one."""
    if path is None:
        yield lambda record: None
    else:
        with file_outbox(path, warn, rotation) as outbox:
            yield outbox.put


@contextmanager
def file_outbox(
    path: Path, warn: Callable[[str], None], rotation: Rotation | None
) -> Iterator[Outbox[Line]]:
    """The file is checked at once."""
    write = partial(_append_rotating, path, rotation) if rotation else partial(append, path)
    try:
        write([])
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}.") from None
    outbox: Outbox[Line] = Outbox(write, lambda error: warn(f"Can't write {path}: {error}."))
    try:
        yield outbox
    finally:
        outbox.close()
        if outbox.dropped:
            warn(f"{outbox.dropped:,} records could not be written to {path}.")
