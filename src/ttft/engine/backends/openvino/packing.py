"""A GGUF's weights as the kernels take them, in a file that is written once and then mapped.

A quantised matrix has whole numbers (`.values`, or `.nibbles` of 4 bits), and a scale for each 32
of them (`.scales`). Those of Q4_K also have an offset (`.offsets`). Q8_0, Q4_0 and Q4_K keep their
numbers. Other types are widened to 8 bits.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from ttft.engine.backends.openvino.shape import ModelSizes
from ttft.engine.cache_keys import cache_home, layout_key
from ttft.engine.gguf_file import GgufFile, Kind, StoredTensor
from ttft.errors import InputError

PACKING_VERSION = 1
GROUP = 32
_FLOAT_KINDS = (Kind.F32, Kind.F16, Kind.BF16)
_ROWS_AT_ONCE = 1024
_ABANDONED_AFTER_S = 60

Parts = dict[str, NDArray[Any]]


def packed(source: GgufFile) -> GgufFile:
    """Raises InputError."""
    folder = _folder_for(source.path)
    path = folder / f"{layout_key(source.path, PACKING_VERSION)}.gguf"
    if path.exists():
        try:
            return GgufFile(path)
        except InputError:
            pass  # It is written again.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        forget_packed(source.path)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _write(source, draft := Path(scratch, "packed.gguf"))
            draft.replace(path)
    except OSError as error:
        raise InputError(f"Can't write the repacked weights to {folder}: {error}.") from None
    return GgufFile(path)


def forget_packed(model: Path) -> None:
    """Also the drafts that a killed start has left."""
    for path in _folder_for(model).glob("*.gguf"):
        path.unlink(missing_ok=True)
    for draft in _folder_for(model).glob("*/*.gguf"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(draft.parent)


def _folder_for(model: Path) -> Path:
    place = hashlib.sha256(bytes(model.resolve())).hexdigest()[:8]
    return cache_home() / "kernels" / f"{model.stem}-{place}"


def _write(source: GgufFile, path: Path) -> None:
    """A GGUF lists its tensors before their data. One row shows what each will be."""
    writer = gguf.GGUFWriter(path, "packed")
    try:
        for name, tensor in _tensors(source):
            for suffix, row in _parts(tensor.taking(slice(1))).items():
                shape = (len(tensor.rows), *row.shape[1:])
                writer.add_tensor_info(name + suffix, shape, row.dtype, shape[0] * row.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in _tensors(source):
            tensor = _with_halves_apart(source, name, tensor)
            starts = range(0, len(tensor.rows), _ROWS_AT_ONCE)
            pieces = [_parts(tensor.taking(slice(at, at + _ROWS_AT_ONCE))) for at in starts]
            for suffix in pieces[0]:
                writer.write_tensor_data(np.concatenate([each[suffix] for each in pieces]))
            source.release_pages()
    finally:
        writer.close()
    with path.open("rb") as file:  # After a power cut, a torn file would be wrong weights.
        os.fsync(file.fileno())


def _tensors(source: GgufFile) -> Iterator[tuple[str, StoredTensor]]:
    """The matrices that a step multiplies by."""
    for name, tensor in source.tensors.items():
        if len(tensor.shape) == 2 and name != "token_embd.weight":
            yield name.removesuffix(".weight"), tensor
    if "output.weight" not in source.tensors:
        yield "output", source.tensors["token_embd.weight"]


def halves_apart(source: GgufFile, name: str, count: int) -> NDArray[np.int64] | slice:
    """The order of a projection's outputs. A Llama GGUF interleaves the halves that rotate."""
    if source.family != "llama" or not name.endswith(("attn_q", "attn_k")):
        return slice(None)
    return (
        np.arange(count).reshape(-1, ModelSizes.of(source).head_size // 2, 2).swapaxes(1, 2).ravel()
    )


def _with_halves_apart(source: GgufFile, name: str, tensor: StoredTensor) -> StoredTensor:
    return tensor.taking(halves_apart(source, name, len(tensor.rows)))


def _parts(tensor: StoredTensor) -> Parts:
    if tensor.kind in _FLOAT_KINDS:
        return {".floats": tensor.floats().astype(np.float16)}
    blocks = tensor.rows.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.kind][1])
    parts: Parts
    if tensor.kind is Kind.Q8_0:
        parts = {".values": blocks[:, 2:].view(np.int8), ".scales": _halves(blocks[:, :2])}
    elif tensor.kind is Kind.Q4_0:
        parts = {".nibbles": _nibbles(blocks[:, None, 2:]), ".scales": _halves(blocks[:, :2])}
    elif tensor.kind is Kind.Q4_K:
        parts = _q4_k(blocks)
    else:
        parts = _widened(tensor.floats().reshape(-1, GROUP))
    return {suffix: each.reshape(len(tensor.rows), -1) for suffix, each in parts.items()}


def _halves(pairs: NDArray[np.uint8]) -> NDArray[np.float16]:
    return pairs.copy().view(np.float16)


def _nibbles(runs: NDArray[np.uint8]) -> NDArray[np.int8]:
    """A GGUF's run of bytes holds its first numbers low, and the rest high, each plus 8.

    Here they are signed, and neighbours share a byte.
    """
    numbers = np.concatenate([runs & 0xF, runs >> 4], axis=-1) ^ 8
    return (numbers[..., ::2] | numbers[..., 1::2] << 4).astype(np.int8)


def _q4_k(blocks: NDArray[np.uint8]) -> Parts:
    units = _halves(blocks[:, :4]).astype(np.float32)
    scale_steps, floor_steps = gguf.quants.Q4_K.get_scale_min(blocks[:, 4:16])
    scales = (units[:, :1] * scale_steps).astype(np.float16)
    offsets = 8 * scales.astype(np.float32) - units[:, 1:] * floor_steps
    return {
        ".nibbles": _nibbles(blocks[:, 16:].reshape(len(blocks), -1, GROUP)),
        ".scales": scales,
        ".offsets": offsets.astype(np.float16),
    }


def _widened(groups: NDArray[np.float32]) -> Parts:
    """The largest becomes -128, so that Q5_0, whose largest is -16, loses nothing."""
    largest = np.take_along_axis(groups, abs(groups).argmax(axis=1, keepdims=True), axis=1)
    scales = (largest / -128).astype(np.float16)
    values = np.rint(groups / np.where(scales, scales, 1).astype(np.float32))
    return {".values": values.clip(-128, 127).astype(np.int8), ".scales": scales}
