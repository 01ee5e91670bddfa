"""What a running proxy hands over for its page to be drawn."""

from typing import NamedTuple


class UpstreamState(NamedTuple):
    name: str
    kind: str | None
    is_fallback: bool
    is_up: bool
    in_flight: int
    prefilling: int


class ProxyState(NamedTuple):
    recent_records: list[bytes]
    upstreams: list[UpstreamState]
    waiting: int
    requests: int
    second_tries: int
    duplicated_tokens: int
    unread_notice: str | None = None
