"""What a user sees of the mends: lines, summaries, files, metrics and the page."""

import html
import re
import shlex
import sys

import httpx
import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.diagnose.test_mend_offers import field_records
from tests.proxy.test_mending import CHAT, RULES, bodies, caching, clock
from tests.support.processes import proxied, ttft
from tests.support.scripted import scripted
from ttft.apis.known import api_named
from ttft.mend.mender import Mender
from ttft.mend.names import Mend
from ttft.mend.showing import before_and_after
from ttft.record.record import WARMING, Mending, Record, SideCall
from ttft.render.conversations import KnownPrompt, mended_blocks
from ttft.render.html import fragment_of
from ttft.render.run import run_report
from ttft.servers.known import UNKNOWN

KEY = "dummy-of-the-client"
CLOCK_CLIENT = """
import json, os, urllib.request
messages = [None]
for turn in range(4):
    rules = "".join(f"Rule {n}: be brief.\\n" for n in range(200))
    messages[0] = {"role": "system", "content": f"It is 10:0{turn}.\\n{rules}"}
    messages.append({"role": "user", "content": f"Question {turn}"})
    body = json.dumps({"model": "m", "messages": messages, "stream": True})
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    urllib.request.urlopen(url, body.encode()).read()
    messages.append({"role": "assistant", "content": "Hi"})
"""


@pytest.fixture
def upstream(stack):
    return stack.enter_context(scripted({CHAT: caching()}))[0]


def talk(url, system_at=clock):
    with httpx.Client(base_url=url) as client:
        for number, body in enumerate(bodies(system_at, turns=4)):
            headers = {"x-request-id": f"r{number}", "authorization": f"Bearer {KEY}"}
            client.post(CHAT, json=body, headers=headers).raise_for_status()


def samples(url):
    page = httpx.get(f"{url}/_ttft/metrics").text
    return {
        (each.name.removeprefix("ttft_proxy_"), *sorted(each.labels.values())): each.value
        for family in text_string_to_metric_families(page)
        for each in family.samples
    }


def test_every_report_gives_the_tokens_of_the_records(upstream, cli, rows, tmp_path):
    with proxied(upstream, "--mend-only", "changing-text", "--out", tmp_path / "r.jsonl") as run:
        talk(run.url)
        page = httpx.get(f"{run.url}/_ttft/", timeout=60).text
        metrics = samples(run.url)
    lines = (tmp_path / "r.jsonl").read_bytes().splitlines()
    records = [msgspec.json.decode(line, type=Record) for line in lines]
    spared = [each.mends[0].spared_tokens if each.mends else None for each in records]
    total = sum(spared[1:])
    assert spared[0] is None and total > 4000

    assert f"The mend changing-text spared {total:,} tokens in 3 requests." in run.said[-1]
    assert f"mended: changing-text (spared {spared[-1]:,})" in run.said[-1]
    assert metrics["spared_tokens_total", "changing-text"] == total
    assert metrics["mended_requests_total", "changing-text"] == 3
    assert f"changing-text 3 {total:,}" in cli("diagnose", "r.jsonl", "--html", "p.html").words
    for text in (page, (tmp_path / "p.html").read_text()):
        assert f">{total:,}</td>" in text and f"{total:,} tokens spared by mends" in text
    result = cli("diagnose", "r.jsonl", "--turns", "--json").json
    assert result["mends"] == [{"name": "changing-text", "requests": 3, "spared_tokens": total}]
    assert result["turns"][-1]["mends"] == [{"name": "changing-text", "spared_tokens": spared[-1]}]
    for column in ("spared_tokens", "spared:changing-text"):
        assert [row[column] for row in rows("r.jsonl")] == spared


def test_the_page_shows_before_and_after_to_those_who_may_read_prompts(upstream, proxy):
    running = proxy(upstream, mends=frozenset([Mend.CHANGING_TEXT]))
    talk(running.url, lambda turn: f"Time: 10:{turn:02} <b> {KEY}\n{RULES}")
    running.records(4)

    def get(request_id, **headers):
        url = f"{running.url}/_ttft/difference?id={request_id}"
        return httpx.get(url, headers=headers, timeout=60).text

    text = get("r3")
    assert KEY not in text and "<b>" not in text and "Before" not in get("r0")
    marked = re.findall(r'<div class="(removed|added)"[^>]*>(.*)</div>', text)
    lines = [(fate, html.unescape(re.sub("</?mark>", "", line))) for fate, line in marked]
    assert lines[:2] == [
        ("removed", "Time: 10:03 <b> [redacted]"),
        ("added", "[Part 1 is given later.]"),
    ]
    passed_on = get("r3", **{"X-Forwarded-For": "192.0.2.1"})
    assert "10:03" not in passed_on and "What the mends changed" in passed_on


