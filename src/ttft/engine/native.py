"""Starting llama.cpp, and keeping its log for error messages rather than the terminal."""

import ctypes
import functools
from collections import deque

import llama_cpp

_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_errors: deque[str] = deque(maxlen=4)


def _keep_errors(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


_log_callback = llama_cpp.llama_log_callback(_keep_errors)


@functools.cache
def start() -> None:
    llama_cpp.llama_log_set(_log_callback, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def take_error() -> str:
    """The first complaint since the last call; later ones only repeat that something failed."""
    complaint = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return complaint
