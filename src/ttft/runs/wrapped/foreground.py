"""Running a command as if the shell had started it.

It shares our process group, and so has the terminal, Ctrl-C, Ctrl-Z and resizing at first hand.
Only a signal that was sent to us alone is passed on.
"""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ttft.errors import TtftError
from ttft.runs.wrapped.wiring import Launch

_PASSED_ON = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGTSTP,
    signal.SIGUSR1,
    signal.SIGUSR2,
)
_SIGNAL_STATUS = 128  # Plus its number.

# A signal does not say whether it was sent to the whole group. So a second member of the group
# keeps its signals pending, and answers each number with whether that one is.
_WITNESS = """
import os, signal
while asked := os.read(0, 1):
    was_sent = asked[0] in signal.sigpending()
    if was_sent:
        signal.sigwait(asked)
    os.write(1, bytes([was_sent]))
"""


class CommandNotFoundError(TtftError):
    exit_status = 127


class CommandNotRunnableError(TtftError):
    exit_status = 126


def run_in_foreground(launch: Launch) -> int:
    """The command's exit status, or the negated number of the signal that killed it."""
    numbers = [each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN]
    with _witness() as witness:
        early: list[int] = []
        handlers = {n: signal.signal(n, lambda number, _: early.append(number)) for n in numbers}
        try:
            command = _start(launch)
            pass_on = _one_at_a_time(lambda number: _pass_on(number, command.pid, witness))
            for number in numbers:
                signal.signal(number, lambda number, _: pass_on(number))
            for came in early:
                pass_on(came)
            command.returncode = _wait(command.pid)
            return command.returncode
        finally:
            # People press Ctrl-C until a program ends. One too many must not cost the summary.
            handlers[signal.SIGINT] = signal.SIG_IGN
            for number, handler in handlers.items():
                signal.signal(number, handler)


def exit_as(status: int) -> NoReturn:
    """End as the command did, so that a shell or a script sees no difference."""
    with suppress(OSError, ValueError):
        sys.stderr.flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would replace the command's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        status = _SIGNAL_STATUS - status
    os._exit(status)


def _start(launch: Launch) -> subprocess.Popen[bytes]:
    """It gets every file that we were given. Our own are closed as it starts."""
    name, *arguments = launch.command
    try:
        return subprocess.Popen(launch.command, env=launch.environment, close_fds=False)
    except FileNotFoundError:
        raise CommandNotFoundError(f"{name}: command not found.") from None
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise CommandNotRunnableError(f"{name}: {error.strerror}.") from None
    script = shutil.which(name) or name  # It has no #! line.
    return _start(Launch(["/bin/sh", script, *arguments], launch.environment))


def _wait(pid: int) -> int:
    status = os.waitpid(pid, os.WUNTRACED)[1]
    while os.WIFSTOPPED(status):
        # Without a terminal, SIGSTOP is a debugger's, which would not wake us again.
        if os.WSTOPSIG(status) != signal.SIGSTOP or os.isatty(0):
            handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTSTP)  # The shell waits for us, and not for the command.
            signal.signal(signal.SIGTSTP, handler)
            # A shell wakes the whole group, so the command may have stopped again, or ended.
            has_changed, status = os.waitpid(pid, os.WUNTRACED | os.WCONTINUED | os.WNOHANG)
            if not has_changed:
                os.kill(pid, signal.SIGCONT)
            elif not os.WIFCONTINUED(status):
                continue
        status = os.waitpid(pid, os.WUNTRACED)[1]
    return os.waitstatus_to_exitcode(status)


@contextmanager
def _witness() -> Iterator[subprocess.Popen[bytes]]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # It inherits the mask.
    try:
        witness = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with witness:
        try:
            yield witness
        finally:
            witness.kill()


def _was_sent_to_group(number: int, witness: subprocess.Popen[bytes]) -> bool:
    assert witness.stdin and witness.stdout
    with suppress(OSError):
        witness.stdin.write(bytes([number]))
        return any(witness.stdout.read(1))
    return False


def _one_at_a_time(handle: Callable[[int], None]) -> Callable[[int], None]:
    """A handler may interrupt another, and would then read the witness's answer to that one."""
    waiting: list[int] = []

    def in_turn(number: int) -> None:
        is_first = not waiting
        waiting.append(number)
        while is_first and waiting:
            handle(waiting[0])
            del waiting[0]

    return in_turn


def _pass_on(number: int, pid: int, witness: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if not (_was_sent_to_group(number, witness) and os.getpgid(pid) == os.getpgrp()):
            os.kill(pid, number)
