"""Upstreams that drop requests or never answer."""

import contextlib
import socket
import struct
import threading

import httpx
import pytest

from tests.support.raw_http import eventually, raw_server, read_until
from tests.support.scripted import chat_stream, scripted
from ttft.net.connection import KERNEL_TIMESTAMPS, Connection
from ttft.proxy import upstream
from ttft.schedule.policy import Routing

CHAT = "/v1/chat/completions"
ASKED = {"model": "m", "messages": [{"content": "Hi"}], "stream": True}
BODY_END = b"true}"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
SSE_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


@pytest.mark.parametrize("resets", [True, False])
def test_a_post_that_the_upstream_read_is_not_sent_again(stack, proxy, resets):
    arrived = []

    def drop_the_second(sock, head):
        arrived.append(head)
        sock.sendall(OK)
        if second := read_until(sock, BODY_END):
            arrived.append(second)
        if resets:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.close()

    running = proxy(stack.enter_context(raw_server(drop_the_second)))
    with httpx.Client(base_url=running.url) as client:
        statuses = [client.post(CHAT, json=ASKED).status_code for _ in range(4)]
    assert statuses == [200, 502, 200, 502] and len(arrived) == 4
    assert [record.ok for record in running.records(4)] == [True, False, True, False]


@pytest.mark.skipif(not KERNEL_TIMESTAMPS, reason="Only Linux tells what was acknowledged.")
def test_a_post_that_crossed_the_closing_of_its_connection_is_resent_and_recorded(
    stack, proxy, monkeypatch
):
    arrived, may_close, has_closed = [], threading.Event(), threading.Event()

    def answer_and_idle(sock, head):
        arrived.append(head)
        sock.sendall(OK)
        may_close.wait(10)
        sock.close()
        has_closed.set()

    def send_too_late(connection, data, send=Connection.send):
        may_close.set()
        has_closed.wait(10)
        send(connection, data)

    running = proxy(stack.enter_context(raw_server(answer_and_idle)))
    with httpx.Client(base_url=running.url) as client:
        assert client.post(CHAT, json=ASKED).is_success
        monkeypatch.setattr(Connection, "send", send_too_late)
        assert client.post(CHAT, json=ASKED).is_success
        metrics = client.get("/_ttft/metrics").text
    resent = running.records(2)[1]
    assert (resent.ok, resent.retries, resent.duplicated_tokens) == (True, 1, None)
    assert len(arrived) == 2
    assert "ttft_proxy_resends_total 1.0" in metrics and "failovers_total 0.0" in metrics


def test_resends_count_though_the_first_refusal_is_the_answer(stack, proxy):
    running = proxy(*(stack.enter_context(scripted({CHAT: (503, {}, {})}))[0] for _ in range(2)))
    assert httpx.post(running.url + CHAT, json=ASKED).status_code == 503
    assert running.records(1)[0].retries == 1


@pytest.mark.parametrize("says", [b"", SSE_HEAD], ids=["nothing", "headers"])
def test_a_healthy_replica_that_never_answers_is_ejected(stack, proxy, monkeypatch, says):
    monkeypatch.setattr(upstream, "_SHUNNED_S", 60.0)
    asked = []

    def never_answer(sock, head):
        while head.startswith(b"GET"):
            sock.sendall(OK)
            head = read_until(sock, b"\r\n\r\n")
        if head:
            asked.append(head)
            sock.sendall(says)
            read_until(sock)

    good, _ = stack.enter_context(scripted({CHAT: chat_stream()}))
    running = proxy(
        good, stack.enter_context(raw_server(never_answer)), routing=Routing.ROUND_ROBIN
    )
    with httpx.Client(base_url=running.url, timeout=0.4) as client:
        for count in range(1, 13):
            with contextlib.suppress(httpx.ReadTimeout):
                client.post(CHAT, json=ASKED)
            running.records(count)
    eventually(lambda: not running.dispatch.replicas[1].replica.is_up)
    assert len(asked) == 3 and running.dispatch.replicas[0].replica.is_up


@pytest.mark.parametrize(
    ("server", "statuses"), [(b"llama.cpp", [200] * 4), (b"another", [200, 502, 200, 200])]
)
def test_a_server_that_closes_after_each_stream_is_not_raced(stack, proxy, server, statuses):
    def answer_and_close_late(sock, head):
        sock.sendall(
            b"HTTP/1.1 200 OK\r\nServer: %b\r\nTransfer-Encoding: chunked\r\n\r\n" % server
        )
        sock.sendall(b"2\r\n{}\r\n0\r\n\r\n")
        read_until(sock, b"POST")

    running = proxy(stack.enter_context(raw_server(answer_and_close_late)))
    with httpx.Client(base_url=running.url) as client:
        assert [client.post(CHAT, json=ASKED).status_code for _ in statuses] == statuses
