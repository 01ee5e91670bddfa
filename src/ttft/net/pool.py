"""Idle connections, kept for the next request."""

from typing import Generic, Protocol, TypeVar

# A reused connection that dies this soon, in silence, was closed while idle.
STALE_WITHIN_NS = 500_000_000


class Closable(Protocol):
    @property
    def is_open(self) -> bool: ...
    def close(self) -> None: ...


Idle = TypeVar("Idle", bound=Closable)


class Pool(Generic[Idle]):
    """The newest is used first, as it is the least likely to have been closed."""

    def __init__(self, at_most: int | None = None) -> None:
        self._at_most = at_most
        self._idle: list[Idle] = []

    def __len__(self) -> int:
        return len(self._idle)

    def take(self) -> Idle | None:
        while self._idle:
            if (connection := self._idle.pop()).is_open:
                return connection
        return None

    def keep(self, connection: Idle) -> None:
        self._idle.append(connection)
        if self._at_most and len(self._idle) > self._at_most:
            self._idle.pop(0).close()

    def still_open(self) -> list[Idle]:
        self._idle = [connection for connection in self._idle if connection.is_open]
        return self._idle

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
