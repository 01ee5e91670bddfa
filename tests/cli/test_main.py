import subprocess
import sys

import pytest

from tests.support.processes import truth_server


def modules_loaded_by(*arguments, cwd=None):
    command = [sys.executable, "-X", "importtime", "-m", "ttft", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=cwd)
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    "command", ["", "doctor", "bench", "report", "compare", "export", "serve", "pull"]
)
def test_help_loads_nothing_heavy(command):
    loaded = modules_loaded_by(*command.split(), "--help")
    assert "typer" in loaded and not loaded & {"numpy", "rich", "msgspec", "asyncio", "duckdb"}


def test_measuring_never_imports_the_engines_stack(tmp_path):
    with truth_server("--ttft-ms 1 --itl-ms 0") as truth:
        loaded = modules_loaded_by("doctor", truth.url, "--budget", "2", cwd=tmp_path)
    assert "httptools" in loaded
    assert not loaded & {"llama_cpp", "gguf", "granian", "starlette", "huggingface_hub"}
