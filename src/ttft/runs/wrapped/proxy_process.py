"""The proxy in a process of its own, which ends when its link to `ttft run` does."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec

from ttft.errors import TtftError
from ttft.net.loop import run
from ttft.proxy.assembly import open_proxy
from ttft.record.outbox import Outbox
from ttft.record.record import Line, Record
from ttft.runs.wrapped.messages import (
    ProxyJob,
    ProxyMessage,
    ProxyNotice,
    ProxyReady,
    ProxyRefused,
    RecordedLine,
)

_LAST_ANSWERS_S = 2.0  # The command has ended, so only what it left running can be waiting.


def _serve(link: Connection, listener: socket.socket, tell: Callable[[ProxyMessage], None]) -> None:
    job: ProxyJob = link.recv()

    def notify(text: str) -> None:
        tell(ProxyNotice(text))

    def on_line(line: Line) -> None:
        if isinstance(line, Record):
            line = msgspec.structs.replace(line, body=None)
        tell(RecordedLine(msgspec.json.encode(line)))

    def on_ready() -> None:
        tell(ProxyReady())
        threading.Thread(target=_stop_with, args=(link,), daemon=True).start()

    with open_proxy(
        job.settings, job.out, job.rotation, notify, notify, inherited=listener, on_line=on_line
    ) as proxy:
        run(proxy.serve(on_ready, notify))
    if notice := proxy.recorder.unread.notice():
        notify(notice)


def _stop_with(link: Connection) -> None:
    with suppress(EOFError, OSError):
        link.recv()
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait(_LAST_ANSWERS_S)
    os.kill(os.getpid(), signal.SIGTERM)


def _main(link_fd: int, listener_fd: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The thread that started us blocks them.
    link = Connection(link_fd)

    def send(messages: Sequence[ProxyMessage]) -> None:
        for message in messages:
            link.send(message)

    # Requests go on while `ttft run` is suspended, and so reads nothing.
    outbox = Outbox(send, on_first_error=lambda error: None)
    try:
        _serve(link, socket.socket(fileno=listener_fd), outbox.put)
    except TtftError as error:
        outbox.put(ProxyRefused(str(error)))
    except Exception as error:
        outbox.put(ProxyNotice(f"The proxy failed with {type(error).__name__}."))
    finally:
        outbox.close()


if __name__ == "__main__":
    _main(link_fd=int(sys.argv[1]), listener_fd=int(sys.argv[2]))
