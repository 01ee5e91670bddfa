"""Huge answers, odd clients, and stopping."""

import gzip
import http.client
import json
import signal
import socket
import threading
import tracemalloc

import httpx
import pytest

from tests.support.processes import proxied
from tests.support.raw_http import eventually, exchange, raw_server, read_until
from tests.support.scripted import chat_stream, posted, scripted
from ttft.apis import framing
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.apis.stream import StreamParser
from ttft.net.listener import is_listening
from ttft.proxy import front, relay
from ttft.record.record import Record
from ttft.servers import tap

CHAT = "/v1/chat/completions"
ASKED = {"model": "m", "messages": [{"content": "Hi"}], "stream": True}
TOKEN = b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n'
DONE = b"data: [DONE]\n\n"
EVENTS = {"content-type": "text/event-stream"}
SSE_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


def post(target=CHAT, version="1.1"):
    body = json.dumps(ASKED)
    return f"POST {target} HTTP/{version}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def record_of(reader):
    reader.is_complete = True
    reader.fill(record := Record(id="1", due_at=0), lambda ns: ns / 1e6, keeps_gaps=True)
    return record


@pytest.mark.parametrize(
    "block", [TOKEN, b"x" * 200, b"data: " + b"x" * 200 + b"\n"], ids=["tokens", "line", "event"]
)
def test_memory_does_not_grow_with_an_answer(monkeypatch, block):
    monkeypatch.setattr(framing, "MAX_EVENT_BYTES", 10_000)
    monkeypatch.setattr(tap, "MAX_TIMED_EVENTS", 100)
    reader = tap.Tap(OPENAI_CHAT, is_stream=True)
    reader.on_headers(200, EVENTS, 1)
    tracemalloc.start()
    try:
        for at_ms in range(1, 5001):
            reader.feed(block, at_ms * 1_000_000)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100_000
    if block == TOKEN:
        reader.feed(DONE, 5001 * 1_000_000)
        record = record_of(reader)
        assert (record.ok, record.ttft_ms, record.mean_gap_ms) == (True, 1, 1)


def test_a_stream_that_inflates_hugely_is_timed_but_not_read_to_its_end():
    reader = tap.Tap(OPENAI_CHAT, is_stream=True)
    reader.on_headers(200, EVENTS | {"content-encoding": "gzip"}, 1)
    reader.feed(gzip.compress(TOKEN + b":" * 5_000_000 + b"\n" + DONE), 2_000_000)
    record = record_of(reader)
    assert (reader.is_readable, record.ok, record.ttft_ms) == (False, True, 2)


@pytest.mark.parametrize("encoding", ["br", "zstd"])
def test_the_first_byte_of_an_unreadable_stream_is_no_token(stack, proxy, encoding):
    answer = (200, EVENTS | {"content-encoding": encoding}, b"opaque")
    running = proxy(stack.enter_context(scripted({CHAT: answer}))[0])
    for _ in range(2):
        assert b"opaque" in exchange(running.address, post(version="1.0"))
    assert [(r.ok, r.ttft_ms) for r in running.records(2)] == [(True, None)] * 2
    assert sum("Accept-Encoding" in line for line in running.said) == 1


def test_a_client_that_stops_reading_gives_up_its_place(stack, proxy, monkeypatch):
    monkeypatch.setattr(relay, "_STALLED_CLIENT_S", 0.1)
    has_flooded = threading.Event()

    def flood_the_first(sock, head):
        if head.startswith(b"GET"):
            return sock.sendall(b"HTTP/1.1 404 No\r\nConnection: close\r\n\r\n")
        sock.sendall(SSE_HEAD + TOKEN)
        if has_flooded.is_set():
            return sock.sendall(DONE)
        has_flooded.set()
        for _ in range(200):
            sock.sendall(b":" * 1_000_000 + b"\n")

    running = proxy(stack.enter_context(raw_server(flood_the_first)), max_in_flight=1)
    with socket.create_connection(running.address) as stalled:
        stalled.sendall(post())
        assert has_flooded.wait(10)
        assert httpx.post(running.url + CHAT, json=ASKED, timeout=10).content == TOKEN + DONE
        assert [record.hung_up for record in running.records(2)] == [True, False]


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("is_midway", [False, True])
def test_a_client_that_half_closes_gets_its_answer(stack, proxy, monkeypatch, version, is_midway):
    monkeypatch.setattr(front, "_HALF_CLOSE_WITHIN_S", 60.0)
    may_go_on = threading.Event()

    def answer(sock, _):
        if is_midway:
            sock.sendall(SSE_HEAD + TOKEN)
        may_go_on.wait(10)
        sock.sendall(DONE if is_midway else SSE_HEAD + TOKEN + DONE)

    running = proxy(stack.enter_context(raw_server(answer)))
    with socket.create_connection(running.address, 10) as sock:
        sock.sendall(post(version=version))
        if is_midway:
            sock.recv(1, socket.MSG_PEEK)
        sock.shutdown(socket.SHUT_WR)
        eventually(lambda: any(each._has_sent_its_last for each in set(running.proxy._fronts)))
        may_go_on.set()
        with http.client.HTTPResponse(sock) as response:
            response.begin()
            assert (response.status, response.read()) == (200, TOKEN + DONE)
        assert sock.recv(1) == b""
    assert not running.records(1)[0].hung_up


