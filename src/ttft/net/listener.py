"""The port that a server listens on."""

import contextlib
import socket

from ttft.errors import InputError

DRAIN_S = 60.0  # How long a server that was told to stop lets its answers finish.
_KNOCK_S = 1.0


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        reason = (getattr(error, "strerror", None) or "not a host name").partition(" (")[0]
        raise InputError(
            f"Can't listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from None


def free_address(host: str, port: int) -> tuple[str, int]:
    """For a server that opens its own socket: resolves the host and a port of 0, if it is free."""
    with listen(host, port) as probe:
        return probe.getsockname()[0], probe.getsockname()[1]


def is_listening(address: tuple[str, int]) -> bool:
    with contextlib.suppress(OSError), socket.create_connection(address, _KNOCK_S):
        return True
    return False


def url_of(address: tuple[str, int]) -> str:
    host, port = address[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
