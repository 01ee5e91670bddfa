"""Which names a client may call the proxy by."""

import ipaddress
import socket
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from ttft.net.address import Address, is_loopback
from ttft.proxy.messages import Incoming, Reply, error_reply

_PRIVATE_ENDINGS = (".localhost", ".local", ".internal")  # No public DNS serves these.


class Site(NamedTuple):
    host: str
    port: int | None


def site_of(url: str) -> Site:
    """A URL that can't be read has an empty host."""
    try:
        parts = urlsplit(url)
        default_port = 443 if parts.scheme == "https" else 80
        return Site((parts.hostname or "").removesuffix("."), parts.port or default_port)
    except ValueError:
        return Site("", None)


class HostCheck:
    """A web page can point its own name at loopback, but its requests then bear that name.

    The upstream sees only its own name as the Host, so the proxy must check in its place.
    """

    def __init__(
        self, listening: Site, upstreams: Sequence[Address], allowed_hosts: Sequence[str]
    ) -> None:
        self._port = listening.port
        self._takes_any = not is_loopback(listening.host) or "*" in allowed_hosts
        self._upstreams = {Site(each.host, each.port) for each in upstreams}
        own_names = [socket.gethostname(), *allowed_hosts]
        self._own_names = {site_of(f"//{name}").host for name in own_names} - {""}
        self._last_accepted = b""  # Nearly every request bears the same.

    def refusal(self, request: Incoming) -> Reply | None:
        if not request.target.startswith(b"/") or (
            request.origin and not self._is_served(site_of(request.origin.decode("latin-1")))
        ):
            return error_reply(400, "This is no forward proxy. Use its URL as the API's base URL.")
        host = request.named.get(b"host", b"")
        if self._takes_any or request.origin or host in (self._last_accepted, b""):
            return None
        if self._is_beyond_rebinding(site_of(f"//{host.decode('latin-1')}").host):
            self._last_accepted = host
            return None
        return error_reply(403, "The proxy does not answer to that Host. Give --allow-host NAME.")

    def _is_served(self, site: Site) -> bool:
        is_own = site.host in self._own_names or is_loopback(site.host)
        return site in self._upstreams or (site.port == self._port and (is_own or self._takes_any))

    def _is_beyond_rebinding(self, name: str) -> bool:
        if name in self._own_names or any(name == each.host for each in self._upstreams):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return bool(name) and ("." not in name or name.endswith(_PRIVATE_ENDINGS))
        return True
