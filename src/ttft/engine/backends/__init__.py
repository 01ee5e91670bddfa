"""All that imports a kernel library. Each provides what `seam.py` asks."""

from ttft.engine.backends.seam import Backend
from ttft.engine.settings import Kernels


def backend_of(kernels: Kernels) -> Backend:
    """Imported late, as a kernel library is slow to load."""
    if kernels is Kernels.LLAMA:
        from ttft.engine.backends import llama

        return llama
    assert kernels is not Kernels.AUTO
    from ttft.engine.backends.openvino.model import OpenVinoBackend

    return OpenVinoBackend(kernels)
