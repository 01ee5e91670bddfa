"""The command as a user runs it: its files, its page and its messages."""

import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.processes import proxied
from tests.support.raw_http import eventually
from ttft.workload.text import WORDS

CHAT = "/v1/chat/completions"
SLOW_PREFILL = "--prefix-cache --per-prompt-token-us 400"


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def send(url, prompts, model="m"):
    def ask(texts):
        messages = [{"role": "user", "content": text} for text in texts]
        body = {"model": model, "messages": messages, "stream": True, "max_tokens": 3}
        assert client.post(url + CHAT, json=body).is_success

    with httpx.Client() as client, ThreadPoolExecutor(12) as pool:
        ask(prompts[0])
        list(pool.map(ask, prompts[1:]))


PROMPTS = {
    "messages[0].content": lambda n: [f"Now: {n}. {words(1200, 0)} For {n}.", words(9, n)],
    "messages[1].content": lambda n: [words(300, 0), f"{n} " + "Be brief. " * 600, words(9, n)],
    "stable": lambda n: [words(1200, 0), words(9, n)],
    "unrelated": lambda n: [words(1200, n)],
    "passages": lambda n: [" ".join(words(200, p) for p in random.Random(n).sample(range(40), 6))],
}


@pytest.mark.parametrize("name", PROMPTS)
def test_diagnose_names_the_message_in_which_the_prefix_broke(truth, proxy, cli, tmp_path, name):
    running = proxy(truth(SLOW_PREFILL).url)
    send(running.url, [PROMPTS[name](n) for n in range(1, 14)])
    stored = msgspec.json.Encoder().encode_lines(running.records(13))
    assert words(4, 0).encode() not in stored
    (tmp_path / "r.jsonl").write_bytes(stored)
    findings = cli("diagnose", "r.jsonl", "--json").json["findings"]
    if name.startswith("messages"):
        assert (findings[0]["cause"], findings[0]["where"]) == ("unstable-prefix", name)
        assert findings[0]["gain_ms"] == pytest.approx(480, rel=0.25)
    else:
        assert "unstable-prefix" not in [finding["cause"] for finding in findings]


def test_files_rotate_and_kept_prompts_serve_lint_and_replay(truth, cli, tmp_path):
    server, flags = truth("--prefix-cache"), ("--rotate-at", 0.02, "--keep-prompts")
    with proxied(server.url, *flags, "--out", tmp_path / "out/r.jsonl") as running:
        send(running.url, [PROMPTS["messages[0].content"](n) for n in range(40)])
    assert len(list((tmp_path / "out").iterdir())) > 2 and "40 requests" in running.said[-1]
    assert cli("report", "out", "--json").json["requests"] == 40
    largest = max((tmp_path / "out").iterdir(), key=lambda path: path.stat().st_size)
    assert cli("lint", largest, "--json").json["findings"][0]["where"] == "messages[0].content"
    replayed = cli("bench", server.url, "--trace", largest, "--json").json
    assert (replayed["requests"], replayed["failed"]) == (len(largest.read_text().splitlines()), 0)


def test_a_signal_lets_an_answer_finish(truth, tmp_path):
    body = {"prompt": "Hi", "stream": True, "max_tokens": 200}
    with (
        proxied(truth().url, "--out", tmp_path / "r.jsonl") as running,
        httpx.stream("POST", f"{running.url}/v1/completions", json=body) as response,
    ):
        running.process.send_signal(signal.SIGTERM)
        assert response.read().endswith(b"[DONE]\n\n") and running.process.wait(10) == 0
    assert '"output_tokens":200' in (tmp_path / "r.jsonl").read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_live_page_in_a_browser(stack, truth, tmp_path):
    urls, hostile = [truth(SLOW_PREFILL).url for _ in range(2)], "<img src=x onerror=alert(1)>"
    running = stack.enter_context(proxied(*urls, "--page-key", "k3y", cwd=tmp_path))
    browser = stack.enter_context(sync_playwright()).chromium.launch(
        executable_path=shutil.which("chromium"),
        args=["--disable-background-networking", *(["--no-sandbox"] if os.geteuid() == 0 else [])],
    )
    page, errors = browser.new_page(http_credentials={"username": "", "password": "k3y"}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(f"{running.url}/_ttft")
    expect(page.locator("h1")).to_contain_text("No model call")
    send(running.url, [PROMPTS["messages[0].content"](n) for n in range(13)], hostile)
    expect(page.locator("h1")).to_contain_text("so the cache misses", timeout=20_000)
    expect(page.locator(".js-plotly-plot")).to_have_count(2)
    expect(page.locator("#upstreams tr")).to_have_count(3)
    assert hostile in page.inner_text("main") and not page.locator("main img").count()
    assert errors == []
    browser.close()


def test_the_page_and_metrics_need_a_key_off_loopback(truth, proxy):
    server = truth()
    keyed, open_one = proxy(server.url, page_key="k3y"), proxy(server.url)
    send(keyed.url, [["Hi"]])
    eventually(lambda: keyed.proxy.recorder.requests)

    def get(running, route, **headers):
        return httpx.get(f"{running.url}/_ttft/{route}", headers=headers)

    assert [get(keyed, route).status_code for route in ("", "metrics", "health")] == [401, 401, 200]
    assert get(keyed, "metrics", Authorization="Bearer wrong").status_code == 401
    metrics = get(keyed, "metrics", Authorization="Bearer k3y").text
    assert f'first_token_seconds_count{{upstream="{server.url[7:]}"}} 1' in metrics
    assert get(open_one, "metrics").is_success
    assert get(open_one, "metrics", Host="rebound.test").status_code == 403
    open_one.proxy._pages._is_on_loopback = False  # No test listens off loopback.
    assert [get(open_one, route).status_code for route in ("", "metrics")] == [403, 403]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("localhost:1 localhost:1", "given twice"),
        ("localhost:1 https://api.openai.com", "--fallback"),
        ("localhost:8100", "own address"),
        ("localhost:1 --hedge 5%", "needs --first-token-deadline"),
        ("localhost:1 --first-token-deadline 1s", "needs a second upstream"),
        ("localhost:1 --fallback localhost:2 --fallback-key-env sk-pasted", "variable that is set"),
        ("ftp://localhost", "not a URL"),
        ("localhost:1 --port 0 --out .", "Can't write"),
    ],
)
def test_bad_usage(cli, arguments, words):
    outcome = cli("proxy", *arguments.split())
    assert outcome.status == 2 and words in outcome.words and "sk-pasted" not in outcome.words
