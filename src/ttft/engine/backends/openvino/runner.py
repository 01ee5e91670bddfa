"""Carrying out the scheduler's plans on a compiled graph. The KV cache is a NumPy array."""

from collections.abc import Callable

import numpy as np
import openvino as ov

from ttft.engine.backends.openvino.graph import cache_names
from ttft.engine.backends.openvino.pages import BLOCK_TOKENS, BlockTables, blocks_for
from ttft.engine.backends.openvino.shape import ModelSizes, turns_per_position
from ttft.engine.backends.seam import Logits, State, StepError
from ttft.engine.gguf_file import GgufFile
from ttft.errors import InputError
from ttft.schedule.limits import MAX_STEP_TOKENS
from ttft.schedule.plan import Chunk, Clear, Move, Request, Restore, Save, Share
from ttft.schedule.shelf import Stored

_SIZES_PER_DOUBLING = 8


def _padding_tokens(step_tokens: int) -> int:
    """Each new size of a step compiles kernels of its own, which takes 12 ms and a megabyte."""
    unit = max((1 << step_tokens.bit_length()) // (2 * _SIZES_PER_DOUBLING), 1)
    return -step_tokens % unit


class OpenVinoRunner:
    def __init__(
        self, compiled: ov.CompiledModel, source: GgufFile, cells: int, slots: int
    ) -> None:
        self.on_saved: Callable[[Stored[State]], object] = lambda stored: None
        shape = ModelSizes.of(source)
        self._embeddings = source.tensors["token_embd.weight"]
        self._turns = np.tile(turns_per_position(source, shape.head_size), 2)
        self._pages = BlockTables(cells + MAX_STEP_TOKENS // _SIZES_PER_DOUBLING, slots + 1)
        self._padding_slot = slots
        self._request = compiled.create_infer_request()
        names = [name for layer in range(shape.layers) for name in cache_names(layer)]
        sizes = (self._pages.block_count, shape.kv_heads, BLOCK_TOKENS, shape.head_size)
        try:
            self._cache = np.zeros((len(names), *sizes), np.uint16)
        except MemoryError:
            raise InputError(f"Can't set up {cells:,} tokens of KV cache: no memory.") from None
        for name, blocks in zip(names, self._cache, strict=True):
            kind = compiled.input(name).get_element_type()
            self._request.set_tensor(name, ov.Tensor(blocks, ov.Shape(sizes), kind))

    def close(self) -> None:
        del self._request, self._cache

    def move(self, moves: list[Move]) -> None:
        for move in moves:
            match move:
                case Clear(slot, start):
                    self._pages.cut(slot, start)
                case Share(source, slot, length):
                    self._pages.share(source, slot, length)
                case Save(slot, salt, tokens):
                    self.on_saved(self.copy_out(slot, salt, tokens))
                case Restore(stored, slot):
                    self._restore(stored, slot)

    def compute(self, chunks: list[Chunk]) -> dict[Request, Logits]:
        if not chunks:
            return {}
        if count := _padding_tokens(sum(len(chunk.tokens) for chunk in chunks)):
            chunks = [*chunks, Chunk(chunks[0].request, self._padding_slot, 0, [0] * count, False)]
        for chunk in chunks:
            end = chunk.start + len(chunk.tokens)
            if copy := self._pages.make_writable(chunk.slot, chunk.start, end):
                self._cache[:, copy[1]] = self._cache[:, copy[0]]
        self._set_inputs(chunks)
        try:
            self._request.infer(share_outputs=True)
        except RuntimeError as error:
            reason = str(error).strip().rpartition("\n")[2]
            raise StepError(f"OpenVINO failed a step: {reason}.") from None
        sampling = (chunk.request for chunk in chunks if chunk.samples)
        return dict(zip(sampling, self._request.get_output_tensor().data, strict=False))

    def copy_out(self, slot: int, salt: int, tokens: list[int]) -> Stored[State]:
        blocks = self._cache.take(self._pages.tables[slot][: blocks_for(len(tokens))], axis=1)
        if used := len(tokens) % BLOCK_TOKENS:
            blocks[:, -1, :, used:] = 0  # What lies there may be of another tenant's prompt.
        return Stored(salt, tokens, blocks.nbytes, blocks.view(np.uint8).ravel())

    def _restore(self, stored: Stored[State], slot: int) -> None:
        count = blocks_for(len(stored.tokens))
        if stored.place.nbytes != count * self._cache[:, 0].nbytes:
            raise StepError("A saved state has the wrong size.", stored)
        self._pages.make_writable(slot, 0, len(stored.tokens))
        blocks = stored.place.view(np.uint16).reshape(-1, count, *self._cache.shape[2:])
        self._cache[:, self._pages.tables[slot]] = blocks

    def _set_inputs(self, chunks: list[Chunk]) -> None:
        tokens = np.concatenate([chunk.tokens for chunk in chunks])
        positions = np.concatenate([c.start + np.arange(len(c.tokens)) for c in chunks])
        angles = positions.reshape(-1, 1, 1, 1) * self._turns
        tables = [self._pages.tables[chunk.slot] for chunk in chunks]
        token_bounds = np.cumsum([0, *(len(chunk.tokens) for chunk in chunks)])
        floats = {
            "embeddings": self._embeddings.taking(tokens).floats(),
            "cosines": np.cos(angles),
            "sines": np.sin(angles),
        }
        integers = {
            "starts": [chunk.start for chunk in chunks],
            "token_bounds": token_bounds,
            "blocks": np.concatenate(tables),
            "block_bounds": np.cumsum([0, *map(len, tables)]),
            "longest": positions.max() + 1,
            "sampled": token_bounds[1:][[chunk.samples for chunk in chunks]] - 1,
        }
        for inputs, kind in ((floats, np.float32), (integers, np.int32)):
            for name, values in inputs.items():
                self._request.set_tensor(name, ov.Tensor(np.asarray(values, kind)))
