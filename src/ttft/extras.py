"""Telling the user which extra a command needs."""

import importlib.metadata
import importlib.util
import json
import shlex
import sys

from ttft.errors import InputError

_ENGINE_MODULES = ("gguf", "granian", "huggingface_hub", "llguidance", "starlette")


def has_llama() -> bool:
    return bool(importlib.util.find_spec("llama_cpp"))


def has_openvino() -> bool:
    return all(importlib.util.find_spec(name) for name in ("openvino", "tokenizers"))


def require_engine(instead: str = "") -> None:
    has_kernels = has_openvino() or has_llama()
    if not (has_kernels and all(importlib.util.find_spec(name) for name in _ENGINE_MODULES)):
        raise InputError(
            f"The embedded engine is not installed. {instead}Run `make install` in the checkout, "
            f"or (for a CPU, with no compiler): {_install_command('serve')}"
        )


def require_llama(why: str) -> None:
    if not has_llama():
        raise InputError(
            f"{why} Run `make install` in the checkout, or (this compiles it): "
            f"{_install_command('engine')}"
        )


def require_openvino() -> None:
    if not has_openvino():
        raise InputError(f"These kernels need an extra. Run: {_install_command('serve')}")


def require_tokenizers() -> None:
    if not importlib.util.find_spec("tokenizers"):
        raise InputError(f"--tokenizer needs an extra. Run: {_install_command('tokenizer')}")


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise InputError(f"Workers on Ray need an extra. Run: {_install_command('ray')}")


def _install_command(extra: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", _requirement(extra)])


def _requirement(extra: str) -> str:
    """Names the place that ttft came from, as the bare name on PyPI is not this project."""
    try:
        origin = json.loads(
            importlib.metadata.distribution("ttft").read_text("direct_url.json") or ""
        )
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return f".[{extra}]"
    return f"ttft[{extra}] @ {'git+' if 'vcs_info' in origin else ''}{origin['url']}"
