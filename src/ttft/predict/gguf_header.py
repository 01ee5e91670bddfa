"""The settings at the head of a GGUF file. The `gguf` package takes seconds over a vocabulary."""

import struct
from pathlib import Path
from typing import IO, Any

from ttft.errors import InputError

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_ITEMS = 1 << 24
_MAX_KEPT_ITEMS = 1024  # A longer array stands for its length.


def read_header(path: Path) -> tuple[dict[str, Any], set[str]]:
    """The settings, and the names of the tensors."""
    try:
        with path.open("rb") as file:
            _, _, tensors, settings = _unpack(file, "4sIQQ")
            values = {_text(file): _value(file, *_unpack(file, "I")) for _ in _times(settings)}
            names = set()
            for _ in _times(tensors):
                names.add(_text(file))
                file.seek(8 * _unpack(file, "I")[0] + 12, 1)
            return values, names
    except (struct.error, KeyError, ValueError, RecursionError):
        raise InputError(f"{path} is a damaged or incomplete GGUF file.") from None


def _unpack(file: IO[bytes], form: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{form}", file.read(struct.calcsize(f"<{form}")))


def _times(count: int) -> range:
    if count > _MAX_ITEMS:
        raise ValueError(count)
    return range(count)


def _text(file: IO[bytes]) -> str:
    return file.read(len(_times(*_unpack(file, "Q")))).decode(errors="replace")


def _value(file: IO[bytes], kind: int) -> Any:
    if kind == _STRING:
        return _text(file)
    if kind != _ARRAY:
        return _unpack(file, _SCALARS[kind])[0]
    kind, count = _unpack(file, "IQ")
    if kind in _SCALARS:
        items = list(_unpack(file, f"{len(_times(count))}{_SCALARS[kind]}"))
    else:
        items = [_value(file, kind) for _ in _times(count)]
    return items if count <= _MAX_KEPT_ITEMS else count
