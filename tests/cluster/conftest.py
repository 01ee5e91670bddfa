import pytest

from tests.engine.conftest import demo_gguf, tiny_gguf
from tests.support.namespaces import why_not
from tests.support.ray_cluster import ray_cluster

__all__ = ["demo_gguf", "tiny_gguf"]


@pytest.fixture(scope="package")
def cluster():
    with ray_cluster(cpus=4) as running:
        yield running


@pytest.fixture
def two_nodes(cluster):
    if why_not():
        pytest.skip(why_not())
    return cluster
