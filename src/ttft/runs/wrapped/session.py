"""From a command to how it ended, and what passed through the proxy meanwhile."""

import ipaddress
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace

from ttft.net.listener import listen, url_of
from ttft.runs.wrapped.foreground import run_in_foreground
from ttft.runs.wrapped.keeper import ProxyKeeper
from ttft.runs.wrapped.messages import ProxyJob
from ttft.runs.wrapped.wiring import Wiring
from ttft.units import counted


@dataclass(frozen=True)
class WrappedRun:
    status: int  # Negative for death by a signal.
    lines: list[bytes]  # The latest records and side calls.
    is_partial: bool  # There were earlier ones.
    warnings: list[str]


def run_behind_proxy(
    wiring: Wiring, job: ProxyJob, on_ready: Callable[[str, list[str]], None]
) -> WrappedRun:
    """`on_ready` is given the proxy's URL and its warnings, just before the command starts."""
    with listen(job.settings.host, job.settings.port) as listener:
        settings = replace(job.settings, port=listener.getsockname()[1])
        keeper = ProxyKeeper(replace(job, settings=settings), listener)
        try:
            keeper.start()
            proxy_url = _local_url(listener)
            on_ready(proxy_url, [*keeper.take_notices(), *wiring.notices()])
            status = run_in_foreground(wiring.launch(proxy_url))
            keeper.stop()
        finally:
            keeper.kill()
    warnings = keeper.take_notices()
    if keeper.restarts:
        warnings.append(
            f"The proxy died, and was started again ({counted(keeper.restarts, 'time')}). "
            "Requests that were in flight failed, and have no record."
        )
    return WrappedRun(status, list(keeper.lines), keeper.has_forgotten, warnings)


def _local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if listener.family == socket.AF_INET6 else "127.0.0.1"
    return url_of((host, port))
