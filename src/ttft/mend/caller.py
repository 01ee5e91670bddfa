"""Whose request it is. Mends pass nothing from one caller to another."""

from collections.abc import Iterable

import msgspec

from ttft.record.scrubbing import may_tell_caller


def caller_of(target: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """It holds credentials, in the URL's query too, so only a digest may be kept."""
    named = sorted(
        (name.lower(), value) for name, value in headers if may_tell_caller(name.decode("latin-1"))
    )
    return msgspec.msgpack.encode([target, named])
