"""A connection that carries one request at a time, by whichever protocol.

HTTP/2 could carry several, but the kernel's receive times would then not belong to any one.
"""

import asyncio
from abc import ABC, abstractmethod
from typing import NamedTuple

from ttft.net.connection import Connection
from ttft.net.exchange import Exchange


class Outgoing(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    body: bytes


class Channel(ABC):
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        connection.receiver = self
        self.received_bytes = 0  # Since the request began.
        self.is_reusable = False
        self.has_streamed = False  # It has carried an answer.
        self._exchange: Exchange | None = None
        self._at_ns = 0
        # Resolves, to None or a complaint, once the protocol's own opening is over.
        self.opened: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

    @property
    def is_open(self) -> bool:
        return self.connection.is_open

    def begin(self, request: Outgoing, exchange: Exchange) -> None:
        self._exchange, self._at_ns = exchange, exchange.started_ns
        self.received_bytes, self.is_reusable = 0, False
        if self.connection.is_open:
            self._send(request)
        else:
            exchange.on_cut(reset=False)

    def end(self) -> None:
        self._exchange = None
        if not self.is_reusable or self.connection.is_sending:
            self.close()

    def close(self) -> None:
        self.connection.close()

    def on_sent(self, at_ns: int) -> None:
        if (exchange := self._exchange) and not exchange.status:
            exchange.sent_ns = max(at_ns, exchange.started_ns)

    def on_bytes(self, data: bytes, at_ns: int) -> None:
        if at_ns > self._at_ns:  # A step of the wall clock must not turn time back.
            self._at_ns = at_ns
        self.received_bytes += len(data)
        self._receive(data)

    def on_closed(self, reset: bool) -> None:
        self._settle_opening("it closed the connection")
        if self._exchange:
            self._exchange.on_cut(reset)

    def _settle_opening(self, complaint: str | None) -> None:
        if not self.opened.done():
            self.opened.set_result(complaint)

    @abstractmethod
    def _send(self, request: Outgoing) -> None: ...

    @abstractmethod
    def _receive(self, data: bytes) -> None: ...
