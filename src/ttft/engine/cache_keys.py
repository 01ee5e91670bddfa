"""Where what is made from a model is kept, and the keys that tie it to that model."""

import hashlib
import os
from pathlib import Path

from ttft.predict.gguf_header import shards_of

_SAMPLES = 256
_SAMPLE_BYTES = 1 << 16


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ttft"


def layout_key(model: Path, *settings: object) -> str:
    """For one machine, where the file's date covers what the samples miss."""
    dates_ns = (each.stat().st_mtime_ns for each in shards_of(model))
    return portable_layout_key(model, *dates_ns, *settings)


def portable_layout_key(model: Path, *settings: object) -> str:
    """Samples the weights, as hashing them all would slow each start."""
    size_bytes = model.stat().st_size
    digest = hashlib.sha256(repr((size_bytes, settings)).encode())
    with model.open("rb") as file:
        for number in range(_SAMPLES):
            file.seek(size_bytes * number // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
