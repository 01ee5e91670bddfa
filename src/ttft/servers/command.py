"""A server's command line, as something to read settings from and to change."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ttft.record.scrubbing import is_secret, without_url_secrets

_FLAG = re.compile(r"--?[A-Za-z].*", re.DOTALL)  # A negative number is a value.
_HIDDEN = "REDACTED"


class Option(NamedTuple):
    """The flags that set one thing. One that is not listed has one name, and takes a value."""

    names: tuple[str, ...]
    is_switch: bool = False
    variable: str = ""  # It is read where no flag is given.
    default: tuple[str, ...] = ()  # The words that ask for what the server does anyway.


class _Given(NamedTuple):
    name: str
    value: str | None
    start: int
    end: int


@dataclass(frozen=True)
class ServerCommand:
    program: tuple[str, ...]  # With any launcher before it, such as taskset.
    arguments: tuple[str, ...]
    variables: Mapping[str, str]  # The server's own, whether they were inherited or given.
    options: Sequence[Option] = field(default=(), compare=False)

    def __hash__(self) -> int:
        return hash((self.program, self.arguments, frozenset(self.variables.items())))

    @property
    def words(self) -> list[str]:
        return [*self.program, *self.arguments]

    def has(self, flag: str) -> bool:
        """By this very name, as another of its option's may mean the opposite."""
        given = self._given(flag)
        return bool(given) and given[-1].name == flag

    def value(self, flag: str) -> str | None:
        given = self._given(flag)
        return given[-1].value if given else self.variables.get(self._option(flag).variable)

    def number(self, flag: str) -> int | None:
        value = self.value(flag) or ""
        return int(value) if re.fullmatch(r"-?\d{1,12}", value) else None

    def without(self, *flags: str) -> "ServerCommand":
        places = {n for flag in flags for g in self._given(flag) for n in range(g.start, g.end)}
        kept = (word for n, word in enumerate(self.arguments) if n not in places)
        return replace(self, arguments=tuple(kept))

    def with_flags(self, words: Sequence[str]) -> "ServerCommand":
        """Each takes the place of any other that sets the same thing."""
        command = self
        for added in replace(self, arguments=tuple(words))._flags():
            own, option = tuple(words[added.start : added.end]), self._option(added.name)
            is_same = bool(added.value) and command.value(added.name) == added.value
            if is_same or (added.value is None and command.has(added.name)):
                continue
            command = command.without(added.name)
            if own != option.default or option.variable in self.variables:
                command = replace(command, arguments=(*command.arguments, *own))
        return command

    def with_variables(self, variables: Mapping[str, str]) -> "ServerCommand":
        return replace(self, variables={**self.variables, **variables})

    def differences(self, earlier: "ServerCommand") -> tuple[list[str], list[str]]:
        """The words that it adds, and those that it drops with nothing in their place."""
        old, new = (
            {self._option(g.name): list(each.arguments[g.start : g.end]) for g in each._flags()}
            for each in (earlier, self)
        )
        added = [word for key, words in new.items() if old.get(key) != words for word in words]
        return added, [word for key, words in old.items() if key not in new for word in words]

    def secrets(self) -> list[str]:
        named = [(each.name, each.value or "") for each in self._flags()]
        return [v for name, v in [*named, *self.variables.items()] if v and _is_key(name, v)]

    def shown(self) -> "ServerCommand":
        """Without any key, so that it may be printed or stored."""
        arguments = list(map(without_url_secrets, self.arguments))
        for each in self._flags():
            if each.value and _is_key(each.name, each.value):
                is_joined = each.end - each.start == 1
                arguments[each.end - 1] = f"{each.name}={_HIDDEN}" if is_joined else _HIDDEN
        variables = {k: _HIDDEN if _is_key(k, v) else v for k, v in self.variables.items()}
        return replace(self, arguments=tuple(arguments), variables=variables)

    def line(self) -> str:
        """To be pasted into a shell."""
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*settings, shlex.join(self.words)])

    def _option(self, flag: str) -> Option:
        return next((each for each in self.options if flag in each.names), Option((flag,)))

    def _given(self, flag: str) -> list[_Given]:
        names = self._option(flag).names
        return [each for each in self._flags() if each.name in names]

    def _flags(self) -> Iterator[_Given]:
        for at, word in enumerate(self.arguments):
            if not _FLAG.fullmatch(word):
                continue
            name, is_joined, value = word.partition("=")
            name = name.replace("_", "-")  # All these servers take either.
            following = self.arguments[at + 1 : at + 2]
            if is_joined:
                yield _Given(name, value, at, at + 1)
            elif following and not (_FLAG.fullmatch(following[0]) or self._option(name).is_switch):
                yield _Given(name, following[0], at, at + 2)
            else:
                yield _Given(name, None, at, at + 1)


def _is_key(name: str, value: str) -> bool:
    return is_secret(name, value) and not value.isdigit() and not name.lower().endswith("file")
