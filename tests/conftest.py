import json
import signal
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

from ttft.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Under nohup or in the background these are ignored, and would be in the tests' processes too.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    signal.signal(number, signal.SIG_DFL)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        """All output with its wrapping undone."""
        return " ".join((self.out + self.err).split())


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ttft", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return Outcome(exit_info.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def rows(cli):
    def export(path):
        return [json.loads(line) for line in cli("export", path, "--to", "jsonl").out.splitlines()]

    return export
