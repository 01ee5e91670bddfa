"""All that imports a kernel library: one module for each, which provides what `seam.py` asks."""

from ttft.engine.backends.seam import Backend


def default_backend() -> Backend:
    """Imported late, as a kernel library is slow to load."""
    from ttft.engine.backends import llama

    return llama
