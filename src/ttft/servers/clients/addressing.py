"""Where a client takes its server's address from, and how it is given another."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Invocation:
    """A client as it is about to be started."""

    arguments: Sequence[str]  # Those after the program's name.
    environment: Mapping[str, str]
    home: str
    folders: Sequence[str]  # From the repository's root down to the working folder.
    read: Callable[[str], str]  # A file's text, or none if it can't be read.

    def flag_values(self, *names: str) -> Iterator[tuple[int, str]]:
        """Each value of a flag, with the place of the argument that follows it."""
        for place, argument in enumerate(self.arguments[: self.flags_end], 1):
            name, equals, value = argument.partition("=")
            if name in names and equals:
                yield place, value
            elif name in names and place < self.flags_end:
                yield place + 1, self.arguments[place]

    def flag(self, *names: str) -> str | None:
        values = [value for _, value in self.flag_values(*names)]
        return values[-1] if values else None

    @property
    def flags_end(self) -> int:
        return self.arguments.index("--") if "--" in self.arguments else len(self.arguments)

    def with_arguments(self, place: int, added: Sequence[str]) -> list[str]:
        return [*self.arguments[:place], *added, *self.arguments[place:]]


@dataclass(frozen=True)
class AddressSetting:
    name: str  # As the client knows it.
    url: str | None  # None if the user has not set it.
    version: str = "/v1"  # What the client expects at the end of the URL.


@dataclass(frozen=True)
class Redirection:
    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)  # Added to the user's.


@dataclass(frozen=True)
class Addressing:
    """For a client whose own settings outrank the SDKs' variables."""

    settings: Callable[[Invocation], list[AddressSetting]]  # The one in use comes first.
    # It is given a new URL for some of those names, and the host that is behind them.
    redirect: Callable[[Invocation, Mapping[str, str], str], Redirection]
