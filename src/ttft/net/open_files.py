"""The limit on open files, of which each stream takes one."""

import contextlib
import sys

_RESERVED_FILES = 32
_WANTED_FILES = (1 << 20, 1 << 16, 10_240)  # macOS refuses what its hard limit allows.


def raise_open_file_limit() -> int | None:
    """Returns how many streams a process can then hold, where there is a limit."""
    if sys.platform == "win32":
        return 512 - _RESERVED_FILES  # What select() can watch.
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_FILES:
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
    return None if soft == resource.RLIM_INFINITY else soft - _RESERVED_FILES
