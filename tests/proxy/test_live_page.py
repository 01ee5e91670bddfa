"""The live page as its reader meets it, and the lines that the proxy prints."""

import asyncio
import itertools
import os
import shutil
import socket
import sys
import threading

import httpx
import msgspec
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.proxy.test_command import CHAT, words
from tests.support.processes import proxied
from ttft.cli.output import say_if_room
from ttft.diagnose.turns.turn import ExplainedTurn
from ttft.proxy import request_lines
from ttft.proxy.request_lines import LINES_AT_ONCE, RequestLines
from ttft.render.turns import TURN_HEADER, turn_line

PATIENCE_MS = 30_000
HOSTILE = "<img src=x onerror=alert(1)>"
KEY, PASTED_KEY = "dummy-of-the-client", "sk-" + "a1" * 12


def turn_body(number):
    """Its system prompt has a clock."""
    system = f"Be brief.\nIt is 12:{number:02}. {HOSTILE} {KEY} {PASTED_KEY}\n{words(400, 0)}"
    messages = [{"role": "system", "content": system}]
    for earlier in range(1, number):
        messages.append({"role": "user", "content": words(20, earlier)})
        messages.append({"role": "assistant", "content": words(20, -1000 - earlier)})
    messages.append({"role": "user", "content": words(20, number)})
    return {"model": "m", "messages": messages, "stream": True, "max_tokens": 2}


@pytest.fixture
def talk(stack):
    client, numbers = stack.enter_context(httpx.Client(timeout=60)), itertools.count(1)

    def talk(url, turns):
        for number in itertools.islice(numbers, turns):
            headers = {"x-request-id": f"r{number}", "authorization": f"Bearer {KEY}"}
            client.post(url + CHAT, json=turn_body(number), headers=headers).raise_for_status()

    return talk


@pytest.fixture
def page(stack):
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    browser = stack.enter_context(sync_playwright()).chromium.launch(
        executable_path=shutil.which("chromium"),
        args=["--disable-background-networking", *(["--no-sandbox"] if os.geteuid() == 0 else [])],
    )
    stack.callback(browser.close)
    page, errors = browser.new_page(viewport={"width": 420, "height": 700}), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert errors == []


def shows(locator, text):
    expect(locator).to_contain_text(text, timeout=PATIENCE_MS)


PLACE = """() => ({
  open: [...document.querySelectorAll("[open]")].map(row => row.dataset.id),
  focus: document.activeElement.parentElement.dataset.id,
  top: Math.round(document.activeElement.getBoundingClientRect().top),
  sideways: document.querySelector("#upstreams").parentElement.scrollLeft,
  zoom: document.querySelector(".chart")._fullLayout.xaxis.range,
  selection: getSelection().toString(),
})"""


def test_the_page_keeps_the_readers_place_while_traffic_flows(truth, talk, page, tmp_path):
    server = truth("--prefix-cache --per-prompt-token-us 100")
    with proxied(server.url, "--ask-usage", "--quiet", cwd=tmp_path) as running:
        page.goto(f"{running.url}/_ttft/")
        shows(page.locator("pre"), f"export OPENAI_BASE_URL={running.url}/v1")
        shows(page.locator("#upstreams"), "not tried yet")
        talk(running.url, 4)
        shows(page.locator("main"), "4 requests")
        assert page.locator("[open]").count() == 0

        chart = page.locator(".chart").first
        chart.scroll_into_view_if_needed()
        box = chart.locator(".nsewdrag").bounding_box()
        page.mouse.move(box["x"] + 30, box["y"] + 30)
        page.mouse.down()
        page.mouse.move(box["x"] + 150, box["y"] + 100, steps=4)
        page.mouse.up()
        page.wait_for_function("() => !document.querySelector('.chart').layout.xaxis.autorange")
        page.locator("#upstreams").evaluate("table => table.parentElement.scrollLeft = 40")
        row = page.locator(".turn[data-id=r3]")
        row.locator("summary").click()
        shows(row.locator(".lines .removed"), "It is 12:02.")
        shows(row.locator(".changed .added"), f"It is 12:03. {HOSTILE} [redacted] [redacted]")
        assert row.locator(".added mark").inner_text() == "3" and not page.locator("img").count()
        page.locator(".conversation h3").evaluate("h => getSelection().selectAllChildren(h)")
        before = page.evaluate(PLACE)
        assert (before["open"], before["focus"], before["sideways"]) == (["r3"], "r3", 40)
        assert "4 turns" in before["selection"]

        for total in (18, 32):  # Enough for the open row's neighbours to fold away.
            talk(running.url, 14)
            shows(page.locator("main"), f"{total} requests")
        after = page.evaluate(PLACE)
        assert after == before | {"top": pytest.approx(before["top"], abs=2)}
        chart.scroll_into_view_if_needed()
        page.wait_for_function("() => document.querySelector('.chart').data[0].x.length == 32")
        assert page.evaluate(PLACE)["zoom"] == before["zoom"]
        shows(page.locator("#status"), "The text that you selected is held")
        page.evaluate("getSelection().removeAllRanges()")
        shows(page.locator(".conversation h3"), "32 turns")

        expect(page.locator(".turn[data-id=r15]")).to_be_hidden()
        page.get_by_role("button", name="Show all turns").click()
        expect(page.locator(".turn[data-id=r15]")).to_be_visible()
        server.process.terminate()
        server.process.wait()
        assert httpx.post(running.url + CHAT, json=turn_body(33)).status_code == 502
        shows(page.locator("h1"), f"{server.url[7:]} is down")
        assert not any(advice in page.inner_text("main") for advice in ("--shared", "ttft lint"))
    shows(page.locator("#status"), "The proxy does not answer")
    assert all(b"It is 12" not in path.read_bytes() for path in tmp_path.rglob("*.jsonl"))


