"""A short timing of some kernels: `python -m ttft.engine.kernel_trial KERNELS GGUF THREADS`."""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Annotated

import msgspec

from ttft.engine.backends import backend_of
from ttft.engine.pace import made_up_chunk
from ttft.engine.settings import Kernels, KvType
from ttft.errors import TtftError

# A small model gets far enough for attention to count, as it does in a long prompt.
_CHUNK_TOKENS, _MOST_CHUNKS, _LAST_CHUNKS = 128, 10, 3
_ANSWER_TOKENS = 5
_ENOUGH_S = 2.0

_Positive = Annotated[float, msgspec.Meta(gt=0)]


class KernelPace(msgspec.Struct):
    """Of the quickest of a few steps, as a neighbour can only slow one."""

    prompt_token_ms: _Positive
    answer_token_ms: _Positive


def measure(kernels: Kernels, gguf: Path, threads: int) -> KernelPace:
    model = backend_of(kernels).load_model(gguf, gpu_layers=0)
    runner = model.new_runner(_CHUNK_TOKENS * (_MOST_CHUNKS + 1), 1, threads, KvType.F16)
    start = 0

    def step_ms(count: int) -> float:
        nonlocal start
        began_s = time.perf_counter()
        runner.compute([made_up_chunk(start, count, model.vocabulary_size)])
        start += count
        return 1000 * (time.perf_counter() - began_s)

    step_ms(2)  # It pages the weights in.
    answer_token_ms = min(step_ms(1) for _ in range(_ANSWER_TOKENS))
    chunks_ms = [step_ms(_CHUNK_TOKENS)]
    while len(chunks_ms) < _MOST_CHUNKS and sum(chunks_ms) < 1000 * _ENOUGH_S:
        chunks_ms.append(step_ms(_CHUNK_TOKENS))
    return KernelPace(min(chunks_ms[-_LAST_CHUNKS:]) / _CHUNK_TOKENS, answer_token_ms)


def _stop_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that a draft is removed.
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    try:
        pace = measure(Kernels(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
    except TtftError as error:
        sys.exit(str(error))
    print(msgspec.json.encode(pace).decode())
