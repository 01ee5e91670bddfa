import pytest

from tests.support.tiny_models import TEMPLATE, write_safetensors_model
from ttft.engine.settings import DEMO_MODEL
from ttft.engine.weights.pull import pull


@pytest.fixture(scope="session")
def demo_gguf():
    return pull(DEMO_MODEL)


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """Makes a GGUF of random weights, or of weights that recite a script."""

    def make(variant="qwen2", script=(), template=TEMPLATE):
        folder = tmp_path_factory.mktemp("tiny")
        write_safetensors_model(folder, variant, script, template)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
            return pull(str(folder), "f16")

    return make
