"""llama.cpp, through the low-level binding of llama-cpp-python."""

import contextlib
import ctypes
import functools
import shutil
import signal
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from llguidance import LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab

from ttft.engine.backends.seam import Logits, Model, Runner, State, StepError
from ttft.engine.settings import KvType
from ttft.errors import InputError
from ttft.schedule.limits import MAX_STEP_TOKENS
from ttft.schedule.plan import Chunk, Clear, Move, Request, Restore, Save, Share
from ttft.schedule.shelf import Stored

STATE_FORMAT: str = llama.__version__

_KV_TYPES = {
    KvType.F16: llama.GGML_TYPE_F16,
    KvType.Q8_0: llama.GGML_TYPE_Q8_0,
    KvType.Q4_0: llama.GGML_TYPE_Q4_0,
}
_MICRO_BATCH_TOKENS = 512  # llama.cpp's default. Its scratch memory grows with this.
_ADDED_TOKENS = 8  # No text has more tokens than bytes, but for the few that a tokenizer adds.
_USUAL_HEAD_SIZE = 128  # Some models' heads are wider than their share of the width.
_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_errors: deque[str] = deque(maxlen=4)


def _keep_errors(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    """The log is for our error messages, and not for the terminal."""
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


_log_callback = llama.llama_log_callback(_keep_errors)


@functools.cache
def _start() -> None:
    llama.llama_log_set(_log_callback, ctypes.c_void_p())
    with _interruptible():
        llama.llama_backend_init()


@contextlib.contextmanager
def _interruptible() -> Iterator[list[int]]:
    """Ctrl-C would be raised within the log's callback, and lost. So it is noted in the list, and
    raised afterwards. A second one ends the process at once."""
    signals: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield signals
        return

    def note(number: int, frame: object) -> None:
        signals.append(number)
        signal.signal(number, signal.SIG_DFL)

    usual = signal.signal(signal.SIGINT, note)
    try:
        yield signals
    finally:
        signal.signal(signal.SIGINT, usual)
        if signals:
            signal.raise_signal(signal.SIGINT)


def _take_error() -> str:
    """The first complaint since the last call; later ones only repeat that something failed."""
    complaint = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return complaint


def _step_error(what: str, culprit: Stored[State] | None = None) -> StepError:
    return StepError(f"{what}: {_take_error()}.", culprit)


def has_gpu() -> bool:
    _start()
    return bool(llama.llama_supports_gpu_offload())


def quantize(source: Path, target: Path, quantization: str) -> None:
    _start()
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quantization.upper()}")
    with _interruptible():
        status = llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params))
    if status:
        raise InputError(f"Can't quantise to {quantization}: {_take_error()}.")


def load_model(path: Path, gpu_layers: int | None = None, has_weights: bool = True) -> Model:
    _start()
    params = llama.llama_model_default_params()
    params.vocab_only = not has_weights
    params.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
    # Repacking the weights brings in the AMX kernels, which as GCC builds them die of an illegal
    # instruction at the first step: https://github.com/ggml-org/llama.cpp/pull/26954
    params.use_extra_bufts = b"AMX_INT8 = 1" not in llama.llama_print_system_info()
    with _interruptible() as signals:
        params.progress_callback = llama.llama_progress_callback(lambda share, _: not signals)
        handle = llama.llama_model_load_from_file(bytes(path), params)
    vocab = llama.llama_model_get_vocab(handle) if handle else None
    if handle is None or vocab is None:
        raise InputError(f"Can't load {path}: {_take_error()}.")
    model = LlamaModel(path, handle, vocab)
    if has_weights:
        # llama.cpp counts the output layer too.
        layers = llama.llama_model_n_layer(handle) + 1
        model.placement_warning = _placement_warning(gpu_layers, layers)
        head_size = llama.llama_model_n_embd(handle) // (llama.llama_model_n_head(handle) or 1)
        kv_heads = llama.llama_model_n_head_kv(handle)
        model.kv_bytes_per_token = 2 * 2 * layers * kv_heads * max(head_size, _USUAL_HEAD_SIZE)
    return model


def _placement_warning(asked: int | None, layers: int) -> str | None:
    if asked == 0:
        return None
    if has_gpu():
        if asked is not None and asked < layers:
            return (
                f"{layers - asked} of the model's {layers} layers stay on the CPU, and every token "
                "must pass them. Raise --gpu-layers, or choose a smaller --quantize."
            )
    elif asked or shutil.which("nvidia-smi"):
        return (
            "The whole model runs on the CPU: this build of llama.cpp finds no GPU. "
            "docs/serve.md tells how to install it for CUDA or Metal."
        )
    return None


