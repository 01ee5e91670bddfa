import json
import random
import shlex

import httpx
import pytest

from tests.support.chats import prose
from tests.support.fixes import conversation, fixed, running, saved, trial
from tests.support.processes import proxied, ttft_json


def test_at_a_url_a_field_and_a_mend_that_hide_each_other_are_tried_together(program):
    like = saved(conversation(has_clock=True, cache_prompt=False))
    with running(program) as url:
        result = fixed(url, "--like", like)
    assert result["request_fields"] == {"cache_prompt": None} and result["mends"] == [
        "changing-text"
    ]
    assert result["after_ms"] < result["before_ms"] / 2 and not result["untried"]
    assert shlex.split(result["proxy_command"])[:3] == ["ttft", "proxy", f"http://{url}"]


def test_a_mend_that_is_slower_while_the_cache_is_off_is_tried_with_it_on(program):
    like = saved(conversation(has_clock=True, cache_prompt=False))
    with running(program, "--quirks", "notes-cost") as url:
        result = fixed(url, "--like", like)
    assert trial(result, "mend changing-text")["outcome"] == "slower"
    assert result["confirmed"] and result["mends"] == ["changing-text"]


@pytest.mark.parametrize(("quirks", "trials"), [("", 2), ("tools-first", 3)])
def test_a_change_that_another_fault_hid_is_tried_again(program, quirks, trials):
    rng = random.Random(1)
    tools = [
        {"type": "function", "function": {"name": f"tool{n}", "description": prose(rng, lines=12)}}
        for n in range(5)
    ]
    bodies = conversation(has_clock=True)
    like = saved(body | {"tools": tools[n % 5 :] + tools[: n % 5]} for n, body in enumerate(bodies))
    with running(program, "--quirks", quirks) as url:
        result = fixed(url, "--like", like)
    assert result["mends"] == ["order", "changing-text"]
    assert len(result["trials"]) == trials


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
