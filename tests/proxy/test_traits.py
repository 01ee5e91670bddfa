"""What the proxy records of a request besides its times, and what it never records."""

import json
import socket

import httpx
import msgspec
import pytest

from tests.support.raw_http import eventually, raw_server, read_until
from tests.support.scripted import chat_stream, models, posted, scripted, sse
from ttft.inputs.sources import load
from ttft.proxy import upkeep
from ttft.proxy.usage import UsageFilter
from ttft.record.outbox import append
from ttft.record.record import Traits
from ttft.servers.clients import client_named
from ttft.servers.remedy import in_words

CHAT = "/v1/chat/completions"
ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
EVENTS = {"Content-Type": "text/event-stream"}
TOKEN = {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}


@pytest.fixture(scope="module")
def http():
    with httpx.Client() as client:
        yield client


@pytest.fixture
def behind(stack, proxy):
    def start(routes, **settings):
        url, seen = stack.enter_context(scripted(routes))
        return proxy(url, **settings), seen

    return start


def test_a_refused_request_has_its_traits_and_fingerprints(behind, http):
    running, _ = behind({"/v1/messages": (429, {"x-litellm-overhead-duration-ms": "7.5"}, {})})
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1a2b3;"},
        {"type": "text", "text": "Rules", "cache_control": {"type": "ephemeral"}},
    ]
    body = {**ASKED, "system": system, "tools": [{"name": "f"}]}
    http.post(f"{running.url}/v1/messages", json=body, headers={"X-Stainless-Retry-Count": "2"})
    (record,) = running.records(1)
    assert record.traits == Traits(
        api="anthropic",
        client="Claude Code",
        gateway="LiteLLM",
        features=["tools"],
        attempt=2,
        marks_cache=True,
        tool_digests=record.traits.tool_digests,
    )
    assert record.traits.tool_digests.startswith("f:")
    assert record.gateway_ms == 7.5
    assert [each.role for each in record.fingerprints] == ["tools", "system", "system", "user"]
    remedies = client_named(record.traits.client).prefix_remedies(record.fingerprints[1].where)
    assert "CLAUDE_CODE_ATTRIBUTION_HEADER=0" in in_words(remedies)


def test_no_text_key_or_header_value_reaches_a_record(behind, http):
    secret = "Zebra7"
    told = dict.fromkeys(("server", "x-litellm-version", "x-kong-proxy-latency"), secret)
    routes = {"/api/chat": (500, told, {"error": secret}), f"/{secret}/embed": (200, {}, {})}
    running, _ = behind(routes)
    body = {
        "model": "m",
        "messages": [{"role": secret, "content": secret, "images": [secret]}],
        # A tool's name is kept, so that a turn can say which one changed.
        "tools": [{"type": secret, "function": {"name": "read", "description": secret}}],
        "options": {"num_ctx": 8192, "use_mmap": False, "num_gpu": secret, secret: 1, "seed": 3},
        **dict.fromkeys(("cache_salt", "user", "grammar", "keep_alive", secret), secret),
    }
    headers = dict.fromkeys(("authorization", "x-title", "x-stainless-retry-count"), secret)
    headers["user-agent"] = f"opencode/{secret}"
    for path in routes:
        http.post(f"{running.url}{path}?key={secret}", json=body, headers=headers)
    record, side_call = lines = running.records(2)
    assert record.traits.options == {"num_ctx": "8192", "use_mmap": "false"}
    assert record.traits.cache_scope and record.traits.client == "opencode"
    assert side_call.kind == "embeddings"
    assert secret.lower() not in msgspec.json.encode(lines).decode().lower()


def test_side_calls_are_read_back_and_count_in_no_figure(behind, http, tmp_path):
    routes = {"/api/embed": (200, {}, {}), "/api/show": (200, {}, {}), CHAT: chat_stream()}
    running, _ = behind(routes)
    for path in ("/api/show", "/v1/rerank", "/api/embed"):
        http.post(running.url + path, json={"model": "small", "input": "Hi"})
    http.post(running.url + CHAT, json=ASKED)
    append(tmp_path / "r.jsonl", running.records(2))
    loaded = load([tmp_path / "r.jsonl"])
    assert [(call.kind, call.model) for call in loaded.side_calls] == [("embeddings", "small")]
    assert len(loaded.table) == running.proxy.recorder.requests == 1


