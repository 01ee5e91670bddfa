"""Reading the URL that a user gave: bare, with `/v1`, or the full path of an API."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from ttft.apis.api import GEMINI_PATH, PATH_ENDINGS, Api
from ttft.errors import InputError

API_VERSION = re.compile(r"/v\d+(?:(?:alpha|beta)\d*)?(?=/|$)")
_URL_SAFE = "%/:=&?~+!$,;'@()*[]"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True, slots=True)
class Address:
    scheme: str
    host: str
    port: int
    base_path: str  # What is left of the path without an API's own ending.
    query: str = ""
    user_info: str | None = None
    api: Api | None = None  # Named by the path.
    model: str | None = None  # Gemini's path names it.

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
        path, api, model = quote(parts.path, _URL_SAFE).rstrip("/"), None, None
        if gemini := GEMINI_PATH.search(path):
            path, api, model = path[: gemini.start()], Api.GEMINI, unquote(gemini[1])
        elif api := next(
            (api for api, ending in PATH_ENDINGS.items() if path.endswith(ending)), None
        ):
            path = path.removesuffix(PATH_ENDINGS[api])
        elif API_VERSION.search(path):
            path = path.removesuffix("/models")
        user_info = unquote(parts.netloc.rpartition("@")[0]) or None
        port = port or (443 if scheme == "https" else 80)
        return cls(scheme, host, port, path, quote(parts.query, _URL_SAFE), user_info, api, model)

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

    def versioned_path(self, path: str, version: str = "/v1") -> str:
        complete = self.is_versioned or self.api not in (None, Api.OLLAMA)
        return self._with_query(self.base_path + ("" if complete else version) + path)

    def generation_path(self, api: Api, model: str) -> str:
        if api is Api.OLLAMA:
            return self.root_path(PATH_ENDINGS[api])
        if api is not Api.GEMINI:
            return self.versioned_path(PATH_ENDINGS[api])
        name = quote(model.removeprefix("models/"), safe="")
        path = self.versioned_path(f"/models/{name}:streamGenerateContent", "/v1beta")
        return path if "alt=sse" in self.query else path + ("&" if self.query else "?") + "alt=sse"

    def _with_query(self, path: str) -> str:
        return f"{path}?{self.query}" if self.query else path
