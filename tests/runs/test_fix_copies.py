import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests.support.fixes import LONE, conversation, fixed, running, saved
from tests.support.processes import TTFT, ttft
from ttft.net.endpoint import EndpointOptions
from ttft.runs.doctor.budget import Caps
from ttft.runs.fix import fixing, host
from ttft.runs.fix.fixing import FixSettings
from ttft.workload.script import Script, ScriptLine


def test_copies_that_do_not_fit_together_take_turns(program, monkeypatch):
    monkeypatch.setattr(host, "has_room_for_another", lambda *_: False)
    monkeypatch.setenv("PIDS", "pids")
    most_at_once = 0

    class Counting(fixing.Observer):
        def on_record(self, record):
            nonlocal most_at_once
            most_at_once = max(most_at_once, len(alive()))

    script = Script.of(list(map(ScriptLine, conversation())), "a chat", is_own_text=True)
    settings = FixSettings(script, Caps(4, None), [program, "--no-cache-prompt"], target_ms=40)
    verdict = fixing.fix(EndpointOptions("127.0.0.1"), settings, Path("out"), Counting()).verdict
    assert verdict.is_confirmed and verdict.winner.command.words == [program]
    assert most_at_once == 2 and not alive()  # A server and its worker.


def alive():
    def is_alive(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, map(int, Path("pids").read_text().split())))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind_and_no_other_is_touched(program, number):
    command = [*TTFT, "fix", "--input-tokens", "6000", "--", program, "-fa", "off"]
    options = {"env": os.environ | {"PIDS": "pids"}, "start_new_session": True, "text": True}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(program) as url, subprocess.Popen(command, **pipes, **options) as process:
        assert "already running" in process.stderr.readline()
        while not (Path("pids").exists() and len(alive()) == 4):
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, number)
        shown, _ = process.communicate()
        deadline_s = time.monotonic() + 10
        while alive() and time.monotonic() < deadline_s:
            time.sleep(0.05)
        assert not alive()
        assert fixed(url, *LONE)["before_ms"] > 0
    if number == signal.SIGINT:
        assert process.returncode == 130 and "interrupted" in shown


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--", "./llama-server", "--quirks", "refuses"], 1, "needs another head size"),
        (["--", "nowhere/llama-server"], 1, "can't run nowhere/llama-server"),
        (["--", "docker", "run", "llama-server"], 2, "what docker starts"),
        (["--", "koboldcpp"], 2, "give ttft fix its URL"),
        (["localhost:1", "--", "ollama", "serve"], 2, "not both"),
        (["ollama", "serve"], 2, "put -- before"),
    ],
)
def test_what_cannot_be_fixed_gets_one_message(program, arguments, status, message):
    done = ttft("fix", *arguments)
    assert done.returncode == status and message in done.stderr.splitlines()[-1]


def test_a_findings_command_names_the_users_server_and_not_a_copy(program):
    like = saved(conversation(has_clock=True))
    result = fixed("--like", like, "--target", 10_000, "--", program, "--port", 8123)
    (mend,) = (each for each in result["findings"][0]["remedies"] if each["kind"] == "mend")
    assert mend["upstream"].endswith("localhost:8123")
