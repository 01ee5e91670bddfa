"""`ttft run`, as a shell would start it."""

import os
import select
import signal
import subprocess
import sys
import termios
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import anthropic
import ollama
import openai
import pytest

from tests.support.field_server import Faults, field_server
from tests.support.processes import TTFT, ttft
from ttft.net.listener import is_listening

CHAT = """
import json, os, urllib.request
messages = [{"role": "system", "content": "Be brief. " * 200}]
for turn in range({turns}):
    messages.append({"role": "user", "content": f"Question {turn}"})
    body = json.dumps({"model": "m", "messages": messages, "stream": True, "max_tokens": 1})
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    assert b"tide" in urllib.request.urlopen(url, body.encode()).read()
    messages.append({"role": "assistant", "content": "tide"})
print("mine")
raise SystemExit(130)
"""

# It names each signal that comes. SIGUSR1 comes last, so it shows that no other is on its way.
SIGNALS = """
import os, signal
numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH, signal.SIGUSR1]
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print(os.environ["OLLAMA_HOST"], os.getpid(), flush=True)
while True:
    print(signal.sigwait(numbers).name, flush=True)
"""


@pytest.fixture
def upstream():
    with field_server(Faults(floor_s=0)) as (url, _):
        yield url


def chat(turns):
    return [sys.executable, "-c", CHAT.replace("{turns}", str(turns))]


def wait_until(is_met):
    deadline_s = time.monotonic() + 60
    while not is_met():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


def proxies_of(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    children = [int(each) for task in tasks for each in (task / "children").read_text().split()]
    return [each for each in children if os.getsid(each) == each]


@contextmanager
def running(upstream, folder):
    command = [*TTFT, "run", "--upstream", upstream, "--", sys.executable, "-c", SIGNALS]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, text=True, process_group=0, **pipes) as process:
        try:
            url, pid = process.stdout.readline().split()
            yield process, url, int(pid)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_it_explains_the_turns_and_leaves_no_trace_in_git_or_the_output(upstream, tmp_path):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    environment = os.environ | {"OPENAI_BASE_URL": f"{upstream}/v1"}
    environment |= {"http_proxy": upstream + "/no-proxy-here", "no_proxy": ""}
    done = ttft("run", "--", *chat(turns=35), cwd=tmp_path, env=environment)
    assert (done.returncode, done.stdout) == (130, "mine\n"), done.stderr
    assert "Interrupted" not in done.stderr
    rows = [line.split() for line in done.stderr.splitlines() if line.strip().startswith("1.")]
    rows = [row for row in rows if row[1][0].isdigit()]
    assert len(rows) == 30
    assert rows[-1][0] == "1.35"
    assert rows[-1][3:] == ["574", "5", "0"]  # The server's counts, which the client never asked.
    (records,) = (tmp_path / "ttft-runs").glob("run-*")
    assert records.name in done.stderr
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path)


