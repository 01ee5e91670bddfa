import json
import os
import random
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.chats import chat_body, prose
from tests.support.processes import TTFT, proxied, ttft, ttft_json
from ttft.net.endpoint import EndpointOptions
from ttft.runs.doctor.budget import Caps
from ttft.runs.fix import fixing, host
from ttft.runs.fix.fixing import FixSettings
from ttft.workload.script import Script, ScriptLine

STAND_IN = Path(__file__).parents[1] / "support" / "tunable_server.py"
LONE = ("--input-tokens", 400, "--shared-tokens", 0)


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "llama-server"
    path.write_text(f"#!{sys.executable} -IS\n{STAND_IN.read_text()}")
    path.chmod(0o755)
    return str(path)


@contextmanager
def running(program, *flags):
    with subprocess.Popen([program, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def conversation(has_clock=False, **fields):
    rng, history, bodies = random.Random(0), [], []
    rules = prose(rng, lines=60)
    for turn in range(8):
        history.append(("user", prose(rng, lines=1)))
        system = f"It is 10:{turn:02}.\n{rules}" if has_clock else rules
        bodies.append(chat_body("openai-chat", system, history) | fields)
        history.append(("assistant", "Yes."))
    return bodies


def saved(bodies):
    Path("traffic.jsonl").write_text("".join(json.dumps(each) + "\n" for each in bodies))
    return "traffic.jsonl"


def fixed(*arguments):
    done = ttft("fix", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def kept(result):
    return [each["change"] for each in result["trials"] if each["kept"]]


def trial(result, change):
    return next(each for each in result["trials"] if each["change"] == change)


def test_two_faults_are_found_and_the_gain_is_what_the_server_owes(program):
    key, log = "sk-0123456789abcdefghij", Path("server.log")
    own = [program, "--flash-attn", "off", "--no-cache-prompt", "--api-key", key, "--log-file", log]
    result = fixed("--input-tokens", 800, "--shared-tokens", 400, "--out", "out", "--", *own)
    assert kept(result) == ["without --no-cache-prompt", "-fa on"]
    assert result["command"] == [
        program,
        "--api-key",
        "REDACTED",
        "--log-file",
        str(log),
        "-fa",
        "on",
    ]
    cache = trial(result, "without --no-cache-prompt")
    assert cache["interval_ms"][0] > 0
    assert cache["predicted_ms"] == pytest.approx(cache["measured_ms"], rel=0.5)
    # Words average six characters, and so a token and a half. Only half of them are new.
    assert result["before_ms"] - result["after_ms"] == pytest.approx(210, rel=0.2)
    assert result["confirmed"] and result["server_starts"] <= 12
    assert not log.exists()
    assert not any(key in each.read_text() for each in Path("out").iterdir())
    assert ttft_json("report", "out/after.jsonl")["failed"] == 0


def test_a_server_that_is_set_well_is_left_as_it_is(program):
    result = fixed(*LONE, "--", program)
    assert result["command"] == [program] and result["before_ms"] == result["after_ms"]
    assert trial(result, "-fa off")["outcome"] == "slower" and not kept(result)


@pytest.mark.parametrize(
    ("quirk", "outcome", "note"),
    [
        ("refuses", "failed", "did not start. llama_init: error: flash attention needs another"),
        ("dies", "failed", "died. ggml_abort: fatal error"),
        ("truncates", "too costly", "only part of each prompt"),
        ("drawls", "too costly", "gap between tokens grows"),
    ],
)
def test_a_change_with_a_catch_is_not_kept(program, quirk, outcome, note):
    result = fixed(*LONE, "--", program, "-fa", "off", "-tb", host.usable_cpus(), "--quirks", quirk)
    assert not kept(result)
    assert trial(result, "-fa on")["outcome"] == outcome and note in trial(result, "-fa on")["note"]


def test_an_slo_sets_other_terms_and_a_target_ends_the_search(program):
    terms = ("--slo", "itl.p50<100ms", "--target", 80)
    result = fixed(*LONE, *terms, "--", program, "-fa", "off", "--quirks", "drawls")
    assert [each["change"] for each in result["trials"]] == kept(result) == ["-fa on"]
    assert result["slo"]["met"] and result["meets_target"]


def test_requests_that_come_together_get_slots(program):
    result = fixed(*LONE, "--concurrency", 4, "--target", 70, "--", program, "-np", 1)
    assert kept(result) == ["-np 4 -kvu"]


def test_thinking_off_is_measured_and_only_offered(program):
    result = fixed(*LONE, "--", program, "--quirks", "thinks")
    offer = trial(result, "--reasoning off")
    assert offer["outcome"] == "offered" and offer["measured_ms"] > 30
    assert result["command"] == [program, "--quirks", "thinks"]


def test_at_a_url_a_field_and_a_mend_that_hide_each_other_are_tried_together(program):
    like = saved(conversation(has_clock=True, cache_prompt=False))
    with running(program) as url:
        result = fixed(url, "--like", like)
    assert result["request_fields"] == {"cache_prompt": None} and result["mends"] == [
        "changing-text"
    ]
    assert result["after_ms"] < result["before_ms"] / 2 and not result["untried"]
    assert shlex.split(result["proxy_command"])[:3] == ["ttft", "proxy", f"http://{url}"]


def test_a_change_that_another_fault_hid_is_tried_again(program):
    rng = random.Random(1)
    tools = [
        {"type": "function", "function": {"name": f"tool{n}", "description": prose(rng, lines=12)}}
        for n in range(5)
    ]
    bodies = conversation(has_clock=True)
    like = saved(body | {"tools": tools[n % 5 :] + tools[: n % 5]} for n, body in enumerate(bodies))
    with running(program) as url:
        result = fixed(url, "--like", like)
    assert result["mends"] == ["order", "changing-text"]
    assert len(result["trials"]) == 3


def test_the_command_that_the_doctor_prints_runs_as_it_is(program):
    like = saved(conversation(cache_prompt=False))
    with running(program, "--no-cache-prompt") as url:
        found = ttft_json("doctor", url, "--like", like, "--budget", 6, "--target", 10)
    (command,) = (each for each in found["fix_commands"] if each["placeholders"])
    words = shlex.split(command["command"])
    assert words[-2:] == ["llama-server", "YOUR_ARGUMENTS"]
    result = fixed("--target", 20, *words[2:-2], program, "--no-cache-prompt")
    assert result["confirmed"] and result["command"] == [program]


def test_the_command_that_diagnose_prints_runs_as_it_is_and_holds_no_key(program):
    key = "sk-0123456789abcdefghij"
    with running(program) as url:
        with proxied(f"{url}?key={key}", "--keep-prompts", "--out", "my traffic.jsonl") as proxy:
            for body in conversation(has_clock=True):
                httpx.post(f"{proxy.url}/v1/chat/completions", json=body | {"stream": True})
        commands = ttft_json("diagnose", "my traffic.jsonl", "--target", 10)["fix_commands"]
        assert key not in json.dumps(commands)
        result = fixed(*shlex.split(commands[0]["command"])[2:])
    assert result["mends"] == ["changing-text"]


def test_the_cap_on_tokens_holds(program):
    like = saved(conversation(has_clock=True))
    with running(program) as url:
        result = fixed(url, "--like", like, "--max-total-tokens", 12_000)
    assert not result["trials"] and "--max-total-tokens" in result["untried"][0]["why"]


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
