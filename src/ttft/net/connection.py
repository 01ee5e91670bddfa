"""One TCP or TLS connection that knows when each byte arrived.

It drives the socket itself, as asyncio's transports offer neither kernel receive times nor
the separate phases of a handshake.
"""

import asyncio
import contextlib
import socket
import ssl
import struct
import sys
import time
from typing import NamedTuple, Protocol

from ttft.net.rounds import Rounds
from ttft.record.run import Detour

KERNEL_TIMESTAMPS = sys.platform == "linux"
_SO_TIMESTAMPNS = 35  # The socket module does not name it.
_TIMESPEC = struct.Struct("@ll")
_READ_BYTES = 1 << 16
_ANCILLARY_BYTES = 64
_CLOCKS_APART_NS = 50_000


class Handshake(NamedTuple):
    dns_ms: float
    connect_ms: float  # Through a proxy, this includes opening its tunnel.
    tls_ms: float | None


class Receiver(Protocol):
    def on_sent(self, at_ns: int) -> None: ...
    def on_bytes(self, data: bytes, at_ns: int) -> None: ...
    def on_closed(self, reset: bool) -> None: ...


class Connection:
    def __init__(
        self, sock: socket.socket, handshake: Handshake, detour: Detour | None = None
    ) -> None:
        self.handshake = handshake
        self.detour = detour
        self.receiver: Receiver | None = None
        self.is_open = True
        self.was_closed_unread = False  # The peer closed it before all that we sent had arrived.
        self._sock = sock
        self._is_tls = isinstance(sock, ssl.SSLSocket)
        self._unsent = memoryview(b"")
        self._rounds: Rounds | None = None
        self._is_stamped = False
        if KERNEL_TIMESTAMPS:
            with contextlib.suppress(OSError):  # Sandboxes may lack it; reads then go unstamped.
                sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
                self._is_stamped = True
        self._loop = asyncio.get_running_loop()
        self._is_reading = False
        self.set_reading(True)

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    def send(self, data: bytes) -> None:
        was_sending = self.is_sending
        self._unsent = memoryview(bytes(self._unsent) + data if was_sending else data)
        if not was_sending:
            self._write()
            if self._unsent and self.is_open:
                self._loop.add_writer(self._sock.fileno(), self._resume_writing)

    def read_in(self, rounds: Rounds | None) -> None:
        """Leave reading to these rounds, or with None take it back."""
        if not self.is_open or rounds is self._rounds or not self._is_stamped:
            return
        was_reading = self._is_reading
        self.set_reading(False)
        self._rounds = rounds
        self.set_reading(was_reading)

    def set_reading(self, is_wanted: bool) -> None:
        """While nothing is read, the kernel makes the sender wait."""
        if not self.is_open or is_wanted == self._is_reading:
            return
        self._is_reading = is_wanted
        descriptor = self._sock.fileno()
        if self._rounds and is_wanted:
            self._rounds.add(descriptor, self._read_once)
        elif self._rounds:
            self._rounds.remove(descriptor)
        elif is_wanted:
            self._loop.add_reader(descriptor, self._read)
        else:
            self._loop.remove_reader(descriptor)

    def close(self) -> None:
        if self.is_open:
            self.set_reading(False)
            self.is_open, self.receiver = False, None
            self._loop.remove_writer(self._sock.fileno())
            self._sock.close()

    def _write(self) -> None:
        try:
            while self._unsent:
                # Stamped first: on loopback the server may run before `send` returns.
                at_ns = time.monotonic_ns()
                self._unsent = self._unsent[self._sock.send(self._unsent) :]
        except (BlockingIOError, ssl.SSLWantWriteError, ssl.SSLWantReadError):
            return
        except OSError:
            # A server that refuses a large body may still have answered; the reader will tell.
            self._unsent = memoryview(b"")
            return
        if self.receiver:
            self.receiver.on_sent(at_ns)

    def _resume_writing(self) -> None:
        self._write()
        if not self._unsent and self.is_open:
            self._loop.remove_writer(self._sock.fileno())

    def _read(self) -> None:
        has_read = self._read_once()
        # libuv tells of a reset once, so one that came right behind data would go unnoticed.
        if has_read and self.is_open and self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            while self.is_open and self._read_once(was_reset=True):
                pass
            self._lose(reset=True)

    def _read_once(self, was_reset: bool = False) -> bool:
        """Returns whether data came."""
        ancillary: list[tuple[int, int, bytes]] = []
        try:
            if self._is_stamped and not self._is_tls:
                data, ancillary, _, _ = self._sock.recvmsg(_READ_BYTES, _ANCILLARY_BYTES)
            else:
                if self._is_stamped:  # Peek beneath TLS at when its next record arrived.
                    peek = socket.socket.recvmsg
                    ancillary = peek(self._sock, _READ_BYTES, _ANCILLARY_BYTES, socket.MSG_PEEK)[1]
                data = self._sock.recv(_READ_BYTES)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return False
        except OSError:
            self._lose(reset=True)
            return False
        if data and self.receiver:
            self.receiver.on_bytes(data, _arrival_ns(ancillary))
            return True
        self._lose(reset=was_reset)
        return False

    def _lose(self, reset: bool) -> None:
        receiver = self.receiver
        # An orderly close acknowledges all that came before it. A reset tells nothing.
        self.was_closed_unread = not reset and _has_unacknowledged_bytes(self._sock)
        self.close()
        if receiver:
            receiver.on_closed(reset)


def _has_unacknowledged_bytes(sock: socket.socket) -> bool:
    """False where the platform does not tell."""
    if sys.platform == "linux":
        import fcntl
        import termios

        with contextlib.suppress(OSError):
            return any(fcntl.ioctl(sock, termios.TIOCOUTQ, struct.pack("i", 0)))
    return False


def _arrival_ns(ancillary: list[tuple[int, int, bytes]]) -> int:
    """The kernel stamps by the wall clock, so only the stamp's age carries over."""
    now_ns = time.monotonic_ns()
    if not ancillary:
        return now_ns
    seconds, nanoseconds = _TIMESPEC.unpack(ancillary[0][2])
    wall_ns = time.time_ns()
    # Losing the CPU between the two clocks would add that pause to the age.
    if time.monotonic_ns() - now_ns > _CLOCKS_APART_NS:
        now_ns, wall_ns = time.monotonic_ns(), time.time_ns()
    age_ns: int = wall_ns - seconds * 1_000_000_000 - nanoseconds
    return now_ns - age_ns if age_ns > 0 else now_ns
