"""Routing, admission and the first-token deadline, over real sockets."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from tests.support.processes import truth_server
from tests.support.raw_http import eventually
from tests.support.scripted import chat_stream, models, posted, scripted, sse
from ttft.proxy import upkeep
from ttft.schedule.policy import Routing

CHAT = "/v1/chat/completions"


@pytest.fixture
def ask(stack):
    client = stack.enter_context(httpx.Client(timeout=20))

    def ask(running, prompt="Hi", headers=None, query="", **fields):
        body = {"model": "m", "messages": [{"content": prompt}], "stream": True, "max_tokens": 2}
        return client.post(running.url + CHAT + query, json=body | fields, headers=headers)

    return ask


@pytest.fixture
def pool(stack):
    return stack.enter_context(ThreadPoolExecutor(24))


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(upkeep, "CHECK_EVERY_S", 0.05)


@pytest.mark.parametrize("routing", Routing)
def test_tenants_stay_with_their_caches(truth, proxy, ask, pool, routing):
    flags = "--prefix-cache --cache-room 4 --per-prompt-token-us 100"
    running = proxy(*(truth(flags).url for _ in range(3)), routing=routing)
    tenants = random.Random(0).sample(range(9), 135, counts=[15] * 9)
    prompts = [f"tenant{tenant} " * 300 + f"question {n}" for n, tenant in enumerate(tenants)]
    list(pool.map(lambda n: [ask(running, prompt) for prompt in prompts[n::3]], range(3)))
    hits = sum(record.cached_tokens >= 300 for record in running.records(135))
    assert hits > 105 if routing is Routing.FIRST_TOKEN else hits < 75


def test_a_killed_upstream_fails_nothing_that_had_not_begun_and_is_readmitted(
    truth, proxy, ask, pool
):
    doomed, other = truth("--ttft-ms 20000"), truth("--ttft-ms 300")
    running = proxy(doomed.url, other.url)
    answers = [pool.submit(ask, running, f"{n} " * 200) for n in range(12)]
    eventually(lambda: running.dispatch.replicas[0].in_flight >= 3)
    doomed.process.terminate()
    assert all(answer.result().text.count('"role"') == 1 for answer in answers)
    records = running.records(12)
    assert all(record.ok for record in records) and sum(r.retries for r in records) >= 3
    eventually(lambda: not running.dispatch.replicas[0].replica.is_up)
    with truth_server(f"--port {doomed.url.rpartition(':')[2]}"):
        eventually(lambda: "is back" in running.said[-1])


@pytest.mark.parametrize(
    ("first", "is_retried"),
    [
        ((503, {}, {"error": "busy"}), True),
        ((200, {"Content-Type": "text/event-stream"}, sse({"error": {"message": "busy"}})), True),
        ((400, {}, {"error": "busy"}), False),
    ],
)
def test_a_refusal_goes_to_the_next_unless_the_request_is_at_fault(
    stack, proxy, ask, first, is_retried
):
    urls = [stack.enter_context(scripted({CHAT: each}))[0] for each in (first, chat_stream())]
    assert ("busy" not in ask(proxy(*urls)).text) == is_retried


def test_when_all_refuse_the_client_gets_the_first_refusal(stack, proxy, ask):
    refusals = [(429, {"Retry-After": "7"}, b"first"), (503, {}, b"second")]
    response = ask(proxy(*(stack.enter_context(scripted({CHAT: r}))[0] for r in refusals)))
    assert (response.status_code, response.text) == (429, "first")
    assert response.headers["retry-after"] == "7"


def test_a_replica_that_fails_behind_a_good_health_page_is_ejected(stack, truth, proxy, ask):
    url, seen = stack.enter_context(scripted({CHAT: (500, {}, {})}))
    running = proxy(url, truth().url, routing=Routing.ROUND_ROBIN)
    assert all(ask(running).is_success for _ in range(12)) and len(posted(seen)) == 3


def test_so_is_one_that_is_always_late(truth, proxy, ask):
    running = proxy(
        truth("--ttft-ms 20000").url, truth().url, deadline_ms=150, routing=Routing.ROUND_ROBIN
    )
    assert all(ask(running).is_success for _ in range(12))
    assert sum(record.retries for record in running.records(12)) == 3


def test_the_queue_goes_by_priority_then_length_and_is_bounded(stack, proxy, ask, pool):
    may_answer = threading.Event()
    url, seen = stack.enter_context(
        scripted({CHAT: lambda _: may_answer.wait(20) and chat_stream()})
    )
    running = proxy(url, max_in_flight=1, max_queue=3)

    def send(name, prompt, priority=""):
        return pool.submit(
            ask, running, prompt, {"X-Request-Id": name, "X-Ttft-Priority": priority}
        )

    send("first", "Hi")
    eventually(lambda: posted(seen))
    send("long", "word " * 2000)
    eventually(lambda: running.dispatch.waiting == 1)
    displaced, _ = send("displaced", "Hi there", "batch"), send("short", "Hello")
    eventually(lambda: running.dispatch.waiting == 3)
    send("urgent", "more " * 4000, "interactive")
    for response in (displaced.result(), send("refused", "Hey").result()):
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    may_answer.set()
    records = {record.id: record for record in running.records(6)}
    order = [request.headers["x-request-id"] for request in seen if request.method == "POST"]
    assert order == ["first", "urgent", "short", "long"]
    assert records["long"].admission_ms > records["urgent"].admission_ms > 0
    assert records["urgent"].queue_depth == 3


@pytest.mark.parametrize(("owner", "hits"), [("llamacpp", 3), ("truth", 3), ("vllm", 0)])
def test_followers_wait_where_the_engine_would_repeat_the_work(
    truth, proxy, ask, pool, owner, hits
):
    server = truth(f"--owner {owner} --prefix-cache --per-prompt-token-us 400")
    running = proxy(server.url, max_in_flight=4)
    list(pool.map(lambda n: ask(running, "word " * 1000 + str(n)), range(4)))
    assert sum(record.cached_tokens >= 1000 for record in running.records(4)) == hits


def test_at_the_deadline_the_fallback_answers_with_its_own_key(stack, truth, proxy, ask):
    url, seen = stack.enter_context(scripted({CHAT: chat_stream("Spare", prompt_tokens=40)}))
    slow, fallback = truth("--ttft-ms 20000"), url.replace("//", "//own:key@")
    running = proxy(slow.url, fallback=fallback, deadline_ms=100, fallback_model="small")
    secrets = dict.fromkeys(("Authorization", "X-Api-Key", "Cookie", "X-Unheard-Of"), "SECRET")
    response = ask(running, headers=secrets, query="?key=SECRET")
    assert response.content == chat_stream("Spare", prompt_tokens=40)[2]
    (request,) = seen
    assert "SECRET" not in repr(request) and request.headers["authorization"].startswith("Basic")
    assert request.body["model"] == "small"
    (record,) = running.records(1)
    assert (record.retries, record.duplicated_tokens) == (1, 40) and record.retry_ms >= 99
    assert running.dispatch.replicas[0].in_flight == 0


@pytest.mark.parametrize("spare", [(401, {}, {}), (503, {}, {})])
def test_a_late_answer_is_kept_if_the_fallback_refuses(stack, truth, proxy, ask, spare):
    url, seen = stack.enter_context(scripted({CHAT: spare}))
    running = proxy(truth("--ttft-ms 600").url, fallback=url, deadline_ms=30)
    assert "[DONE]" in ask(running).text and len(seen) == 1
    assert running.records(1)[0].duplicated_tokens is None


def test_hedges_keep_to_their_budget(truth, proxy, ask):
    with truth_server("--ttft-ms 60") as server:
        running = proxy(server.url, deadline_ms=20, hedge_share=0.25)
        assert all(ask(running, "one two three").text.count("[DONE]") == 1 for _ in range(12))
    assert len(server.log) == 12 + 4
    assert sum(record.duplicated_tokens or 0 for record in running.records(12)) == 4 * 3


def test_an_answer_that_is_not_streamed_has_no_deadline(stack, truth, proxy, ask):
    url, seen = stack.enter_context(scripted({CHAT: chat_stream()}))
    running = proxy(truth("--ttft-ms 100").url, fallback=url, deadline_ms=10)
    assert ask(running, stream=False).json()["usage"] and seen == []
    assert running.records(1)[0].buffered


def test_connections_are_opened_ahead(truth, proxy, ask):
    running = proxy(truth().url, keeps_warm=True)
    eventually(running.dispatch.replicas[0].idle.still_open)
    ask(running)
    assert running.records(1)[0].connect_ms is None


def test_ollama_is_kept_loaded_with_the_clients_own_context(stack, proxy, monkeypatch):
    monkeypatch.setattr(upkeep, "_IDLE_BEFORE_PING_S", 0.05)
    routes = {"/v1/models": models("m"), "/api/version": (200, {}, {"version": "1"})}
    url, seen = stack.enter_context(scripted(routes | {"/api/chat": (200, {}, {"done": True})}))
    running, options = proxy(url, loaded_model="m"), {"num_ctx": 8192, "temperature": 0}
    httpx.post(f"{running.url}/api/chat", json={"model": "m:latest", "options": options})
    ping = {"model": "m", "messages": [], "options": {"num_ctx": 8192}}
    eventually(lambda: ping in posted(seen))
    assert running.said == []


@pytest.mark.parametrize(
    ("left", "keep_alive"), [(timedelta(days=9999), None), (timedelta(), "5m")]
)
def test_ollamas_own_keep_alive_stands_unless_too_short(
    stack, proxy, monkeypatch, left, keep_alive
):
    monkeypatch.setattr(upkeep, "_IDLE_BEFORE_PING_S", 0.05)
    loaded = {"name": "m", "expires_at": (datetime.now(UTC) + left).isoformat()}
    routes = {
        "/v1/models": models("m"),
        "/api/version": (200, {}, {"version": "1"}),
        "/api/ps": (200, {}, {"models": [loaded]}),
        "/api/chat": (200, {}, {"done": True}),
    }
    url, seen = stack.enter_context(scripted(routes))
    proxy(url, loaded_model="m")
    eventually(lambda: len(posted(seen)) >= 2)
    assert [body.get("keep_alive") for body in posted(seen)[:2]] == [None, keep_alive]
