"""What the engine needs of a kernel library. Importing this loads none."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from ttft.engine.settings import KvType
from ttft.errors import TtftError
from ttft.schedule.plan import Chunk, Move, Request
from ttft.schedule.shelf import Stored

State = NDArray[np.uint8]  # One sequence's KV cache, in bytes that only its backend can read.
Logits = NDArray[np.float32]  # A view, which may be changed, and which the next step overwrites.


class StepError(TtftError):
    """The KV cache may now differ from the scheduler's books."""

    def __init__(self, message: str, culprit: Stored[State] | None = None) -> None:
        super().__init__(message)
        self.culprit = culprit


class Runner(Protocol):
    """Carries out the scheduler's plans, from one thread at a time. Raises StepError."""

    on_saved: Callable[[Stored[State]], object]  # Gets the state of each `Save` move.

    def move(self, moves: list[Move]) -> None: ...
    def compute(self, chunks: list[Chunk]) -> dict[Request, Logits]: ...
    def copy_out(self, slot: int, salt: int, tokens: list[int]) -> Stored[State] | None: ...
    def close(self) -> None: ...


class Model(Protocol):
    """A GGUF's weights and vocabulary."""

    path: Path
    state_format: str  # Its backend's.
    vocabulary_size: int
    trained_context_tokens: int
    kv_bytes_per_token: int  # At 16 bits, and at most.
    end_tokens: list[int]
    control_tokens: list[int]
    first_token: int
    last_token: int
    wants_first_token: bool
    chat_template: str
    can_cut: bool  # Whether a sequence's state can be wound back to any earlier token.
    placement_warning: str | None  # If a part is on the CPU that could be on a GPU.

    def tokenize(self, text: str) -> list[int]:
        """Control tokens in the text are read as such. No opening token is added."""

    def piece(self, token: int, with_control: bool = False) -> bytes:
        """A token's bytes, which may be part of a character."""

    def new_runner(self, cells: int, slots: int, threads: int, kv_type: KvType) -> Runner: ...
    def grammar_tokenizer(self) -> LLTokenizer: ...
    def close(self) -> None: ...


class Backend(Protocol):
    """A kernel library, set up in one way."""

    # States pass only between engines that agree on this, so no two backends may share a value.
    STATE_FORMAT: str

    def has_gpu(self) -> bool: ...
    def load_model(
        self, path: Path, gpu_layers: int | None = None, has_weights: bool = True
    ) -> Model:
        """Without its weights, a model only turns text into tokens and back."""
