"""Starting the truth server and `ttft` as a user would, for tests and benchmarks."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

TTFT = [sys.executable, "-m", "ttft"]


@dataclass
class Truth:
    url: str
    process: subprocess.Popen
    log: list = field(default_factory=list)  # Filled when the server stops.


@contextmanager
def truth_server(flags="", launcher=()):
    script = Path(__file__).with_name("truth_server.py")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log.jsonl"
        command = [*launcher, sys.executable, script, "--log", log, *flags.split()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                truth = Truth(process.stdout.readline().split()[-1], process)
                yield truth
            finally:
                process.terminate()
        truth.log += map(json.loads, log.read_text().splitlines())


@dataclass
class Served:
    url: str
    process: subprocess.Popen
    said: list  # Its standard error: up to the line that says it is ready, and later the rest.

    @property
    def root(self):
        return self.url.removesuffix("/v1")


def served(*arguments, kernels="openvino", **options):
    """`auto` would time the kernels on each new model."""
    return _running(["serve", *arguments, "--kernels", kernels], "Serving", **options)


def proxied(*arguments, **options):
    """Its URL is bare."""
    return _running(["proxy", *arguments], "Proxying", **options)


@contextmanager
def _running(arguments, ready_word, launcher=(), **options):
    command = [*launcher, *TTFT, *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            said = []
            while not (said and said[-1].startswith(ready_word)):
                said.append(process.stderr.readline())
                assert said[-1], "".join(said)
            yield Served(said[-1].split()[-1], process, said)
        finally:
            process.terminate()
        complaints = process.communicate(timeout=90)[1]
        assert "Traceback" not in complaints, complaints
        said.append(complaints)


def ttft(*arguments, launcher=(), timeout=300, **options):
    command = [*launcher, *TTFT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def ttft_json(*arguments, **options):
    done = ttft(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def exported(path):
    done = ttft("export", path, "--to", "jsonl")
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]
