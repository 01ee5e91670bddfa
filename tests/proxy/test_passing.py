"""What goes in comes out, and is recorded."""

import hashlib
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import ollama
import openai
import pytest
import trustme
from websockets.sync.client import connect
from websockets.sync.server import serve as serve_websocket

from tests.support.processes import proxied
from tests.support.raw_http import eventually, exchange, raw_server, read_until
from tests.support.replay_stream import payload, serve
from tests.support.scripted import chat_stream, models, scripted
from tests.support.stream_cases import CASES, check_records
from ttft.apis.known import api_named
from ttft.net.address import Address
from ttft.proxy.upstream import joined_path

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
ASKED = {"model": "m", "messages": MESSAGES, "stream": True}
SSE_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"


def post(body=ASKED, headers=b"", version=b"1.1"):
    data = json.dumps(body).encode()
    head = b"POST %b HTTP/%b\r\nHost: x\r\n%b" % (CHAT.encode(), version, headers)
    return head + b"Content-Length: %d\r\n\r\n%b" % (len(data), data)


@pytest.mark.parametrize("deadline_ms", [None, 20_000])
def test_every_stream_case_arrives_byte_for_byte_and_is_recorded(stack, proxy, deadline_ms):
    client = stack.enter_context(httpx.Client(limits=httpx.Limits(max_connections=None)))

    def fetch(case, running):
        path, data = Address.parse("x").generation_path(api_named(case["api"]), "m"), b""
        end = "close-clean"
        with client.stream("POST", running.url + path, json=ASKED) as response:
            try:
                for part in response.iter_raw():
                    data += part
            except httpx.TransportError:
                end = "reset"
        sent = (case["status"], b"".join(map(payload, case["writes"])), case["end"])
        assert (response.status_code, data, end) == sent, case["name"]
        assert all(response.headers[name] == value for name, value in case["headers"].items())
        return running.records(1)[0]

    def fetch_all(cases):
        proxies = [proxy(stack.enter_context(serve(c)), deadline_ms=deadline_ms) for c in cases]
        with ThreadPoolExecutor(len(cases)) as pool:
            return list(pool.map(fetch, cases, proxies))

    check_records(fetch_all)


def test_the_vendors_clients_work_unchanged(stack, proxy):
    def behind_a_proxy(api):
        plain = (c for c in CASES if c["api"] == api and c["expect"]["ok"])
        case = min(plain, key=lambda case: case["writes"][-1]["at_ms"])
        direct = stack.enter_context(serve(case))
        return direct, proxy(direct).url

    def by_openai(url):
        with openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client:
            return [*client.chat.completions.create(**ASKED), *client.models.list()]

    def by_anthropic(url):
        with anthropic.Anthropic(base_url=url, api_key="k") as client:
            return list(client.messages.create(**ASKED, max_tokens=9))

    def by_ollama(url):
        client = ollama.Client(url)
        with client._client:
            return [*client.chat(**ASKED), client.list()]

    for api, ask in (
        ("openai-chat", by_openai),
        ("anthropic", by_anthropic),
        ("ollama", by_ollama),
    ):
        with ThreadPoolExecutor() as pool:
            direct, through = pool.map(ask, behind_a_proxy(api))
        assert direct == through and len(direct) > 1


def test_a_request_passes_unchanged_and_nothing_else_is_sent(stack, proxy):
    url, seen = stack.enter_context(scripted({"/odd%20path": (418, {"X-Odd": "1"}, b"\x00tea")}))
    running = proxy(url)
    headers = {"Authorization": "Bearer k", "X-Own": "a", "Connection": "x-hop", "X-Hop": "b"}
    response = httpx.post(f"{running.url}/odd%20path?a=%20&b", json=[1], headers=headers)
    assert (response.status_code, response.content) == (418, b"\x00tea")
    assert response.headers["x-odd"] == "1"
    (request,) = seen
    assert (request.path, request.body) == ("/odd%20path?a=%20&b", [1])
    assert request.headers["authorization"] == "Bearer k" and request.headers["x-own"] == "a"
    assert request.headers["host"] in url and "x-hop" not in request.headers
    running.records(0)


