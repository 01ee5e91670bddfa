"""Carrying out the scheduler's plans on llama.cpp. Used from one thread at a time."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from ttft.engine import native
from ttft.engine.model import Model
from ttft.engine.settings import KvType
from ttft.errors import InputError, TtftError
from ttft.schedule.limits import MAX_STEP_TOKENS
from ttft.schedule.plan import Chunk, Clear, Move, Request, Restore, Save, Share
from ttft.schedule.shelf import Stored

_KV_TYPES = {
    KvType.F16: llama.GGML_TYPE_F16,
    KvType.Q8_0: llama.GGML_TYPE_Q8_0,
    KvType.Q4_0: llama.GGML_TYPE_Q4_0,
}
_BYTES = ctypes.POINTER(ctypes.c_uint8)

State = NDArray[np.uint8]  # One sequence's, as llama.cpp copies it out.


class StepError(TtftError):
    """The KV cache may now differ from the scheduler's books."""

    def __init__(self, message: str, culprit: Stored[State] | None = None) -> None:
        super().__init__(f"{message}: {native.take_error()}.")
        self.culprit = culprit


@dataclass(frozen=True, slots=True)
class Output:
    """Where a step left the logits of a request's next token."""

    context: llama.llama_context_p
    row: int
    logits: NDArray[np.float32]  # A view, which the next step overwrites.


class Runner:
    def __init__(
        self, model: Model, cells: int, slots: int, threads: int, kv_type: KvType = KvType.F16
    ) -> None:
        self.on_saved: Callable[[Stored[State]], object] = lambda stored: None
        params = llama.llama_context_default_params()
        params.type_k = params.type_v = _KV_TYPES[kv_type]
        params.n_ctx, params.n_seq_max = cells, slots
        params.n_batch, params.n_ubatch = MAX_STEP_TOKENS, 512
        params.n_threads = params.n_threads_batch = threads
        # One pool of cells lets sequences share a prefix. Without flash attention, each token
        # would then pay for every other sequence's cells.
        params.kv_unified = True
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_AUTO
        context = llama.llama_init_from_model(model.handle, params)
        if context is None:
            raise InputError(f"Can't set up {cells:,} tokens of KV cache: {native.take_error()}.")
        memory, batch = llama.llama_get_memory(context), llama.llama_batch_ext_init(context)
        if memory is None or batch is None:
            raise InputError(f"{model.path} is not a model that generates text.")
        self._model, self._context, self._memory, self._batch = model, context, memory, batch

    def close(self) -> None:
        llama.llama_batch_ext_free(self._batch)
        llama.llama_free(self._context)

    def move(self, moves: list[Move]) -> None:
        for move in moves:
            self._move(move)

    def compute(self, chunks: list[Chunk]) -> dict[Request, Output]:
        if not chunks:
            return {}
        batch, position, rows = self._batch, llama.llama_pos(), {}
        llama.llama_batch_ext_clear(batch)
        for chunk in sorted(chunks, key=lambda chunk: chunk.slot):
            for position.value, token in enumerate(chunk.tokens, chunk.start):
                row = llama.llama_batch_ext_add_token(batch, chunk.slot, token)
                llama.llama_batch_ext_set_pos(batch, row, ctypes.byref(position))
            if chunk.samples:
                llama.llama_batch_ext_set_output_logits(batch, row, True)
                rows[chunk.request] = row
        if status := llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise StepError(f"llama.cpp failed a step (status {status})")
        llama.llama_synchronize(self._context)
        return {request: self._output(row) for request, row in rows.items()}

    def copy_out(self, slot: int, salt: int, tokens: list[int]) -> Stored[State] | None:
        size = llama.llama_state_seq_get_size(self._context, slot)
        state = np.empty(size, np.uint8)
        if size and llama.llama_state_seq_get_data(self._context, _at(state), size, slot):
            return Stored(salt, tokens, size, state)
        return None

    def _output(self, row: int) -> Output:
        pointer = llama.llama_get_logits_ith(self._context, row)
        logits = np.ctypeslib.as_array(pointer, (self._model.vocabulary_size,))
        return Output(self._context, row, logits)

    def _move(self, move: Move) -> None:
        match move:
            case Clear(slot, start):
                if not llama.llama_memory_seq_rm(self._memory, slot, start or -1, -1):
                    raise StepError("This model's state can't be cut back")
            case Share(source, slot, length):
                llama.llama_memory_seq_cp(self._memory, source, slot, 0, length)
            case Save(slot, salt, tokens):
                if stored := self.copy_out(slot, salt, tokens):
                    self.on_saved(stored)
            case Restore(stored, slot):
                state, size = stored.place, stored.size_bytes
                if llama.llama_state_seq_set_data(self._context, _at(state), size, slot) != size:
                    raise StepError("llama.cpp refused a saved state", stored)


def _at(state: State) -> Any:
    return ctypes.cast(state.ctypes.data, _BYTES)
