"""The disk tier of the prefix cache: one file a state, read and written on threads of their own.

A file is a JSON line, the state, and a CRC-32 of both.
"""

import contextlib
import errno
import os
import secrets
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np

from ttft.engine.backends.seam import State
from ttft.errors import InputError
from ttft.schedule.shelf import Shelf, Stored

STATE_VERSION = 1
_MAX_HEADER_BYTES = 1 << 24
_MAX_PENDING_WRITES = 8
_ABANDONED_AFTER_S = 60
_CHECKSUM_BYTES = 4


class _Header(msgspec.Struct):
    version: int
    layout: str
    salt: str
    tokens: list[int]


class Disk:
    """Its methods belong to the engine's thread, and none but `close` waits for the disk."""

    def __init__(
        self, root: Path, layout: str, shelf: Shelf[Path], warn: Callable[[str], None]
    ) -> None:
        self.shelf = shelf
        self._layout = layout
        self._folder = root / layout
        self._warn = warn
        self._has_warned = False
        self._writes: list[Future[None]] = []
        self._writer = ThreadPoolExecutor(1, "disk-writer")
        self._reader = ThreadPoolExecutor(1, "disk-reader")
        try:
            self._make_folder()
            self._scan()
        except OSError as error:
            raise InputError(f"Can't use {root} as --cache-dir: {error.strerror}.") from None

    @property
    def pending_writes(self) -> int:
        self._writes = [write for write in self._writes if not write.done()]
        return len(self._writes)

    def write(self, stored: Stored[State]) -> None:
        """Skipped if the disk has fallen behind, as each waiting state is held in memory."""
        if not self._folder.is_dir():  # It was deleted, as it may be.
            self.shelf.clear()
        header = self._header(stored.salt, stored.tokens)
        size_bytes = len(header) + stored.size_bytes + _CHECKSUM_BYTES
        if (
            size_bytes <= self.shelf.capacity_bytes
            and self.pending_writes < _MAX_PENDING_WRITES
            and self.shelf.lacks(stored.salt, stored.tokens)
        ):
            path = self._folder / f"{secrets.token_hex(12)}.kv"
            outdated = self.shelf.put(Stored(stored.salt, stored.tokens, size_bytes, path))
            self._delete(self.shelf.trim())
            self._writes.append(self._writer.submit(self._write, path, header, stored.place))
            self._delete(outdated)

    def read(self, stored: Stored[Path]) -> Future[Stored[State] | None]:
        self.shelf.touch(stored)
        return self._reader.submit(self._read, stored)

    def forget(self, stored: Stored[Path]) -> None:
        self.shelf.remove(stored)
        self._delete([stored])

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._writer.shutdown()

    def _make_folder(self) -> None:
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        if hasattr(os, "getuid") and self._folder.lstat().st_uid != os.getuid():
            raise PermissionError(errno.EPERM, f"{self._folder} belongs to another user")
        self._folder.chmod(0o700)

    def _header(self, salt: int, tokens: list[int]) -> bytes:
        header = _Header(STATE_VERSION, self._layout, f"{salt:x}", tokens)
        return msgspec.json.encode(header) + b"\n"

    def _delete(self, dropped: list[Stored[Path]]) -> None:
        for stored in dropped:
            self._writer.submit(stored.place.unlink, missing_ok=True)

    def _scan(self) -> None:
        """A file's date is that of its last use."""
        found = []
        for path in self._folder.iterdir():
            with contextlib.suppress(OSError):
                status = path.stat()
                if path.suffix == ".part" and time.time() - status.st_mtime > _ABANDONED_AFTER_S:
                    path.unlink()
                elif path.suffix == ".kv" and path.is_file():
                    found.append((status.st_mtime_ns, status.st_size, path))
        for _, size_bytes, path in sorted(found):
            try:
                with path.open("rb") as file:
                    line = file.readline(_MAX_HEADER_BYTES)
                header = msgspec.json.decode(line, type=_Header)
                stored = Stored(int(header.salt, 16), header.tokens, size_bytes, path)
                if line != self._header(stored.salt, stored.tokens) or not stored.tokens:
                    raise ValueError("another version or layout")
            except (OSError, ValueError, RecursionError):
                self._writer.submit(path.unlink, missing_ok=True)
            else:
                self._delete(self.shelf.put(stored))
        self._delete(self.shelf.trim())

    def _write(self, path: Path, header: bytes, state: State) -> None:
        # Not synced: after a power cut, the checksum makes a torn file a miss.
        partial = path.with_suffix(".part")
        try:
            self._make_folder()
            partial.touch(0o600, exist_ok=False)
            with partial.open("wb") as file:
                file.writelines((header, state.data, _checksum(header, state)))
            partial.replace(path)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"Can't write to {self._folder} ({error.strerror}). Serving goes on.")
            with contextlib.suppress(OSError):
                partial.unlink()

    def _read(self, stored: Stored[Path]) -> Stored[State] | None:
        header = self._header(stored.salt, stored.tokens)
        try:
            state = np.empty(stored.size_bytes - len(header) - _CHECKSUM_BYTES, np.uint8)
            with stored.place.open("rb") as file:
                file.seek(len(header))
                is_whole = file.readinto(state.data) == len(state)
                ending = file.read(_CHECKSUM_BYTES + 1)  # One more, to notice a file that grew.
            if not is_whole or ending != _checksum(header, state):
                return None
            os.utime(stored.place)
        except (OSError, ValueError, MemoryError):
            return None
        return Stored(stored.salt, stored.tokens, len(state), state)


def _checksum(header: bytes, state: State) -> bytes:
    return zlib.crc32(state.data, zlib.crc32(header)).to_bytes(_CHECKSUM_BYTES)
