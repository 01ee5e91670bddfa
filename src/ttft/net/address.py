"""Reading the URL that a user gave: bare, with `/v1`, or the full path of an API."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from ttft.apis.api import Api
from ttft.apis.known import APIS
from ttft.errors import InputError
from ttft.servers.hosted import AZURE_API_VERSION, AZURE_DEPLOYMENT
from ttft.servers.known import server_at

API_VERSION = re.compile(r"/v\d+(?:(?:alpha|beta)\d*)?(?=/|$)")
_URL_SAFE = "%/:=&?~+!$,;'@()*[]"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_nearby(host: str) -> bool:
    """On this machine or a private network, as far as its name tells."""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".local", ".lan", ".internal", ".home.arpa"))


@dataclass(frozen=True, slots=True)
class Address:
    scheme: str
    host: str
    port: int
    base_path: str  # What is left of the path without an API's own ending.
    query: str = ""
    user_info: str | None = None
    api: Api | None = None  # Named by the path.
    model: str | None = None  # Some APIs' paths name it.

    @classmethod
    def parse(cls, url: str) -> "Address":
        url = url.strip()
        try:
            parts = urlsplit(url if "://" in url else f"//{url}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            host = ""
        if not re.fullmatch(r"[\w.:%-]+", host) or parts.scheme not in ("", "http", "https"):
            # Not echoed, as a URL may hold a key.
            raise InputError("That is not a URL. Give one such as http://localhost:8080/v1.")
        local = is_loopback(host) or port not in (None, 443)
        scheme = parts.scheme or ("http" if local else "https")
        path, api, model = _split_path(quote(parts.path, _URL_SAFE).rstrip("/"))
        query = quote(parts.query, _URL_SAFE)
        if deployment := AZURE_DEPLOYMENT.search(path):
            model = unquote(deployment[1])
            if server_at(host) and "api-version=" not in query:
                query = "&".join(filter(None, (query, AZURE_API_VERSION)))
        user_info = unquote(parts.netloc.rpartition("@")[0]) or None
        port = port or (443 if scheme == "https" else 80)
        return cls(scheme, host, port, path, query, user_info, api, model)

    @property
    def host_and_port(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        return self.host_and_port.removesuffix(":443" if self.scheme == "https" else ":80")

    @property
    def public_url(self) -> str:
        """Without the query and the password, either of which may be a key."""
        return f"{self.scheme}://{self.authority}{self.base_path}"

    @property
    def is_versioned(self) -> bool:
        return API_VERSION.search(self.base_path) is not None

    def root_path(self, path: str) -> str:
        """A path beside the versioned API, such as `/health`."""
        return self._with_query(API_VERSION.split(self.base_path)[0] + path)

    def api_path(self, api: Api, path: str) -> str:
        if api.version is None:
            return self.root_path(path)
        provider = server_at(self.host)
        if provider and self.base_path in ("", api.version) and provider.base_path(api):
            return self._with_query(provider.base_path(api) + api.version + path)
        names_api = self.api is not None and self.api.version is not None
        is_complete = self.is_versioned or names_api or AZURE_DEPLOYMENT.search(self.base_path)
        return self._with_query(self.base_path + ("" if is_complete else api.version) + path)

    def generation_path(self, api: Api, model: str) -> str:
        path = self.api_path(api, api.path_for(model))
        if api.stream_query is None or api.stream_query in self.query:
            return path
        return path + ("&" if self.query else "?") + api.stream_query

    def _with_query(self, path: str) -> str:
        return f"{path}?{self.query}" if self.query else path


def _split_path(path: str) -> tuple[str, Api | None, str | None]:
    """What stands before an API's own ending, that API, and any model that the ending names."""
    for api in APIS:
        if match := api.find_path(path):
            model = match.groupdict().get("model")
            return path[: match.start()], api, model and unquote(model)
    return (path.removesuffix("/models") if API_VERSION.search(path) else path), None, None