class LlamaModel:
    def __init__(self, path: Path, handle: llama.llama_model_p, vocab: llama.llama_vocab_p) -> None:
        self.path = path
        self.handle = handle
        self._vocab = vocab
        self._pieces: dict[tuple[int, bool], bytes] = {}
        self.state_format = STATE_FORMAT
        self.placement_warning: str | None = None
        self.kv_bytes_per_token = 0
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(vocab)
        self.trained_context_tokens: int = llama.llama_model_n_ctx_train(handle)
        tokens = range(self.vocabulary_size)
        self.end_tokens = [token for token in tokens if llama.llama_vocab_is_eog(vocab, token)]
        self.control_tokens = [
            token for token in tokens if llama.llama_vocab_is_control(vocab, token)
        ]
        self.first_token: int = llama.llama_vocab_bos(vocab)
        self.last_token: int = llama.llama_vocab_eos(vocab)
        self.wants_first_token: bool = llama.llama_vocab_get_add_bos(vocab)
        template = llama.llama_model_chat_template(handle, None) or b""
        self.chat_template = template.decode(errors="replace")
        is_recurrent = llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle)
        self.can_cut = not is_recurrent and llama.llama_model_n_swa(handle) == 0

    def tokenize(self, text: str) -> list[int]:
        data = text.encode(errors="replace")
        tokens = (llama.llama_token * (len(data) + _ADDED_TOKENS))()
        count = llama.llama_tokenize(self._vocab, data, len(data), tokens, len(tokens), False, True)
        return list(tokens[:count])

    def piece(self, token: int, with_control: bool = False) -> bytes:
        if token >= 0 and (token, with_control) not in self._pieces:
            size = -llama.llama_token_to_piece(self._vocab, token, b"", 0, 0, with_control)
            buffer = ctypes.create_string_buffer(size)
            llama.llama_token_to_piece(self._vocab, token, buffer, size, 0, with_control)
            self._pieces[token, with_control] = buffer.raw
        return self._pieces.get((token, with_control), b"")

    def new_runner(self, cells: int, slots: int, threads: int, kv_type: KvType) -> Runner:
        return LlamaRunner(self, cells, slots, threads, kv_type)

    def grammar_tokenizer(self) -> LLTokenizer:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return lltokenizer_from_vocab(self._vocab)

    def close(self) -> None:
        llama.llama_model_free(self.handle)


class LlamaRunner:
    def __init__(
        self, model: LlamaModel, cells: int, slots: int, threads: int, kv_type: KvType
    ) -> None:
        self.on_saved: Callable[[Stored[State]], object] = lambda stored: None
        params = llama.llama_context_default_params()
        params.type_k = params.type_v = _KV_TYPES[kv_type]
        params.n_ctx = cells
        params.n_seq_max = slots
        params.n_batch = MAX_STEP_TOKENS
        params.n_ubatch = _MICRO_BATCH_TOKENS
        params.n_threads = params.n_threads_batch = threads
        # One pool of cells lets sequences share a prefix. Without flash attention, each token
        # would then pay for every other sequence's cells.
        params.kv_unified = True
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_AUTO
        with _interruptible():
            context = llama.llama_init_from_model(model.handle, params)
        if context is None:
            raise InputError(f"Can't set up {cells:,} tokens of KV cache: {_take_error()}.")
        memory = llama.llama_get_memory(context)
        batch = llama.llama_batch_ext_init(context)
        if memory is None or batch is None:
            raise InputError(f"{model.path} is not a model that generates text.")
        self._vocabulary_size = model.vocabulary_size
        self._context = context
        self._memory = memory
        self._batch = batch

    def close(self) -> None:
        llama.llama_batch_ext_free(self._batch)
        llama.llama_free(self._context)

    def move(self, moves: list[Move]) -> None:
        for move in moves:
            self._move(move)

    def compute(self, chunks: list[Chunk]) -> dict[Request, Logits]:
        if not chunks:
            return {}
        batch = self._batch
        position = llama.llama_pos()
        rows = {}
        llama.llama_batch_ext_clear(batch)
        for chunk in sorted(chunks, key=lambda chunk: chunk.slot):
            for position.value, token in enumerate(chunk.tokens, chunk.start):
                row = llama.llama_batch_ext_add_token(batch, chunk.slot, token)
                llama.llama_batch_ext_set_pos(batch, row, ctypes.byref(position))
            if chunk.samples:
                llama.llama_batch_ext_set_output_logits(batch, row, True)
                rows[chunk.request] = row
        if status := llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, batch):
            raise _step_error(f"llama.cpp failed a step (status {status})")
        llama.llama_synchronize(self._context)
        return {request: self._logits(row) for request, row in rows.items()}

    def copy_out(self, slot: int, salt: int, tokens: list[int]) -> Stored[State] | None:
        size = llama.llama_state_seq_get_size(self._context, slot)
        state = np.empty(size, np.uint8)
        if size and llama.llama_state_seq_get_data(self._context, _pointer_to(state), size, slot):
            return Stored(salt, tokens, size, state)
        return None

    def _logits(self, row: int) -> Logits:
        pointer = llama.llama_get_logits_ith(self._context, row)
        return np.ctypeslib.as_array(pointer, (self._vocabulary_size,))

    def _move(self, move: Move) -> None:
        match move:
            case Clear(slot, start):
                if not llama.llama_memory_seq_rm(self._memory, slot, start or -1, -1):
                    raise _step_error("This model's state can't be cut back")
            case Share(source, slot, length):
                # Some hybrid caches abort unless they are asked for a whole sequence.
                llama.llama_memory_seq_cp(self._memory, source, slot, -1, -1)
                if length <= llama.llama_memory_seq_pos_max(self._memory, slot):
                    self._move(Clear(slot, length))
            case Save(slot, salt, tokens):
                if stored := self.copy_out(slot, salt, tokens):
                    self.on_saved(stored)
            case Restore(stored, slot):
                state = stored.place
                size = stored.size_bytes
                if (
                    llama.llama_state_seq_set_data(self._context, _pointer_to(state), size, slot)
                    != size
                ):
                    raise _step_error("llama.cpp refused a saved state", stored)


def _pointer_to(state: State) -> Any:
    return ctypes.cast(state.ctypes.data, ctypes.POINTER(ctypes.c_uint8))
