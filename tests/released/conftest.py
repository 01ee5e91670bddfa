import pytest

from tests.released import pins
from tests.support.processes import truth_server


@pytest.fixture
def assert_kept(request):
    """Compares a value with the release's, which `expected/` has under this test's name."""
    topic = request.path.stem.removeprefix("test_")
    return lambda current: pins.assert_kept(topic, request.node.name, current)


@pytest.fixture(scope="package")
def quick_server():
    with truth_server("--ttft-ms 2 --itl-ms 1") as server:
        yield server