@pytest.mark.parametrize(
    ("base", "path", "expected"),
    [
        ("/v1", CHAT, CHAT),
        ("/v1", "/chat/completions", CHAT),
        ("/v1", "/api/tags", "/api/tags"),
        ("/openai/v1", CHAT, f"/openai{CHAT}"),
        ("/openai/v1", f"/openai{CHAT}", f"/openai{CHAT}"),
        ("/v1beta/openai", CHAT, "/v1beta/openai/chat/completions"),
        ("/llm", CHAT, f"/llm{CHAT}"),
    ],
)
def test_paths_join(base, path, expected):
    assert joined_path(base, path) == expected


@pytest.mark.parametrize(
    "request_bytes",
    [
        post(headers=b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"),
        post(headers=b"Expect: 100-continue\r\n"),
        post(version=b"1.0"),
        post().partition(b"Content-Length")[0] + b"Transfer-Encoding: chunked\r\n\r\n"
        b'1\r\n{\r\nE\r\n"stream":true}\r\n0\r\n\r\n',
    ],
    ids=["h2c", "expect", "1.0", "chunked"],
)
def test_clients_odd_ways(truth, proxy, request_bytes):
    running = proxy(truth().url)
    assert b"200 OK" in exchange(running.address, request_bytes, b"[DONE]")
    assert running.records(1)[0].output_tokens == 16


def test_pipelined_requests_are_answered_in_turn(truth, proxy):
    running, last = proxy(truth().url), b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    answers = exchange(running.address, post() * 2 + last)
    assert answers.count(b"[DONE]") == 2 and answers.endswith(b'{"status": "ok"}')


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"\x16\x03\x01 hello", b"400"),
        (b"GET / HTTP/1.1\r\nX: " + b"x" * 100_000, b"431"),
        (b"GET http://127.0.0.1:1/ HTTP/1.1\r\nConnection: close\r\n\r\n", b"400"),
        (b"CONNECT 127.0.0.1:1 HTTP/1.1\r\n\r\n", b"400"),
        (post(headers=b"Transfer-Encoding: chunked\r\n"), b"400"),
        (post(headers=b"X-Ttft-Priority: soon\r\nConnection: close\r\n"), b"400"),
    ],
    ids=["tls", "huge head", "absolute", "connect", "two framings", "priority"],
)
def test_refusals_reach_no_upstream(stack, proxy, request_bytes, status):
    url, seen = stack.enter_context(scripted({}))
    assert exchange(proxy(url).address, request_bytes).split()[1] == status and seen == []


@pytest.mark.parametrize(
    "body",
    [b"{", b"[" * 100_000, b'{"model": "\\ud83d", "messages": [{"content": "\\ud83d"}, 1]}', b""],
    ids=["broken", "deep", "half a character", "empty"],
)
def test_a_body_that_makes_no_sense_is_the_upstreams_to_refuse(stack, proxy, body):
    answer = b"HTTP/1.1 422 No\r\nContent-Length: 2\r\n\r\nno"
    url = stack.enter_context(raw_server(lambda sock, _: (sock.sendall(answer), read_until(sock))))
    running = proxy(url, keeps_prompts=True)
    assert httpx.post(running.url + CHAT, content=body).content == b"no"
    assert running.records(1)[0].failure.status == 422


def test_answers_without_framing_or_a_body(stack, proxy):
    def answer(sock, head):
        is_head = head.startswith(b"HEAD")
        head_end = b"Content-Length: 9\r\nConnection: close\r\n\r\n"
        sock.sendall(b"HTTP/1.1 103 Early\r\n\r\n" + SSE_HEAD)
        sock.sendall(head_end if is_head else b"\r\nnot an event")

    running = proxy(stack.enter_context(raw_server(answer)))
    with httpx.Client(base_url=running.url) as client:
        assert client.head("/").headers["content-length"] == "9"
        assert client.post(CHAT, json=ASKED).content == b"not an event"
    assert running.records(1)[0].ttft_ms is None


def test_an_upstream_that_is_not_there_is_a_502(proxy):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
    running = proxy(url)
    response = httpx.post(running.url + CHAT, json=ASKED)
    assert response.status_code == 502 and "refused" in response.json()["error"]["message"]
    assert running.records(1)[0].failure.kind == "connect"


