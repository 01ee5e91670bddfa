import pytest

import ttft
from ttft.inputs.records import read_run


@pytest.fixture
def recorded(tmp_path):
    """Returns the records so far, in the order in which their traces began."""
    ttft.configure(path := tmp_path / "traces.jsonl")

    def read():
        ttft.flush()
        return read_run(path).records if path.exists() else []

    yield read
    ttft.configure(None)
