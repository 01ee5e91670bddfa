"""The live page with 2,000 turns of 100,000 tokens: its speed, its size, and the proxy's memory.

python -m benchmarks.live_page [agents unrelated flood]
"""

import os
import random
import re
import shutil
import statistics
import sys
import time
from pathlib import Path

import httpx
import msgspec
from playwright.sync_api import sync_playwright

from benchmarks.proxy import proxy
from tests.support.processes import truth_server, ttft_json
from ttft.workload.text import WORDS

TURNS = 2000
UPDATES = 7
MESSAGES = 200
MESSAGE_CHARS = 2000  # So a prompt has 400,000 characters, which is about 100,000 tokens.
TURNS_A_CONVERSATION = 250
_DRAW = random.Random(0)
_TEXT = " ".join(_DRAW.choices(WORDS, k=400_000))
# Fetches, patches and lays out as the page itself does, and times each.
_TIMED_UPDATE = """async () => {
  const digests = [...main.querySelectorAll("[data-digest]")].map(each => each.dataset.digest);
  const asked = performance.now();
  const text = await fetchText(`update?has=${digests.join(",")}`);
  const answered = performance.now();
  show(new DOMParser().parseFromString(text, "text/html").querySelector("main"));
  main.getBoundingClientRect();
  return [answered - asked, text.length / 1000, performance.now() - answered];
}"""


def message(role, chars=MESSAGE_CHARS):
    start = _DRAW.randrange(len(_TEXT) - chars)
    return {"role": role, "content": f"{_DRAW.random()} {_TEXT[start : start + chars]}"}


def agents():
    """Long conversations whose system prompt has a clock, so that every turn has a cause."""
    while True:
        system = message("system", 10 * MESSAGE_CHARS)["content"]
        history = [message(("user", "assistant")[n % 2]) for n in range(MESSAGES - 11)]
        for turn in range(TURNS_A_CONVERSATION):
            yield [{"role": "system", "content": f"It is {turn} s past.\n{system}"}, *history]
            history += [message("assistant", 50), message("user", 50)]


def unrelated():
    """Nothing is shared, which is the worst case for memory."""
    while True:
        yield [message("user") for _ in range(MESSAGES)]


def family(pid):
    children = Path(f"/proc/{pid}/task").glob("*/children")
    return [pid, *(int(child) for each in children for child in each.read_text().split())]


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


def cpu_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def timed_get(client, url):
    started_s = time.perf_counter()
    size_bytes = len(client.get(url).raise_for_status().content)
    return f"{1000 * (time.perf_counter() - started_s):,.0f} ms, {size_bytes / 1000:,.0f} kB"


def in_a_browser(url, send):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-background-networking", "--no-sandbox"],
        )
        page = browser.new_page()
        page.add_init_script("Object.defineProperty(document, 'hidden', {value: true})")
        started_s = time.perf_counter()
        page.goto(url)
        print(f"  loaded in Chromium: {time.perf_counter() - started_s:.1f} s")
        for name, before in (("after a new turn", send), ("with no news", lambda: None)):
            samples = []
            for _ in range(UPDATES):
                before()
                samples.append(page.evaluate(_TIMED_UPDATE))
            answer_ms, size_kb, browser_ms = map(statistics.median, zip(*samples, strict=True))
            print(
                f"  an update {name}: {answer_ms:.0f} ms, {size_kb:.0f} kB, "
                f"then {browser_ms:.0f} ms in the browser"
            )
        browser.close()


def watch(prompts):
    with (
        truth_server("--ttft-ms 0 --itl-ms 0") as truth,
        proxy(truth.url, "--quiet") as running,
        httpx.Client(timeout=120) as client,
    ):

        def send():
            body = {"model": "m", "messages": next(prompts), "stream": True, "max_tokens": 2}
            url, headers = f"{running.url}/v1/chat/completions", {"x-request-id": "last"}
            content = msgspec.json.encode(body)
            client.post(url, content=content, headers=headers).raise_for_status()

        for _ in range(TURNS):
            send()
        url = f"{running.url}/_ttft/"
        print("  the first visit, which reads every record:", timed_get(client, url))
        print("  a later visit:", timed_get(client, url))
        newest = re.search(r'class="turn [^>]*data-id="([^"]*)"', client.get(url).text)[1]
        print(
            "  a difference:",
            timed_get(client, httpx.URL(f"{url}difference", params={"id": newest})),
        )
        in_a_browser(url, send)
        peaks_mib = [peak_mib(pid) for pid in family(running.process.pid)]
        print(f"  peak memory: {sum(peaks_mib)} MiB, by process {peaks_mib}")


def flood(requests=3000):
    """What the lines cost under heavy load, in all of the proxy's processes."""
    for flags in ([], ["--quiet"]) * 2:
        with truth_server("--ttft-ms 20 --itl-ms 2") as truth, proxy(truth.url, *flags) as running:
            load = ["--concurrency", 64, "--requests", requests, "--out", os.devnull]
            ttft_json("bench", running.url, *load, "--output-tokens", 16)
            relay_s, *others_s = map(cpu_s, family(running.process.pid))
        name = "with --quiet" if flags else "with lines"
        print(f"  {name}: {relay_s:.2f} s of CPU in the relay, {sum(others_s):.2f} s beside it")


PARTS = {"agents": lambda: watch(agents()), "unrelated": lambda: watch(unrelated()), "flood": flood}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(part)
        PARTS[part]()
