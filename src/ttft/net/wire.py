"""HTTP/1.1 as bytes, for the timing client and the proxy alike. No I/O."""

from abc import ABC, abstractmethod
from http import HTTPStatus

import httptools

Headers = list[tuple[bytes, bytes]]

LAST_CHUNK = b"0\r\n\r\n"
_MAX_RESPONSE_HEAD_BYTES = 1 << 17
_FIRST_FINAL_STATUS = 200  # Those below are interim, such as 103.


def encode_head(first_line: bytes, headers: Headers) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"\r\n"])


def encode_request_head(method: str, target: str, headers: dict[str, str]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode()


def as_chunks(parts: list[bytes]) -> bytes:
    return b"".join([b"%x\r\n%b\r\n" % (len(part), part) for part in parts if part])


def by_name(headers: Headers) -> dict[str, str]:
    return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in headers}


class ResponseReader(ABC):
    """Parses one response. After a 101 that was asked for, all that follows is its body."""

    def __init__(self, asks_for_head_only: bool = False, asks_to_upgrade: bool = False) -> None:
        self.status = 0
        self.reason = b""
        self.headers: Headers = []
        self.trailers: Headers = []
        self.named: dict[str, str] = {}
        self.received_bytes = 0
        self.is_complete = False
        self.keeps_alive = False
        self._asks_for_head_only = asks_for_head_only
        self._asks_to_upgrade = asks_to_upgrade
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    @abstractmethod
    def on_head(self) -> None: ...

    @abstractmethod
    def on_body(self, part: bytes) -> None: ...

    @property
    def ends_by_closing(self) -> bool:
        is_framed = "content-length" in self.named or "transfer-encoding" in self.named
        return bool(self.status) and not is_framed

    def feed(self, data: bytes) -> bool:
        """Returns False if the answer is not HTTP."""
        self.received_bytes += len(data)
        try:
            if self._parser:
                self._parser.feed_data(data)
            else:
                self.on_body(data)
        except httptools.HttpParserUpgrade as upgrade:
            if not self.status:
                return False
            self._parser = None
            self.on_body(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.keeps_alive = False
            return self.is_complete
        return self.status != 0 or self.received_bytes <= _MAX_RESPONSE_HEAD_BYTES

    def release(self) -> None:
        """Breaks a cycle, so that memory is freed without the collector."""
        self._parser = None

    # httptools calls the rest, and `on_body`, from within `feed`.

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise ValueError("Nobody asked for a second answer.")
        self.reason, self.headers = b"", []

    def on_status(self, reason: bytes) -> None:
        self.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        (self.trailers if self.status else self.headers).append((name, value))

    def on_headers_complete(self) -> None:
        assert self._parser
        status = self._parser.get_status_code()
        is_upgrade = self._asks_to_upgrade and status == HTTPStatus.SWITCHING_PROTOCOLS
        if status >= _FIRST_FINAL_STATUS or is_upgrade:
            self.status, self.named = status, by_name(self.headers)
            self.on_head()
            if self._asks_for_head_only:
                self.on_message_complete()

    def on_message_complete(self) -> None:
        assert self._parser
        if self.status >= _FIRST_FINAL_STATUS:
            self.is_complete, self.keeps_alive = True, self._parser.should_keep_alive()
