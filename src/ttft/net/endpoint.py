"""Everything about how to reach an endpoint: address, key, headers, proxy, trust, time-outs."""

import base64
import ipaddress
import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ttft.apis.api import Api
from ttft.apis.request import Body
from ttft.errors import InputError
from ttft.net.address import Address, is_loopback
from ttft.net.transport import Transport
from ttft.record.scrubbing import redacted, secrets_sent
from ttft.servers.known import server_at
from ttft.servers.server import Server

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_MANAGED_HEADERS = ("content-length", "transfer-encoding", "x-request-id")


@dataclass(frozen=True, slots=True)
class Timeouts:
    connect_s: float = 10.0
    first_token_s: float = 120.0
    stall_s: float = 60.0


@dataclass(frozen=True, slots=True)
class EndpointOptions:
    """What the user said about an endpoint."""

    url: str = field(repr=False)
    api: Api | None = None
    model: str | None = None
    api_key_env: str | None = None
    headers: tuple[str, ...] = field(default=(), repr=False)
    extra_body: Body = field(default_factory=dict, repr=False)
    ca_file: Path | None = None
    timeouts: Timeouts = Timeouts()
    transport: Transport = Transport.HTTP1


class Endpoint:
    def __init__(
        self,
        options: EndpointOptions,
        environ: Mapping[str, str] = os.environ,
        sends_key: bool = True,
    ) -> None:
        self.options = options
        self.address = Address.parse(options.url)
        self.provider = server_at(self.address.host)
        self.proxy = _proxy_for(self.address, environ)
        self.tls = _tls_context(options) if self.address.scheme == "https" else None
        # A proxy forwards plain HTTP/1.1 itself. All else goes through it in a tunnel.
        is_plain = not self.tls and options.transport is Transport.HTTP1
        self.is_forwarded = bool(self.proxy and is_plain)
        self.key = _find_key(options, self.address, self.provider, environ) if sends_key else None
        self._user_headers = dict(map(_parse_header, options.headers))
        self._secrets = self._find_secrets()

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.address.host)

    def headers(self, api: Api | None) -> dict[str, str]:
        headers = {
            "host": self.address.authority,
            "user-agent": "ttft",
            "accept": "*/*",
            # As the vendors' SDKs do, so that a compressor which holds the stream shows itself.
            "accept-encoding": "gzip",
        }
        if api:
            headers.update(api.headers)
        if self.address.user_info:
            headers["authorization"] = basic_authorization(self.address.user_info)
        if self.key:
            headers.update(self._key_headers(self.key, api))
        if self.proxy and self.proxy.user_info and self.is_forwarded:
            headers["proxy-authorization"] = basic_authorization(self.proxy.user_info)
        return headers | self._user_headers

    def _key_headers(self, key: str, api: Api | None) -> dict[str, str]:
        bearer = {"authorization": f"Bearer {key}"}
        if self.provider and self.provider.key_header:
            return {self.provider.key_header: key}
        if api is None or api.key_header is None:
            return bearer
        if api.is_imitated and not self.provider:  # Imitators differ in which header they read.
            return {api.key_header: key} | bearer
        return {api.key_header: key}

    def redact(self, text: str) -> str:
        """Make a server's words safe to store and print: servers echo keys in their errors."""
        return redacted(text, self._secrets)

    def _find_secrets(self) -> list[str]:
        secrets = secrets_sent(self._user_headers, self.address.query, self.options.extra_body)
        secrets.append(self.key or "")
        for address in (self.address, self.proxy):
            if address and address.user_info:
                encoded = basic_authorization(address.user_info).removeprefix("Basic ")
                secrets += [address.user_info.rpartition(":")[2], encoded]
        return secrets


def basic_authorization(user_info: str) -> str:
    return "Basic " + base64.b64encode(user_info.encode()).decode()


def _find_key(
    options: EndpointOptions,
    address: Address,
    provider: Server | None,
    environ: Mapping[str, str],
) -> str | None:
    """A provider's variable is read only for that provider's host, and only over HTTPS."""
    if options.api_key_env and not environ.get(options.api_key_env):
        # Not echoed, as this is where a key gets pasted by mistake.
        raise InputError("--api-key-env takes the name of an environment variable that is set.")
    names = [options.api_key_env] if options.api_key_env else ["TTFT_API_KEY"]
    if provider and address.scheme == "https":
        names += provider.key_variables
    for name in names:
        if key := environ.get(name, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise InputError(f"{name} holds a character that a header can't carry.")
            return key
    return None


def _parse_header(text: str) -> tuple[str, str]:
    name, colon, value = (part.strip() for part in text.partition(":"))
    if not colon or not _HEADER_NAME.fullmatch(name) or not value.isprintable():
        raise InputError("--header takes one line of the form 'Name: value'.")
    if name.lower() in _MANAGED_HEADERS:
        raise InputError(f"--header can't set {name}: ttft sets it for each request.")
    return name.lower(), value


def _tls_context(options: EndpointOptions) -> ssl.SSLContext:
    ca_file = options.ca_file
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        reason = (
            "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        )
        raise InputError(f"Can't use {ca_file} as --ca-file: {reason}.") from None
    if ca_file is None and not context.cert_store_stats()["x509_ca"]:
        import certifi  # Python from python.org has no system certificates on macOS.

        context.load_verify_locations(certifi.where())
    context.set_alpn_protocols(["h2" if options.transport is Transport.HTTP2 else "http/1.1"])
    return context


def _proxy_for(address: Address, environ: Mapping[str, str]) -> Address | None:
    def setting(name: str) -> str:
        return environ.get(name) or environ.get(name.upper()) or ""

    variable = f"{address.scheme}_proxy"
    if not setting(variable):
        variable = "all_proxy"
    url = setting(variable)
    local_server = address.scheme == "http" and is_loopback(address.host)
    if not url or local_server or _is_exempt(address, setting("no_proxy")):
        return None
    try:
        proxy = Address.parse(url if "://" in url else f"http://{url}")
        if proxy.scheme == "http":
            return proxy
    except InputError:
        pass
    raise InputError(
        f"{variable.upper()} must be of the form http://[user:password@]host:port. "
        "To go direct, name this host in NO_PROXY."
    )


def _is_exempt(address: Address, no_proxy: str) -> bool:
    """As curl reads it: `*`, a domain and all under it, host:port, or a network."""
    for entry in no_proxy.lower().replace(",", " ").split():
        domain = entry.lstrip("*.")
        names = (address.host, address.host_and_port)
        if entry == "*" or any(name == domain or name.endswith(f".{domain}") for name in names):
            return True
        try:
            if ipaddress.ip_address(address.host) in ipaddress.ip_network(entry, strict=False):
                return True
        except ValueError:
            continue
    return False