def test_who_may_read_prompts_and_what_an_update_leaves_out(truth, proxy, talk):
    running = proxy(truth("--prefix-cache").url)
    talk(running.url, 2)
    running.records(2)

    def get(route, **headers):
        return httpx.get(f"{running.url}/_ttft/{route}", headers=headers, timeout=60)

    shown = get("difference?id=r2")
    assert "Be brief." in shown.text and KEY not in shown.text and HOSTILE not in shown.text
    assert "access-control-allow-origin" not in shown.headers
    assert get("difference?id=r2", Host="rebound.test").status_code == 403
    assert get("difference?id=r2", **{"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert get("difference?id=gone").status_code == 404
    passed_on = get("difference?id=r2", **{"X-Forwarded-For": "192.0.2.1"}).text
    assert "Be brief." not in passed_on and "changed somewhere between bytes 0 and" in passed_on

    whole = get("update").text
    digests = [each.partition('"')[0] for each in whole.split('data-digest="')[1:]]
    again = get(f"update?has={','.join(digests)}").text
    assert "Be brief." not in whole and 'class="turn ' in whole and "data-figure" in whole
    assert 'class="turn ' not in again and "data-figure" not in again


def test_a_request_shows_while_it_waits(stack, proxy):
    silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    running = proxy(f"http://127.0.0.1:{silent.getsockname()[1]}")
    asking = threading.Thread(
        target=httpx.post, args=[running.url + CHAT], kwargs={"json": turn_body(1), "timeout": 60}
    )
    asking.start()
    with silent.accept()[0]:
        text = httpx.get(f"{running.url}/_ttft/", timeout=60).text
    asking.join()
    assert "so far" in text and "tokens for m is at 127.0.0.1" in text and "no answer yet" in text
    running.records(1)
    assert not running.proxy.recorder.under_way


def test_the_lines_are_those_of_diagnose(truth, talk, cli, tmp_path):
    with proxied(truth("--prefix-cache").url, "--ask-usage", "--out", tmp_path / "r.jsonl") as run:
        talk(run.url, 3)
    turns = msgspec.convert(
        cli("diagnose", "r.jsonl", "--turns", "--json").json["turns"], list[ExplainedTurn]
    )
    header, *lines = run.said[-1].splitlines()[:4]
    assert header == TURN_HEADER and lines == list(map(turn_line, turns))
    assert turns[-1].recomputed_tokens


@pytest.mark.parametrize("is_read", [True, False])
def test_lines_past_the_limit_or_unread_are_counted(is_read, monkeypatch):
    class Echo:
        async def lines(self, serials):
            return "header", list(map(str, serials))

    def print_line(text):
        said.append(text)
        return is_read or text.startswith("No line")

    async def flood():
        lines = RequestLines(Echo(), print_line)
        lines.start()
        for serial in range(1000):
            lines.on_request(serial)
        await lines.finish()

    said = []
    monkeypatch.setattr(request_lines, "LINES_A_SECOND", 0)
    asyncio.run(flood())
    assert said[1:-1] == list(map(str, range(LINES_AT_ONCE)))
    left_out = "950" if is_read else "1,000"
    assert said[-1].startswith(f"No line for {left_out} requests")


def test_a_full_pipe_blocks_nothing(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stderr", pipe)
        were_said = [say_if_room("word " * 100) for _ in range(10_000)]
        monkeypatch.undo()
    assert were_said[0] and not were_said[-1]


@pytest.mark.parametrize("keeps_prompts", [True, False])
def test_a_saved_page_draws_the_same_turns(truth, proxy, talk, cli, tmp_path, keeps_prompts):
    running = proxy(truth("--prefix-cache").url, keeps_prompts=keeps_prompts, asks_usage=True)
    talk(running.url, 3)
    (tmp_path / "r.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(running.records(3)))
    assert cli("diagnose", "r.jsonl", "--html", "page.html").status == 0
    text = (tmp_path / "page.html").read_text()
    assert text.count('<details class="turn ') == 3 and '<i class="recomputed" style' in text
    assert "Compared with turn 2 of conversation 1" in text and PASTED_KEY not in text
    assert ("It is 12:0<mark>3</mark>" in text) == keeps_prompts
    assert ("by fingerprints alone" in text) != keeps_prompts
