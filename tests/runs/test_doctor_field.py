"""The doctor against faults that people have reported. The servers sleep, so cases run together."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from tests.support.charts import assert_doctor_charts_agree
from tests.support.field_server import Faults, field_server
from tests.support.processes import ttft_json
from tests.support.scripted import posted

KEY = "sk-only-for-the-front"
TINY = "--input-tokens 32 --shared-tokens 0"
INSTRUCTIONS = "Answer as a harbour master would. " * 50
SCHEMA = {"type": "json_schema", "json_schema": {"name": "order", "schema": {"type": "object"}}}


def bodies(**fields):
    system = {"role": "system", "content": INSTRUCTIONS}
    questions = [{"role": "user", "content": f"{n} ships wait. Which is first?"} for n in range(4)]
    return [{"messages": [system, question], **fields} for question in questions]


class Case(NamedTuple):
    faults: Faults
    cause: str | None = None
    words: str = ""  # In the finding's evidence or its fix.
    gain_ms: float | None = None
    flags: str = ""
    like: list | None = None
    behind: Faults | None = None


CASES = {
    "slow health": Case(Faults(owner="sglang", health_s=1)),
    "output floor": Case(Faults(least_output_tokens=64, gap_s=0.002)),
    "strict fields": Case(Faults(forbidden_field="stream_options")),
    "schema": Case(
        Faults(schema_s=0.6),
        "request-feature",
        "schema",
        600,
        like=bodies(response_format=SCHEMA, logprobs=True, max_tokens=4096),
    ),
    "changing num_ctx": Case(
        Faults(owner="library", load_s=0.7),
        "model-reload",
        "num_ctx",
        700,
        like=bodies(options={"num_ctx": 4096}) + bodies(options={"num_ctx": 8192}),
    ),
    "blocks": Case(Faults(block_tokens=80, gap_s=0.01), "buffering", "blocks of about 80", 790),
    "whole": Case(Faults(block_tokens=10**6), "buffering", "guardrail", 995),
    "timer": Case(
        Faults(flush_s=0.1, gap_s=0.02), "buffering", "timer", 100, f"--target 60 {TINY}"
    ),
    "gateway's header": Case(Faults(gateway_s=0.4), "gateway", "own header", 400),
    "slow hop": Case(Faults(floor_s=0.21), "gateway", "straight to", 200, behind=Faults()),
    "holding hop": Case(
        Faults(block_tokens=10**6), "buffering", "next hop streams live", behind=Faults()
    ),
    "hybrid": Case(
        Faults(owner="llamacpp", can_rewind=False, token_s=0.0002),
        "no-prefix-cache",
        "--ctx-checkpoints",
        300,
    ),
    "unseen thinking": Case(Faults(unseen_thinking_s=0.5), "unexplained", "thinking"),
    "slow handshake": Case(Faults(fresh_s=0.35), "connection", "Reuse one client", 350),
    "nagle": Case(Faults(reused_s=0.2), "connection", "TCP_NODELAY", 200, f"--target 100 {TINY}"),
    "crawling engine": Case(Faults(owner="llamacpp", floor_s=0.7, token_s=0.015), "long-prompt"),
    "clock": Case(
        Faults(token_s=0.001),
        "long-prompt",
        "ttft lint",
        like=[
            {"messages": [{"role": "system", "content": f"It is 10:0{n}. {INSTRUCTIONS}"}, asked]}
            for n, (_, asked) in enumerate(each["messages"] for each in bodies())
        ],
    ),
    "first compile": Case(Faults(first_s=1.5), "cold-start", "first request", 1500),
}


@pytest.fixture(scope="module")
def examined(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("field") for name in CASES}

    def examine(name):
        case, folder = CASES[name], folders[name]
        flags, seen_behind = ["--budget", 20, "--max-in-flight", 1, *case.flags.split()], None
        with ExitStack() as stack:
            url, seen = stack.enter_context(field_server(case.faults))
            if case.like:
                (folder / "like.json").write_text(json.dumps(case.like))
                flags += ["--like", folder / "like.json"]
            if case.behind:
                url_behind, seen_behind = stack.enter_context(field_server(case.behind))
                flags += ["--behind", url_behind, "-H", f"X-Team-Token: {KEY}"]
            environment = os.environ | {"TTFT_API_KEY": KEY}
            result = ttft_json("doctor", url, "--out", folder / "run", *flags, env=environment)
        return result | {"seen": seen, "seen_behind": seen_behind, "folder": folder / "run"}

    with ThreadPoolExecutor(8) as pool:  # With more, their starts delay the others' requests.
        return dict(zip(CASES, pool.map(examine, CASES), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_the_reported_fault_is_the_first_finding(examined, name):
    case, findings = CASES[name], examined[name]["findings"]
    assert [finding["cause"] for finding in findings[:1]] == ([case.cause] if case.cause else [])
    if case.cause:
        assert case.words in f"{findings[0]['evidence']} {findings[0]['fix']}"
    if case.gain_ms:
        assert findings[0]["gain_ms"] == pytest.approx(case.gain_ms, rel=0.35)


@pytest.mark.parametrize("name", CASES)
def test_the_charts_plot_what_was_recorded(examined, name):
    assert_doctor_charts_agree(examined[name]["folder"] / "records.jsonl")


def test_no_cause_is_named_without_its_evidence(examined):
    for name, result in examined.items():
        causes = {finding["cause"] for finding in result["findings"]}
        assert causes.isdisjoint({"network", "contention"})
        assert ("slow-prefill" in causes) == (name in ("crawling engine", "clock"))
        assert "nginx" not in json.dumps(result["findings"])
        assert "/health" not in [request.path for request in result["seen"]]


def test_the_headline_is_the_wait_of_the_users_own_request(examined):
    result = examined["schema"]
    assert result["reference_is_own_request"] and result["reference_ttfv_ms"] > 500
    assert [finding["why"] for finding in result["findings"]] == ["schema"]
    assert result["reference"]["output_tokens"] == 200


def test_own_requests_are_fresh_capped_and_not_stored(examined):
    result = examined["schema"]
    own = [body for body in posted(result["seen"]) if "harbour" in json.dumps(body)]
    assert {body["messages"][0]["content"] for body in own} == {INSTRUCTIONS}
    assert len({body["messages"][1]["content"] for body in own}) == len(own)
    assert {body["max_tokens"] for body in own} <= {16, 200}  # The latter if it seemed held.
    assert not any("harbour" in path.read_text() for path in result["folder"].iterdir())
    assert ttft_json("report", result["folder"])["findings"] == result["findings"]


def test_a_short_budget_goes_to_the_rate_and_the_cache(examined):
    result = examined["crawling engine"]
    assert result["profile"]["prefix_cache"] is True
    assert result["profile"]["prefill_tokens_per_s"] == pytest.approx(1 / 0.015, rel=0.3)
    assert result["reference_is_extrapolated"] and "not measured" in result["verdict"]


def test_the_next_hop_is_not_sent_the_key(examined):
    result = examined["slow hop"]
    assert all(KEY in json.dumps(request.headers) for request in result["seen"])
    assert posted(result["seen_behind"])
    assert not any(KEY in json.dumps(request.headers) for request in result["seen_behind"])


def test_an_address_that_fails_first_is_named(cli, monkeypatch):
    """Windows takes 2 s to give up on ::1. Here the first address has a full backlog."""
    with field_server(Faults(gap_s=0.001)) as (url, _), ExitStack() as stack:
        port = int(url.rpartition(":")[2])
        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        stack.enter_context(socket.create_connection(silent.getsockname()))
        addresses = [silent.getsockname(), ("127.0.0.1", port)]
        found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", each) for each in addresses]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
        flags = ("--json", "--budget", 3, "--connect-timeout", 0.8, "--max-in-flight", 1)
        findings = cli("doctor", f"localhost:{port}", *flags).json["findings"]
    assert (findings[0]["cause"], findings[0]["why"]) == ("connection", "dead-address")
    assert "Use 127.0.0.1" in findings[0]["fix"]
