"""The head of a GGUF file. The `gguf` package takes seconds over a vocabulary."""

import glob
import re
import struct
from pathlib import Path
from typing import IO, Any, NamedTuple

from ttft.errors import InputError

SHARD_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_ITEMS = 1 << 24
_ALIGNMENT_BYTES = 32


class TensorPlace(NamedTuple):
    shape: tuple[int, ...]  # Rows first, as in NumPy.
    kind: int
    start_byte: int


class GgufHeader(NamedTuple):
    settings: dict[str, Any]
    tensors: dict[str, TensorPlace]


def shards_of(model: Path) -> list[Path]:
    """All its files, in their order. Most models have one."""
    pattern = SHARD_NUMBER.sub("-?????", glob.escape(model.name))
    return sorted(model.parent.glob(pattern)) or [model]


def read_header(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file:
            _, _, tensor_count, setting_count = _unpack(file, "4sIQQ")
            settings = {
                _text(file): _value(file, *_unpack(file, "I")) for _ in _times(setting_count)
            }
            places = {_text(file): _place(file) for _ in _times(tensor_count)}
            alignment = settings.get("general.alignment", _ALIGNMENT_BYTES)
            data_byte = -(-file.tell() // alignment) * alignment
    except (struct.error, LookupError, ValueError, TypeError, ArithmeticError, RecursionError):
        raise InputError(f"{path} is a damaged or incomplete GGUF file.") from None
    tensors = {name: p._replace(start_byte=data_byte + p.start_byte) for name, p in places.items()}
    return GgufHeader(settings, tensors)


def _place(file: IO[bytes]) -> TensorPlace:
    dimensions = len(_times(*_unpack(file, "I")))
    *sizes, kind, offset = _unpack(file, f"{dimensions}QIQ")
    return TensorPlace(tuple(reversed(sizes)), kind, offset)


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
        return list(_unpack(file, f"{len(_times(count))}{_SCALARS[kind]}"))
    return [_value(file, kind) for _ in _times(count)]
