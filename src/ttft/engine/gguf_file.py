"""A GGUF's settings and tensors, mapped from its file or files."""

import math
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from ttft.errors import InputError
from ttft.predict.gguf_header import GgufHeader, read_header, shards_of

Kind = gguf.GGMLQuantizationType


class StoredTensor(NamedTuple):
    kind: Kind
    shape: tuple[int, ...]
    rows: NDArray[np.uint8]  # The bytes of each.

    def floats(self) -> NDArray[np.float32]:
        return np.asarray(gguf.dequantize(self.rows, self.kind), np.float32)

    def taking(self, rows: NDArray[np.int64] | slice) -> "StoredTensor":
        taken = self.rows[rows]
        return StoredTensor(self.kind, (len(taken), *self.shape[1:]), taken)


class GgufFile:
    """Raises InputError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        shards = shards_of(path)
        header = read_header(shards[0])
        self.settings: dict[str, Any] = header.settings
        self.family = str(self.settings.get("general.architecture"))
        self.tensors: dict[str, StoredTensor] = {}
        self._maps: list[mmap.mmap] = []
        try:
            self._map(shards[0], header)
            for shard in shards[1:]:
                self._map(shard, read_header(shard))
            if len(shards) < self.settings.get("split.count", 1):
                raise InputError(f"Some of the files that go with {path} are missing.")
        except OSError as error:
            raise InputError(f"Can't load {error.filename or path}: {error.strerror}.") from None
        except (ValueError, TypeError, LookupError):
            raise InputError(f"{path} is a damaged or incomplete GGUF file.") from None

    def setting(self, name: str, default: Any = None) -> Any:
        """One of the model's family."""
        return self.settings.get(f"{self.family}.{name}", default)

    def release_pages(self) -> None:
        """They are read from the file again if they are needed."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for each in self._maps:
                each.madvise(mmap.MADV_DONTNEED)

    def _map(self, path: Path, header: GgufHeader) -> None:
        with path.open("rb") as file:
            # Nothing writes to it, but a kernel library shares only arrays that it could write to.
            self._maps.append(data := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        for name, place in header.tensors.items():
            kind = Kind(place.kind)
            shape = gguf.quant_shape_to_byte_shape(place.shape, kind)
            rows = np.frombuffer(data, np.uint8, math.prod(shape), place.start_byte)
            self.tensors[name] = StoredTensor(kind, place.shape, rows.reshape(shape))