def test_a_client_that_leaves_midway_cancels_a_silent_upstream(stack, proxy):
    url = stack.enter_context(raw_server(lambda s, _: (s.sendall(SSE_HEAD + TOKEN), read_until(s))))
    running = proxy(url)
    exchange(running.address, post(), TOKEN)
    assert running.records(1)[0].hung_up


def test_a_whole_url_may_name_the_proxy_or_its_upstream(stack, proxy):
    url, seen = stack.enter_context(scripted({CHAT: chat_stream()}))
    running = proxy(url)
    for origin in (running.url, url):
        assert b"[DONE]" in exchange(running.address, post(origin + CHAT, "1.0"))
    assert [request.path for request in seen] == [CHAT, CHAT]
    assert all(record.ttft_ms for record in running.records(2))


def test_a_public_name_for_loopback_is_refused_unless_allowed(stack, proxy):
    url, seen = stack.enter_context(scripted({"/": (200, {}, {})}))
    client = stack.enter_context(httpx.Client(base_url=proxy(url, allowed_hosts=["A.example"]).url))
    accepted = ["localhost:1", "[::1]:1", "host.docker.internal", "box", "a.example:8100"]
    refused = ["b.example", "b.example", "localhost.b.example", "127.0.0.1.example", "b.example:x"]
    statuses = [client.get("/", headers={"host": host}).status_code for host in accepted + refused]
    assert statuses == [200] * 5 + [403] * 5 and len(seen) == 5


def test_a_redirect_to_the_upstream_stays_with_the_proxy(stack, proxy):
    routes = {}

    def redirect(sock, head):
        location = routes[head.split()[1].partition(b"?")[0].decode()]
        sock.sendall(f"HTTP/1.1 307 Go\r\nLocation: {location}\r\n\r\n".encode())

    url = stack.enter_context(raw_server(redirect))
    routes |= {"/own": f"{url}/new?a=1&key=SECRET", "/other": "http://b.example/x", "/near": "/x"}
    running = proxy(f"{url}?key=SECRET")
    client = stack.enter_context(httpx.Client(base_url=running.url))
    locations = [client.get(path).headers["location"] for path in routes]
    assert locations == [f"{running.url}/new?a=1", "http://b.example/x", "/x"]


def test_dropped_records_are_counted_and_sigterm_lets_no_new_request_in(tmp_path):
    may_answer = threading.Event()
    routes = {CHAT: lambda _: may_answer.wait(20) and chat_stream()}
    with scripted(routes) as (url, seen), proxied(url, "--out", "r", cwd=tmp_path) as running:
        (tmp_path / "r").unlink()
        (tmp_path / "r").mkdir()
        address = ("127.0.0.1", httpx.URL(running.url).port)
        exchange(address, post().replace(b"\r\n", b"\r\nX-Ttft-Priority: ?\r\n", 1), b"}}")
        metrics = b"GET /_ttft/metrics HTTP/1.0\r\n\r\n"
        eventually(lambda: b"dropped_records_total 1.0" in exchange(address, metrics))

        with socket.create_connection(address, 10) as sock:
            sock.sendall(post() * 2)
            eventually(lambda: posted(seen))
            running.process.send_signal(signal.SIGTERM)
            eventually(lambda: not is_listening(address))
            may_answer.set()
            answers = read_until(sock)
        assert running.process.wait(10) == 0
    assert b"connection: close" in answers and answers.count(b"[DONE]") == 1
    assert len(posted(seen)) == 1


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_flood_of_events_passes_whole_and_is_read_in_pieces(
    stack, proxy, monkeypatch, is_compressed
):
    fed_bytes, feed = [], StreamParser.feed

    def noting_feed(parser, data, at_ns):
        fed_bytes.append(len(data))
        feed(parser, data, at_ns)

    monkeypatch.setattr(StreamParser, "feed", noting_feed)
    flood = TOKEN * 6000 + DONE
    answer = (200, EVENTS, flood)
    if is_compressed:
        answer = (200, EVENTS | {"content-encoding": "gzip"}, gzip.compress(flood))
    running = proxy(stack.enter_context(scripted({CHAT: answer}))[0])
    for _ in range(2):
        assert httpx.post(running.url + CHAT, json=ASKED, timeout=30).content == flood
    assert [(r.ok, len(r.token_gaps_ms)) for r in running.records(2)] == [(True, 5999)] * 2
    assert max(fed_bytes) < 30_000


def test_a_stream_that_inflates_hugely_is_given_up_on_also_in_small_reads():
    reader = tap.Tap(OPENAI_CHAT, is_stream=True)
    reader.on_headers(200, EVENTS | {"content-encoding": "gzip"}, 1)
    bomb = gzip.compress(TOKEN + b":" * 8_000_000 + b"\n" + DONE)
    for start in range(0, len(bomb), 48):
        reader.feed(bomb[start : start + 48], 2_000_000)
    assert not reader.is_readable and record_of(reader).ok
