"""Carrying out the scheduler's plans on llama.cpp. Used from one thread at a time."""

import ctypes
from dataclasses import dataclass

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from ttft.engine import native
from ttft.engine.model import Model
from ttft.errors import InputError, TtftError
from ttft.schedule.plan import Clear, Move, Plan, Request, Share

MAX_STEP_TOKENS = 1024


@dataclass(frozen=True, slots=True)
class Output:
    """Where a step left the logits of a request's next token."""

    context: llama.llama_context_p
    row: int
    logits: NDArray[np.float32]  # A view, which the next step overwrites.


class Runner:
    def __init__(self, model: Model, cells: int, slots: int, threads: int) -> None:
        params = llama.llama_context_default_params()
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

    def run(self, plan: Plan) -> dict[Request, Output]:
        for move in plan.moves:
            self._move(move)
        if not plan.chunks:
            return {}
        batch, position, rows = self._batch, llama.llama_pos(), {}
        llama.llama_batch_ext_clear(batch)
        for chunk in sorted(plan.chunks, key=lambda chunk: chunk.slot):
            for position.value, token in enumerate(chunk.tokens, chunk.start):
                row = llama.llama_batch_ext_add_token(batch, chunk.slot, token)
                llama.llama_batch_ext_set_pos(batch, row, ctypes.byref(position))
            if chunk.samples:
                llama.llama_batch_ext_set_output_logits(batch, row, True)
                rows[chunk.request] = row
        if status := llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise TtftError(f"llama.cpp failed a step (status {status}): {native.take_error()}.")
        llama.llama_synchronize(self._context)
        return {request: self._output(row) for request, row in rows.items()}

    def _output(self, row: int) -> Output:
        pointer = llama.llama_get_logits_ith(self._context, row)
        logits = np.ctypeslib.as_array(pointer, (self._model.vocabulary_size,))
        return Output(self._context, row, logits)

    def _move(self, move: Move) -> None:
        match move:
            case Clear(slot, start):
                if not llama.llama_memory_seq_rm(self._memory, slot, start or -1, -1):
                    raise TtftError("This model's state can't be cut back.")
            case Share(source, slot, length):
                llama.llama_memory_seq_cp(self._memory, source, slot, 0, length)
