"""Which server to stand before, and which of a command's settings to point at the proxy.

An SDK sends its key wherever its base URL points. So a setting is moved only if it already names
the upstream, or if the user has named the upstream for it.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.errors import InputError
from ttft.net.address import API_VERSION, Address
from ttft.servers.clients import client_of_command
from ttft.servers.clients.addressing import AddressSetting, Invocation
from ttft.servers.clients.variables import URL_VARIABLES, UrlVariable, setting_of
from ttft.servers.known import server_at

_NAMES_OF_LOCALHOST = ("localhost", "127.0.0.1", "::1")
_MAX_CONFIG_BYTES = 1 << 20


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str]


class Wiring:
    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], given_urls: Sequence[str]
    ) -> None:
        self.client, first_argument = client_of_command(command)
        self._addressing = self.client.addressing if self.client else None
        self._program, self._environment = command[:first_argument], environment
        self._invocation = _invocation(command[first_argument:], environment)
        self._own = self._addressing.settings(self._invocation) if self._addressing else []
        outranking = {each.name: each for each in self._own}  # As from a .env file.
        self._variables = {
            each: outranking.get(each.name) or setting_of(each, environment)
            for each in URL_VARIABLES
        }
        named = [each for each in (*self._own, *self._variables.values()) if each.url]

        self._is_given = bool(given_urls)
        self.urls = list(given_urls) or [_first_url(named)]
        self.upstreams = list(map(Address.parse, self.urls))
        self._is_in_settings = any(map(self._names_upstream, named))

    def launch(self, proxy_url: str) -> Launch:
        environment = dict(self._environment) | _past_http_proxies(self._environment, proxy_url)
        for variable, setting in self._variables.items():
            if self._moves(variable):
                environment[variable.name] = self._url_for(setting, proxy_url)
        arguments = self._invocation.arguments
        if self._addressing and (moved := self._moved_own()):
            urls = {each.name: self._url_for(each, proxy_url) for each in moved}
            redirection = self._addressing.redirect(self._invocation, urls, self.upstreams[0].host)
            arguments = redirection.arguments
            environment |= redirection.environment
        return Launch([*self._program, *arguments], environment)

    def notices(self) -> list[str]:
        """What will not pass through the proxy, though the user may expect it to."""
        notices = []
        for variable, setting in self._variables.items():
            if self._moves(variable):
                continue
            if setting.url:
                notices.append(f"{variable.name} names another server, and is left as it is.")
            elif self._is_given and self._has_foreign_key(variable):
                notices.append(
                    f"The {variable.sdk} SDK goes direct: its key is not the upstream's."
                )
        return list(dict.fromkeys(notices))

    def _moves(self, variable: UrlVariable) -> bool:
        if self._variables[variable].url:
            deciding = [self._variables[variable]]
        else:  # It goes where the other variable of its SDK does.
            deciding = [s for v, s in self._variables.items() if v.sdk == variable.sdk and s.url]
        if any(map(self._names_upstream, deciding)):
            return True
        if deciding and self._is_in_settings:  # The user has chosen among several servers.
            return False
        return self._is_given and not self._has_foreign_key(variable)

    def _has_foreign_key(self, variable: UrlVariable) -> bool:
        """Whether the upstream is a provider for which the user holds another key than this."""
        provider = server_at(self.upstreams[0].host)
        own_keys = self._values(provider.key_variables) if provider else set()
        keys = self._values(variable.key_variables)
        return bool(own_keys and keys) and own_keys.isdisjoint(keys)

    def _values(self, names: Sequence[str]) -> set[str]:
        return {value for name in names if (value := self._environment.get(name))}

    def _moved_own(self) -> list[AddressSetting]:
        variables = {each.name: each for each in URL_VARIABLES}
        others = [each for each in self._own if each.name not in variables]
        moved = list(filter(self._names_upstream, others))
        if self._is_given and not moved:
            moved = others[:1]
        return moved + [
            s for s in self._own if s.name in variables and self._moves(variables[s.name])
        ]

    def _names_upstream(self, setting: AddressSetting) -> bool:
        with suppress(InputError):
            return _service(Address.parse(setting.url or "")) in map(_service, self.upstreams)
        return False

    def _url_for(self, setting: AddressSetting, proxy_url: str) -> str:
        if len({each.base_path for each in self.upstreams}) > 1:
            return proxy_url + setting.version  # The proxy puts each replica's own path first.
        if setting.url and self._names_upstream(setting):
            return proxy_url + Address.parse(setting.url).base_path
        if setting.version == OPENAI_CHAT.version:  # Its imitators have paths of their own.
            return proxy_url + replace(self.upstreams[0], query="").api_path(OPENAI_CHAT, "")
        return proxy_url + setting.version


def _first_url(named: Sequence[AddressSetting]) -> str:
    if not (named and (url := named[0].url)):
        raise InputError(
            "Name the model server with --upstream, as in `ttft run --upstream localhost:11434 -- "
            f"aider`. None of {', '.join(each.name for each in URL_VARIABLES)} is set."
        )
    try:
        Address.parse(url)
    except InputError:
        raise InputError(f"{named[0].name} is not a URL. Correct it, or give --upstream.") from None
    return url


def _service(address: Address) -> tuple[str, str, int, str]:
    """A gateway may keep several providers under one host, each with its own path."""
    host = "localhost" if address.host in _NAMES_OF_LOCALHOST else address.host
    return address.scheme, host, address.port, API_VERSION.split(address.base_path)[0]


def _past_http_proxies(environment: Mapping[str, str], proxy_url: str) -> dict[str, str]:
    """Programs differ in which of the two spellings they read first."""
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
    if exempt.strip() == "*":
        return {}
    host = urlsplit(proxy_url).hostname
    return {
        name: ",".join(filter(None, (environment.get(name) or exempt, host)))
        for name in ("no_proxy", "NO_PROXY")
    }


def _invocation(arguments: Sequence[str], environment: Mapping[str, str]) -> Invocation:
    folders = []
    with suppress(OSError):  # The working folder may be gone.
        for folder in (Path.cwd(), *Path.cwd().parents):
            folders.append(str(folder))
            if (folder / ".git").exists():
                break
    home = environment.get("HOME") or os.path.expanduser("~")  # noqa: PTH111  Path's may raise.
    return Invocation(arguments, environment, home, folders[::-1], _read_config)


def _read_config(name: str) -> str:
    with suppress(OSError, ValueError):
        path = Path(name)
        if path.is_file() and path.stat().st_size <= _MAX_CONFIG_BYTES:
            return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""