def test_each_sdk_reaches_an_upstream_with_a_path(tmp_path, monkeypatch):
    with field_server(Faults()) as (url, seen):
        script = "env | grep -E '^(OPENAI|ANTHROPIC|OLLAMA)_.*=http'; echo; cat"
        command = [*TTFT, "run", "--upstream", f"{url}/llm/v1", "--", "sh", "-c", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
            while line := process.stdout.readline().strip():
                monkeypatch.setenv(*line.split("=", 1))
            with openai.OpenAI(api_key="k") as client, pytest.raises(openai.NotFoundError):
                client.chat.completions.create(model="m", messages=[])
            with anthropic.Anthropic(api_key="k") as client, pytest.raises(anthropic.NotFoundError):
                client.messages.create(model="m", messages=[], max_tokens=1)
            with ollama.Client() as client, pytest.raises(ollama.ResponseError):
                client.chat("m", [])
    paths = ["/llm/v1/chat/completions", "/llm/v1/messages", "/llm/api/chat"]
    assert [each.path for each in seen] == paths


@pytest.mark.parametrize("out", ["/dev/full", "/dev/null/records.jsonl"])
def test_records_that_cant_be_written_cost_neither_the_command_nor_the_summary(
    upstream, tmp_path, out
):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = ttft("run", "--upstream", upstream, "--out", out, *chat(turns=2), env=environment)
    assert (done.returncode, done.stdout) == (130, "mine\n"), done.stderr
    assert f"Can't write {out}" in done.stderr
    assert "2 requests" in done.stderr


@pytest.mark.parametrize(("name", "status"), [("./missing", 127), ("./text", 126), ("./script", 7)])
def test_a_command_starts_or_fails_as_in_a_shell(upstream, tmp_path, name, status):
    (tmp_path / "text").touch()
    (tmp_path / "script").write_text("read status; exit $status")
    (tmp_path / "script").chmod(0o700)
    done = ttft("run", "--upstream", upstream, "--", name, "--json", cwd=tmp_path, input="7\n")
    assert (done.returncode, done.stdout) == (status, "")
    assert not list(tmp_path.glob("ttft-runs/run-*"))


def test_a_crash_in_the_summary_leaves_the_status(upstream, tmp_path):
    script = (
        "import sys; sys.modules['ttft.render.run'] = None; from ttft.cli.main import main; main()"
    )
    command = [sys.executable, "-c", script, "run", "--upstream", upstream, *chat(turns=1)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 130
    assert "The summary failed" in done.stderr


def test_each_signal_comes_once_and_the_proxy_outlives_all(upstream, tmp_path):
    with running(upstream, tmp_path) as (process, url, pid):
        for send in (os.killpg, os.kill):
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                send(process.pid, number)
                assert process.stdout.readline() == f"{number.name}\n"
                process.send_signal(signal.SIGUSR1)
                assert process.stdout.readline() == "SIGUSR1\n"

        (proxy,) = proxies_of(process.pid)
        os.kill(proxy, signal.SIGKILL)
        with urllib.request.urlopen(f"{url}/v1/models", timeout=60) as answer:
            assert answer.status == 200

        os.kill(pid, signal.SIGKILL)
        assert process.wait(60) == -signal.SIGKILL
        said = process.stderr.read()
    assert "started again (1 time)" in said
    assert "No request" in said


def test_no_proxy_is_left_after_a_kill(upstream, tmp_path):
    with running(upstream, tmp_path) as (process, url, _):
        process.kill()
        wait_until(lambda: not is_listening(("127.0.0.1", int(url.rpartition(":")[2]))))


def test_the_command_has_the_terminal(upstream, tmp_path):
    (tmp_path / "signals.py").write_text(SIGNALS)
    ours, theirs = os.openpty()
    shown = b""

    def expect(text):
        nonlocal shown
        while text not in shown:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)
        before, _, shown = shown.partition(text)
        return before

    def resume():
        os.write(ours, b"fg\n")
        expect(b"signals.py")
        wait_until(lambda: ") T " not in Path(f"/proc/{pid}/stat").read_text())

    shell = ["setsid", "--ctty", "bash", "--norc", "--noediting", "+o", "history", "-i"]
    with subprocess.Popen(shell, cwd=tmp_path, stdin=theirs, stdout=theirs, stderr=theirs):
        try:
            line = [*TTFT, "run", "--upstream", upstream, "--", sys.executable, "signals.py\n"]
            os.write(ours, " ".join(line).encode())
            expect(b"/_ttft/\r\n")
            pid = int(expect(b"\r\n").split()[1])
            os.write(ours, b"\x1a")  # Ctrl-Z
            expect(b"signals.py")
            resume()
            os.kill(pid, signal.SIGTSTP)  # As a program in raw mode suspends itself.
            expect(b"signals.py")
            resume()
            termios.tcsetwinsize(ours, (30, 100))
            expect(b"SIGWINCH")
            os.write(ours, b"\x03")  # Ctrl-C
            expect(b"SIGINT")
            os.kill(pid, signal.SIGKILL)
            assert b"SIGINT" not in expect(b"No request")
        finally:
            os.close(ours)
            os.close(theirs)
