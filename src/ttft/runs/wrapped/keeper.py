"""Keeping a proxy alive behind a port that we hold, so that a restart refuses no connection."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from ttft.errors import InputError
from ttft.runs.wrapped.messages import (
    ProxyJob,
    ProxyMessage,
    ProxyNotice,
    ProxyReady,
    ProxyRefused,
    RecordedLine,
)

_MODULE = "ttft.runs.wrapped.proxy_process"
_PAUSE_BETWEEN_STARTS_S = 0.5
_STOP_WITHIN_S = 15.0
_MAX_KEPT_BYTES = 1 << 25
_MAX_NOTICES = 20


class ProxyKeeper:
    def __init__(self, job: ProxyJob, listener: socket.socket) -> None:
        # The summary is made from these, as the file may be full, rotated or shared.
        self.lines: deque[bytes] = deque()
        self.has_forgotten = False
        self.restarts = 0
        self._notices: list[str] = []
        self._job, self._listener = job, listener
        self._kept_bytes = 0
        self._has_answered, self._is_stopping = threading.Event(), threading.Event()
        self._refusal: str | None = "The proxy did not start. Try `ttft proxy` to see why."
        self._link: Connection | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._keep, name="ttft-keeper", daemon=True)

    def start(self) -> None:
        """Returns once the proxy is serving."""
        self._thread.start()
        self._has_answered.wait()
        if self._refusal:
            raise InputError(self._refusal)

    def stop(self) -> None:
        self._is_stopping.set()
        self._tell_to_stop()
        self._thread.join(_STOP_WITHIN_S)

    def kill(self) -> None:
        self._is_stopping.set()
        if self._process:
            self._process.kill()

    def take_notices(self) -> list[str]:
        notices, self._notices = self._notices, []
        return notices

    def _tell_to_stop(self) -> None:
        if link := self._link:
            with suppress(OSError):
                link.send(None)

    def _keep(self) -> None:
        # A signal that this thread took would not wake the main one, which passes it on.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._run_once()
        finally:
            self._has_answered.set()
        if self._refusal:
            return
        while not self._is_stopping.is_set():
            self.restarts += 1
            with suppress(OSError):  # No memory or no process to be had, for now.
                self._run_once()
            self._is_stopping.wait(_PAUSE_BETWEEN_STARTS_S)

    def _run_once(self) -> None:
        link, far_end = Pipe()
        with link:
            with far_end:
                self._process = _spawn(far_end.fileno(), self._listener.fileno())
            with suppress(EOFError, OSError):
                link.send(self._job)
                self._link = link
                if self._is_stopping.is_set():
                    self._tell_to_stop()
                while True:
                    self._take(link.recv())
            self._link = None
        self._process.wait()

    def _take(self, message: ProxyMessage) -> None:
        match message:
            case ProxyReady():
                self._refusal = None
                self._has_answered.set()
            case ProxyRefused() if self._has_answered.is_set():
                # It was content at first, so its file has become unwritable since.
                self._take(ProxyNotice(f"{message.reason} Later requests are not in it."))
                self._job = replace(self._job, out=Path(os.devnull))
            case ProxyRefused():
                self._refusal = message.reason
            case ProxyNotice():
                if message.text not in self._notices and len(self._notices) < _MAX_NOTICES:
                    self._notices.append(message.text)
            case RecordedLine():
                self.lines.append(message.json)
                self._kept_bytes += len(message.json)
                while self._kept_bytes > _MAX_KEPT_BYTES:
                    self._kept_bytes -= len(self.lines.popleft())
                    self.has_forgotten = True


def _spawn(link_fd: int, listener_fd: int) -> subprocess.Popen[bytes]:
    """In a session of its own, it gets none of the terminal's signals and can't write to it."""
    return subprocess.Popen(
        # -P keeps the user's own modules, in the working folder, from shadowing ours.
        [sys.executable, "-P", "-m", _MODULE, str(link_fd), str(listener_fd)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=(link_fd, listener_fd),
        start_new_session=True,
    )
