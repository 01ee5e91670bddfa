"""Runs a server, and stops all that it started once standard input closes.

It is a process of its own, so that this happens however the program that started it ends.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

import psutil

_LOOK_EVERY_S = 0.5
_STOP_WITHIN_S = 4.0
_NOT_STARTED_STATUS = 127


def _guard(command: list[str]) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))
    try:
        server = psutil.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    except OSError as error:
        print(f"Error: can't run {command[0]}: {error.strerror}.", flush=True)
        return _NOT_STARTED_STATUS
    # Some leave the group, as Ollama's runners do, and are orphans once their parent has gone.
    family: set[psutil.Process] = {server}
    try:
        is_wanted = True
        while is_wanted and server.poll() is None:
            is_wanted = not select.select([sys.stdin], [], [], _LOOK_EVERY_S)[0]
            family = {each for each in family | _children(server) if each.is_running()}
    finally:
        _stop(server.pid, family)
    return server.wait() or 0


def _children(process: psutil.Process) -> set[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return set(process.children(recursive=True))
    return set()


def _stop(group: int, family: set[psutil.Process]) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(OSError):
            os.killpg(group, number)
        for process in family:
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) != group:
                    process.send_signal(number)
        family = set(psutil.wait_procs(family, _STOP_WITHIN_S)[1])


if __name__ == "__main__":
    sys.exit(_guard(sys.argv[1:]))
