"""Which kernels run a model on this machine, and why."""

import contextlib
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from ttft.engine.backends import backend_of
from ttft.engine.backends.openvino.packing import forget_packed
from ttft.engine.backends.openvino.shape import obstacle
from ttft.engine.cache_keys import cache_home, layout_key
from ttft.engine.gguf_file import GgufFile
from ttft.engine.kernel_trial import KernelPace
from ttft.engine.settings import EngineSettings, Kernels, KvType, default_threads
from ttft.errors import InputError
from ttft.extras import has_llama, has_openvino, require_llama, require_openvino
from ttft.predict.gguf_header import shards_of

_CHOICE_VERSION = 1
# The kernels are judged on a turn like this, in which the prompt is most of the wait.
_PROMPT_TOKENS, _ANSWER_TOKENS = 2000, 100
_MEMORY_PER_FILE_BYTE = 2  # Weights of 5 and 6 bits are widened, and all are laid out anew.


class KernelChoice(NamedTuple):
    kernels: Kernels
    why: str  # A clause that follows "as".

    def __str__(self) -> str:
        return f"Kernels: {self.kernels}, as {self.why}."


class _Remembered(msgspec.Struct):
    version: int
    paces: dict[Kernels, KernelPace]


def choose_kernels(
    wanted: Kernels,
    gguf: Path,
    settings: EngineSettings,
    gpu_layers: int | None,
    say: Callable[[str], None],
) -> KernelChoice:
    if wanted is Kernels.LLAMA:
        require_llama("--kernels llama needs llama.cpp.")
        return KernelChoice(wanted, "--kernels says")
    if wanted is not Kernels.AUTO:
        require_openvino()
        if reason := _why_not_openvino(gguf, settings, gpu_layers):
            raise InputError(f"--kernels {wanted} can't be used, as {reason}.")
        return KernelChoice(wanted, "--kernels says")
    if reason := _why_not_openvino(gguf, settings, gpu_layers):
        require_llama(f"This needs llama.cpp, as {reason}.")
        return KernelChoice(Kernels.LLAMA, reason)
    if has_llama() and gpu_layers is None and backend_of(Kernels.LLAMA).has_gpu():
        return KernelChoice(Kernels.LLAMA, "it can use the GPU")
    if has_llama() and not _has_room_for_openvino(gguf):
        return KernelChoice(Kernels.LLAMA, "the free memory is too little for OpenVINO")
    return _quickest(_paces(gguf, settings.threads or default_threads(), say))


def _why_not_openvino(gguf: Path, settings: EngineSettings, gpu_layers: int | None) -> str | None:
    if not has_openvino():
        return "OpenVINO is not installed"
    if gpu_layers:
        return "--gpu-layers asks for a GPU"
    if settings.kv_type is not KvType.F16:
        return "--kv-precision asks for a quantised KV cache"
    try:
        return obstacle(GgufFile(gguf))
    except InputError:
        if has_llama():  # Which may know a newer type of weights.
            return "ttft can't read the file itself"
        raise


def _has_room_for_openvino(gguf: Path) -> bool:
    file_bytes = sum(shard.stat().st_size for shard in shards_of(gguf))
    return _MEMORY_PER_FILE_BYTE * file_bytes < psutil.virtual_memory().available


def _paces(gguf: Path, threads: int, say: Callable[[str], None]) -> dict[Kernels, KernelPace]:
    libraries = [version("openvino"), has_llama() and version("llama-cpp-python")]
    key = layout_key(gguf, platform.node(), psutil.cpu_count(), threads, libraries)
    if paces := _recalled(path := cache_home() / "kernels" / f"choice-{key}.json"):
        return paces
    say("Timing the kernels on this model, which is done only once.")
    candidates = [
        Kernels.OPENVINO,
        Kernels.OPENVINO_BF16,
        *([Kernels.LLAMA] if has_llama() else []),
    ]
    results = {kernels: _timed(kernels, gguf, threads) for kernels in candidates}
    paces = {kernels: pace for kernels, pace in results.items() if isinstance(pace, KernelPace)}
    if not paces:
        raise InputError(f"{results[Kernels.LLAMA if has_llama() else Kernels.OPENVINO]}.")
    # Most CPUs have no bfloat16. Any other failure may pass, so it is not remembered.
    if failed := [k for k in candidates if k not in paces and k is not Kernels.OPENVINO_BF16]:
        say(f"The kernels {failed[0]} failed: {results[failed[0]]}.")
        return paces
    with contextlib.suppress(OSError):
        path.write_bytes(msgspec.json.encode(_Remembered(_CHOICE_VERSION, paces)))
        if _quickest(paces).kernels is Kernels.LLAMA:
            forget_packed(gguf)
    return paces


def _quickest(paces: dict[Kernels, KernelPace]) -> KernelChoice:
    best, *others = sorted(paces, key=lambda kernels: _turn_ms(paces[kernels]))
    why = f"here it reads {1000 / paces[best].prompt_token_ms:,.0f} tokens a second"
    why += f" and writes {1000 / paces[best].answer_token_ms:,.0f}"
    for kernels in others:
        pace = paces[kernels]
        why += (
            f"; {kernels} {1000 / pace.prompt_token_ms:,.0f} and {1000 / pace.answer_token_ms:,.0f}"
        )
    return KernelChoice(best, why)


def _turn_ms(pace: KernelPace) -> float:
    return _PROMPT_TOKENS * pace.prompt_token_ms + _ANSWER_TOKENS * pace.answer_token_ms


def _recalled(path: Path) -> dict[Kernels, KernelPace] | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        remembered = msgspec.json.decode(path.read_bytes(), type=_Remembered)
        if remembered.version == _CHOICE_VERSION:
            return remembered.paces
    return None


def _timed(kernels: Kernels, gguf: Path, threads: int) -> KernelPace | str:
    """In a process of its own, whose memory, threads and crashes are not ours. Text is a fault."""
    command = [sys.executable, "-P", "-m", KernelPace.__module__, kernels, str(gguf), str(threads)]
    their_end, our_end = os.pipe()  # Ours closes however we end, and the trial then stops.
    with os.fdopen(their_end) as lifeline, os.fdopen(our_end, "w"):
        done = subprocess.run(command, capture_output=True, text=True, stdin=lifeline)
    if done.returncode:
        return done.stderr.strip().rpartition("\n")[2].rstrip(".") or f"status {done.returncode}"
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=KernelPace)
