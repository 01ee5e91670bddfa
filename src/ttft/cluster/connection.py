"""Joining a Ray cluster, or starting one on loopback."""

import contextlib
import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ttft.errors import InputError, TtftError

LOCAL = "local"
_CONNECT_S = 5.0
_MAX_REASON_CHARS = 300
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",
}


@contextlib.contextmanager
def connected(address: str, local_cpus: int) -> Iterator[None]:
    """Ray reads its settings when it is first imported, so import it only inside this."""
    os.environ.update(_QUIET)
    with contextlib.ExitStack() as stack:
        # Ray tells of a dead worker on standard output, which is for results. We say it ourselves.
        nowhere = stack.enter_context(Path(os.devnull).open("w"))
        stack.enter_context(contextlib.redirect_stdout(nowhere))
        if address == LOCAL:
            # The folder holds sockets, whose paths must be short.
            short = "/tmp" if sys.platform != "win32" else None
            scratch = tempfile.TemporaryDirectory("", "ttft", short, ignore_cleanup_errors=True)
            _start(Path(stack.enter_context(scratch)), local_cpus)
        else:
            _join(address)
        import ray

        stack.callback(ray.shutdown)
        yield


def _start(folder: Path, cpus: int) -> None:
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this keeps Ray to loopback.
        RAY_AUTH_MODE="token",  # Otherwise any user of this machine could run code as this one.
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_TMPDIR=str(folder),
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
        RAY_worker_niceness="0",
    )
    # Even with usage reporting off, Ray asks three clouds' metadata addresses where it runs,
    # unless its home has this file.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    homes = {name: os.environ.pop(name, None) for name in ("HOME", "USERPROFILE")}
    os.environ.update(dict.fromkeys(homes, str(folder)))
    try:
        _init(address=LOCAL, num_cpus=cpus, include_dashboard=False)
    except Exception as error:
        raise TtftError(f"Ray did not start: {reason_of(error)}") from None
    finally:
        for name, home in homes.items():
            if home is None:
                del os.environ[name]
            else:
                os.environ[name] = home


def _join(address: str) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto":
        if "/" in address or not host or not port.isdecimal():
            raise InputError(
                "--ray takes the HOST:PORT that `ray start --head` printed, `auto` or `local`."
            )
        try:  # Ray itself would go on trying for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
        except (OSError, UnicodeError, OverflowError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"No Ray cluster answers at {address}: {reason}.") from None
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", str(round(_CONNECT_S)))
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "2")
    try:
        _init(address=address)
    except Exception as error:
        raise InputError(
            f"Can't join Ray at {address}: {reason_of(error)} ttft must run on one of the "
            "cluster's machines, with the same versions of Ray and Python."
        ) from None


def _init(**options: Any) -> None:
    import ray

    # Ray would keep our command line, with any key in it, in its list of jobs. It has no option
    # for that, so its version is bounded, and a test reads the list.
    internals = getattr(ray._private, "utils", None)
    if internals is None or not hasattr(internals, "get_entrypoint_name"):
        raise TtftError(f"ttft can't keep keys out of the job list of Ray {ray.__version__}.")
    internals.get_entrypoint_name = lambda: "ttft"
    ray.init(logging_level=logging.CRITICAL, log_to_driver=False, **options)


def reason_of(error: BaseException) -> str:
    """Ray's messages hold whole tracebacks, whose last line tells most."""
    from ray.exceptions import RayActorError

    lines = str(getattr(error, "cause", None) or error).strip().splitlines() or [repr(error)]
    has_traceback = any("Traceback" in line or 'File "' in line for line in lines)
    if isinstance(error, RayActorError) and not has_traceback:
        return "Its process died, or can't be reached."
    reason = (lines[-1] if has_traceback else lines[0]).strip()
    if reason.endswith(":") and not has_traceback:  # It goes on, as a list of versions does.
        reason = " ".join(" ".join(lines).split())
    return reason.rstrip(".")[:_MAX_REASON_CHARS] + "."
