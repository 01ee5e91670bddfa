"""A GGUF's weights and vocabulary."""

import ctypes
import functools
import shutil
from pathlib import Path

import llama_cpp as llama

from ttft.engine import native
from ttft.errors import InputError


class Model:
    def __init__(self, path: Path, gpu_layers: int | None = None, has_weights: bool = True) -> None:
        """Without its weights, a model only turns text into tokens and back."""
        native.start()
        params = llama.llama_model_default_params()
        params.vocab_only = not has_weights
        params.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
        handle = llama.llama_model_load_from_file(bytes(path), params)
        vocab = llama.llama_model_get_vocab(handle) if handle else None
        if handle is None or vocab is None:
            raise InputError(f"Can't load {path}: {native.take_error()}.")
        self.path, self.handle, self.vocabulary = path, handle, vocab
        self._gpu_layers = gpu_layers
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(vocab)
        self.trained_context_tokens: int = llama.llama_model_n_ctx_train(handle)
        self.layers: int = llama.llama_model_n_layer(handle)
        tokens = range(self.vocabulary_size)
        self.end_tokens = [token for token in tokens if llama.llama_vocab_is_eog(vocab, token)]
        self.control_tokens = [
            token for token in tokens if llama.llama_vocab_is_control(vocab, token)
        ]
        self.first_token: int = llama.llama_vocab_bos(vocab)
        self.last_token: int = llama.llama_vocab_eos(vocab)
        self.wants_first_token: bool = llama.llama_vocab_get_add_bos(vocab)
        self.piece = functools.cache(self._piece)

    def close(self) -> None:
        llama.llama_model_free(self.handle)

    @property
    def can_cut(self) -> bool:
        """Whether a sequence's state can be wound back to any earlier token."""
        handle = self.handle
        is_recurrent = llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle)
        return not is_recurrent and llama.llama_model_n_swa(handle) == 0

    @property
    def placement_warning(self) -> str | None:
        """Says so if part of the model is on the CPU though a GPU was, or could be, asked for."""
        asked = self._gpu_layers
        if asked == 0:
            return None
        if not llama.llama_supports_gpu_offload():
            return (
                "The whole model runs on the CPU: this build of llama.cpp finds no GPU. "
                "docs/serve.md tells how to install it for CUDA or Metal."
                if asked or shutil.which("nvidia-smi")
                else None
            )
        total = self.layers + 1  # llama.cpp counts the output layer too.
        if asked is None or asked >= total:
            return None
        return (
            f"{total - asked} of the model's {total} layers stay on the CPU, and every token must "
            "pass them. Raise --gpu-layers, or choose a smaller --quantize."
        )

    @property
    def chat_template(self) -> str | None:
        source = llama.llama_model_chat_template(self.handle, None)
        return source.decode(errors="replace") if source else None

    def tokenize(self, text: str) -> list[int]:
        """Control tokens in the text are read as such. No opening token is added."""
        data = text.encode(errors="replace")
        tokens = (llama.llama_token * (len(data) + 8))()
        count = llama.llama_tokenize(
            self.vocabulary, data, len(data), tokens, len(tokens), False, True
        )
        return list(tokens[:count])

    def _piece(self, token: int, with_control: bool = False) -> bytes:
        """A token's bytes, which may be part of a character."""
        if token < 0:
            return b""
        size = -llama.llama_token_to_piece(self.vocabulary, token, b"", 0, 0, with_control)
        buffer = ctypes.create_string_buffer(size)
        llama.llama_token_to_piece(self.vocabulary, token, buffer, size, 0, with_control)
        return buffer.raw