def test_a_connection_that_the_upstream_closed_is_replaced(stack, proxy):
    def answer_once(sock, _):
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
        read_until(sock, b"\r\n\r\n")

    running = proxy(stack.enter_context(raw_server(answer_once)))
    assert [httpx.get(running.url).text for _ in range(3)] == ["ok"] * 3


def test_a_hang_up_cancels_the_upstream(stack, proxy):
    has_begun, was_closed = threading.Event(), threading.Event()
    url = stack.enter_context(
        raw_server(lambda s, _: (has_begun.set(), read_until(s), was_closed.set()))
    )
    running = proxy(url)
    with socket.create_connection(running.address) as sock:
        sock.sendall(post())
        assert has_begun.wait(5)
    assert was_closed.wait(5) and running.records(1)[0].hung_up
    assert not running.dispatch.replicas[0].replica.tickets


def test_a_slow_reader_holds_up_the_upstream(stack, proxy):
    block, sent = b"x" * (1 << 20), []

    def flood(sock, _):
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (200 * len(block)))
        sent.extend(sock.sendall(block) for _ in range(200))

    with httpx.stream("GET", proxy(stack.enter_context(raw_server(flood))).url) as response:
        time.sleep(0.5)
        assert len(sent) < 60  # What the kernel's buffers hold.
        assert sum(map(len, response.iter_raw())) == 200 * len(block)


def test_a_large_upload_passes_as_it_comes(stack, proxy):
    block, sent, may_read = bytes(range(256)) * 4096, [], threading.Event()

    def digest_it(sock, head):
        may_read.wait(10)
        digest, size = hashlib.sha1(first := head.partition(b"\r\n\r\n")[2]), len(first)
        while size < 100 * len(block):
            digest.update(data := sock.recv(1 << 20))
            size += len(data)
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + digest.digest())

    url, parts = proxy(stack.enter_context(raw_server(digest_it))).url, range(100)
    content, headers = (sent.append(n) or block for n in parts), {"content-length": str(100 << 20)}
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(httpx.post, f"{url}/api/blobs/x", content=content, headers=headers)
        time.sleep(0.5)
        assert len(sent) < 60
        may_read.set()
        assert answer.result().content == hashlib.sha1(block * 100).digest()


def test_a_websocket_passes(stack, proxy):
    def echo(connection):
        for message in connection:
            connection.send(message)

    server = stack.enter_context(serve_websocket(echo, "127.0.0.1", 0))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    running = proxy(f"http://127.0.0.1:{server.socket.getsockname()[1]}")
    with connect(running.url.replace("http", "ws"), proxy=None) as connection:
        for message in ("hi", b"x" * 500_000):
            connection.send(message)
            assert connection.recv(5) == message
    eventually(lambda: not running.dispatch.replicas[0].in_flight)


def test_https_and_no_secret_is_stored(tmp_path):
    authority, routes = trustme.CA(), {CHAT: chat_stream(), "/v1/models": models("m")}
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    asked = {**ASKED, "tools": [{"type": "mcp", "authorization": "SECRET-3"}]}
    with scripted(routes, authority.issue_cert("127.0.0.1")) as (url, seen):
        arguments = (f"{url}/v1?key=SECRET-0", "--ca-file", "ca.pem", "--keep-prompts")
        with proxied(*arguments, "--out", "r.jsonl", cwd=tmp_path) as running:
            headers = {"Authorization": "Bearer SECRET-1", "X-Request-Id": "mine"}
            assert httpx.post(
                f"{running.url}{CHAT}?key=SECRET-2", json=asked, headers=headers
            ).is_success
            metrics = httpx.get(f"{running.url}/_ttft/metrics").text
    assert seen[0].path == f"{CHAT}?key=SECRET-2&key=SECRET-0" and seen[0].body == asked
    stored = (tmp_path / "r.jsonl").read_text()
    assert "SECRET" not in stored + metrics + "".join(running.said)
    record = json.loads(stored)
    assert (record["id"], record["body"]["messages"]) == ("mine", MESSAGES) and record["tls_ms"]
    assert (tmp_path / "r.jsonl").stat().st_mode & 0o077 == 0
