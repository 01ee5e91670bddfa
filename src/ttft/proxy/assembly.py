"""From settings to a proxy that has its port and its file, and is ready to serve."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

from ttft.errors import InputError
from ttft.net.address import is_loopback
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.net.listener import listen
from ttft.net.open_files import raise_open_file_limit
from ttft.proxy.dispatch import Dispatch
from ttft.proxy.server import Proxy
from ttft.proxy.settings import ProxySettings
from ttft.proxy.upstream import Upstream
from ttft.record.outbox import Rotation, file_outbox
from ttft.record.record import Line


@contextlib.contextmanager
def open_proxy(
    settings: ProxySettings,
    out: Path,
    rotation: Rotation,
    say: Callable[[str], None],
    warn: Callable[[str], None],
    inherited: socket.socket | None = None,
    on_line: Callable[[Line], None] = lambda line: None,
) -> Iterator[Proxy]:
    """It listens on the `inherited` socket, if given. `on_line` sees all that is recorded."""
    _check_settings(settings)
    dispatch = dispatch_for(settings, say)
    _check_upstreams(dispatch)
    raise_open_file_limit()
    with (
        inherited or listen(settings.host, settings.port) as listener,
        file_outbox(out, warn, rotation) as outbox,
    ):

        def write(line: Line) -> None:
            outbox.put(line)
            on_line(line)

        proxy = Proxy(dispatch, listener, write, count_dropped=lambda: outbox.dropped, say=say)
        if not proxy.is_on_loopback:
            warn(f"Anyone who can reach {proxy.url} can reach the upstreams.")
            if not settings.page_key:
                warn("The page and the metrics are off until there is a --page-key.")
        yield proxy


def dispatch_for(settings: ProxySettings, say: Callable[[str], None]) -> Dispatch:
    def endpoint(url: str, key_env: str | None = None) -> Endpoint:
        options = EndpointOptions(url, api_key_env=key_env, ca_file=settings.ca_file)
        return Endpoint(options, sends_key=key_env is not None)

    replicas = [Upstream(endpoint(url), is_fallback=False, say=say) for url in settings.urls]
    fallback = None
    if settings.fallback_url:
        last_resort = endpoint(settings.fallback_url, settings.fallback_key_env)
        fallback = Upstream(last_resort, is_fallback=True, say=say)
    return Dispatch(replicas, fallback, settings)


def _check_settings(settings: ProxySettings) -> None:
    if (settings.fallback_key_env or settings.fallback_model) and not settings.fallback_url:
        raise InputError("--fallback-key-env and --fallback-model need --fallback.")
    if settings.fallback_key_env and not os.environ.get(settings.fallback_key_env):
        raise InputError("--fallback-key-env takes the name of a variable that is set.")
    if settings.warms_paid and not settings.mends:
        raise InputError("--warm-paid needs --mend.")
    if settings.hedge_share and not settings.deadline_ms:
        raise InputError("--hedge needs --first-token-deadline.")
    has_second_try = len(settings.urls) > 1 or settings.fallback_url or settings.hedge_share
    if settings.deadline_ms and not has_second_try:
        raise InputError("--first-token-deadline needs a second upstream, --fallback or --hedge.")


def _check_upstreams(dispatch: Dispatch) -> None:
    replicas = [each.endpoint for each in dispatch.replicas]
    if len({each.address for each in replicas}) < len(replicas):
        raise InputError("An upstream is given twice.")
    if len({each.provider for each in replicas}) > 1:
        raise InputError(
            "Replicas all get the client's credentials, and these are not one provider's. "
            "Give the other with --fallback."
        )
    host, port = dispatch.settings.host, dispatch.settings.port
    for address in (each.endpoint.address for each in dispatch.upstreams):
        if address.port == port and (address.host == host or is_loopback(address.host)):
            raise InputError("An upstream is the proxy's own address. Choose another --port.")