def test_old_notes_do_not_crowd_out_the_current_one():
    mender, api = Mender([Mend.CHANGING_TEXT]), api_named("openai-chat")
    for body in bodies(clock, turns=30):
        mended = mender.mend(api, body, "m", None, UNKNOWN)
    prompt = KnownPrompt([], [], mended=before_and_after(body, mended.body))
    text = fragment_of(mended_blocks(prompt, ""))
    assert text.count("10:29") == 2 and "10:15" not in text and "more parts, not shown" in text


def warmed_traffic(host):
    def warming(due_at, **cost):
        return SideCall(due_at=due_at, e2e_ms=500, kind=WARMING, host=host, model="m", **cost)

    records = [Record(id=str(n), due_at=10 * n, ttft_ms=50, host=host, model="m") for n in range(3)]
    for record in records:
        record.input_tokens, record.cached_tokens = 1400, 1300
    records[1].mends = [Mending("warm-ahead", 300)]
    calls = [
        warming(1, input_tokens=1300, cached_tokens=1000),
        warming(2, input_tokens=20),
        warming(11, was_cancelled=True),
        warming(21, input_tokens=1700, cached_tokens=1300),
        SideCall(due_at=3, e2e_ms=900, kind="embeddings", host=host, model="m"),
    ]
    return records, calls


@pytest.mark.parametrize("host", ["localhost:8080", "api.anthropic.com"])
def test_what_warming_cost(cli, rows, tmp_path, host):
    records, calls = warmed_traffic(host)
    (tmp_path / "r.jsonl").write_bytes(msgspec.json.Encoder().encode_lines([*records, *calls]))
    words = cli("diagnose", "r.jsonl", "--turns").words
    assert "took 4 requests (1 cancelled) and 2.00 s" in words
    assert "computed up to 720 tokens. That leaves out 1 request with no count." in words
    assert "mended: warm-ahead (spared 300); warming computed 320" in words
    is_billed = "bills for 4 requests: 720 input tokens, and 2,300 at its price" in words
    assert is_billed == (host == "api.anthropic.com")
    assert cli("diagnose", "r.jsonl", "--json").json["warming"]["computed_tokens"] == 720
    assert [row["warming_tokens"] for row in rows("r.jsonl")] == [None, 320, 0]


def test_a_wait_that_a_mend_chose_is_no_busy_server(cli, tmp_path):
    lines = []
    for number in range(12):
        at, host = 10.0 * number, "localhost:8080"
        side = Record(id=f"s{number}", due_at=at, ttft_ms=1050, admission_ms=1000, host=host)
        side.mends = [Mending("side-requests", 0)]
        lines += [
            side,
            SideCall(due_at=at + 2, e2e_ms=2000, kind=WARMING, host=host),
            Record(id=f"t{number}", due_at=at + 2.5, ttft_ms=1550, admission_ms=1500, host=host),
        ]
    (tmp_path / "r.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(lines))
    result = cli("diagnose", "r.jsonl", "--turns", "--json").json
    assert [(each["cause"], each["why"]) for each in result["findings"]] == [("queueing", WARMING)]
    assert result["turns"][-1]["why"] == "waited 1.50 s for warming to end"


def test_the_metrics_count_warming_alone(upstream, proxy):
    running = proxy(upstream, mends=frozenset([Mend.WARM_AHEAD]))
    for call in warmed_traffic("host")[1]:
        running.proxy.recorder.keep_side_call(call)
    metrics = samples(running.url)
    assert metrics["warming_requests_total", "host", "ok"] == 3
    assert metrics["warming_requests_total", "cancelled", "host"] == 1
    assert metrics["warming_tokens_total", "host"] == 720
    assert metrics["spared_tokens_total", "warm-ahead"] == 0


def test_the_summary_of_a_run_names_each_mend(upstream, tmp_path):
    client = [sys.executable, "-c", CLOCK_CLIENT]
    flags = ["--upstream", upstream, "--mend-only", "changing-text"]
    said = ttft("run", *flags, "--", *client, cwd=tmp_path).stderr
    assert re.search(r"mend +requests +tokens spared\nchanging-text +3 +\d,\d{3}", said), said


@pytest.mark.parametrize("key", [[], ["--api-key", "dummy"], ["sk-" + "a1" * 12]])
def test_a_run_offers_its_own_command_again_unless_that_holds_a_key(key):
    lines = list(map(msgspec.json.encode, field_records("healthy-llama+tool-order")))
    arguments = ["--", "agent", "do this", *key]
    command = shlex.split(run_report(lines, False, arguments).blocks[-1].blocks[0].command)
    if key:
        assert command[:2] == ["ttft", "proxy"]
    else:
        assert command == ["ttft", "run", "--mend-only", "order", *arguments]
