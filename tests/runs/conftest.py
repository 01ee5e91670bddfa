import sys
from pathlib import Path

import pytest

STAND_IN = Path(__file__).parents[1] / "support" / "tunable_server.py"


@pytest.fixture
def program(tmp_path, monkeypatch):
    """A stand-in called llama-server, in the folder that the test runs in."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "llama-server"
    path.write_text(f"#!{sys.executable} -IS\n{STAND_IN.read_text()}")
    path.chmod(0o755)
    return str(path)