def test_a_client_that_gives_up_leaves_how_long_it_waited(stack, proxy):
    heads = []
    stalled = raw_server(lambda sock, head: (heads.append(head), read_until(sock)))
    running = proxy(stack.enter_context(stalled))
    with socket.create_connection(running.address) as sock:
        sock.sendall(b"POST %b HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}" % CHAT.encode())
        eventually(lambda: heads)
    (record,) = running.records(1)
    assert record.hung_up and record.ttft_ms is None
    assert record.waited_ms > record.admission_ms


@pytest.mark.parametrize(
    ("event", "kind"),
    [
        ({**TOKEN, "timings": {"prompt_ms": 3}}, "llama-server"),
        ({**TOKEN, "system_fingerprint": "vllm-0.32.0-1a2b3c4d"}, "vLLM"),
        ({"choices": [{**TOKEN["choices"][0], "matched_stop": None}]}, "SGLang"),
        (TOKEN, None),
    ],
)
def test_an_answer_gives_its_server_away(behind, http, event, kind):
    running, seen = behind({CHAT: (200, EVENTS, sse(event, "[DONE]"))})
    http.post(running.url + CHAT, json=ASKED)
    assert running.records(1)[0].server_kind == kind
    assert [request.body for request in seen] == [ASKED]


def answer_with_usage_if_asked(request):
    extra = [USAGE] if request.body.get("stream_options") else []
    return 200, EVENTS, sse(TOKEN, *extra, "[DONE]")


@pytest.mark.parametrize("own", [{}, {"stream_options": {"include_usage": True}}])
def test_usage_is_asked_for_and_reaches_only_a_client_that_asked(behind, http, own):
    running, _ = behind({CHAT: answer_with_usage_if_asked}, asks_usage=True)
    answer = http.post(running.url + CHAT, json={**ASKED, **own})
    assert answer.content == (sse(TOKEN, USAGE, "[DONE]") if own else sse(TOKEN, "[DONE]"))
    assert running.records(1)[0].input_tokens == 9


def test_a_server_that_refuses_the_usage_option_is_asked_once(behind, http):
    def strict(request):
        return (422, {}, {}) if "stream_options" in request.body else chat_stream()

    running, seen = behind({CHAT: strict}, asks_usage=True, max_in_flight=1)
    assert [http.post(running.url + CHAT, json=ASKED).status_code for _ in range(2)] == [200, 200]
    assert ["stream_options" in body for body in posted(seen)] == [True, False, False]
    assert [(record.ok, record.retries) for record in running.records(2)] == [(True, 1), (True, 0)]


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_only_the_usage_event_is_taken_out_wherever_a_read_ends(ending):
    gateways_usage = {**USAGE, "choices": [{"index": 0, "delta": {}}]}
    kept = [{**TOKEN, "usage": USAGE["usage"]}, {"choices": [], "usage": None}]
    wire = sse(*kept, USAGE, json.dumps(gateways_usage), "[DONE]").replace(b"\n", ending)
    for cut in range(len(wire)):
        events = UsageFilter()
        passed = events.feed(wire[:cut], is_last=False) + events.feed(wire[cut:], is_last=True)
        assert passed == sse(*kept, "[DONE]").replace(b"\n", ending)


@pytest.mark.parametrize(
    ("listing", "polled"),
    [
        (models("m", owned_by="sglang"), "/v1/models"),
        (models("m", owned_by="openai"), "/v1/models"),
        ((500, {}, {}), "/health/liveliness"),  # LiteLLM, with no key and no database.
        (models("m", owned_by="vllm"), "/health"),
    ],
)
def test_health_is_polled_only_where_it_is_known_not_to_run_the_model(
    behind, monkeypatch, listing, polled
):
    monkeypatch.setattr(upkeep, "CHECK_EVERY_S", 0.01)
    _, seen = behind({"/v1/models": listing, "/health/liveliness": (200, {}, {})}, keeps_warm=True)
    eventually(lambda: len(seen) > 4)
    assert {request.path for request in seen[2:]} == {polled}
    assert polled == "/health" or "/health" not in {request.path for request in seen}
