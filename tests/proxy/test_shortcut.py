"""The short way for later tokens, held to the long one."""

import asyncio
import gc
import io
import json
import random
import socket
import struct
import threading
from http.client import HTTPResponse, IncompleteRead
from types import SimpleNamespace

import msgspec
import pytest

from tests.support.raw_http import eventually, exchange, raw_server, read_until
from ttft.net.loop import run
from ttft.proxy.assembly import dispatch_for
from ttft.proxy.attempt import Attempt
from ttft.proxy.delivery import Delivery
from ttft.proxy.front import Front
from ttft.proxy.recording import _record_of
from ttft.proxy.relay import Relay
from ttft.proxy.settings import ProxySettings
from ttft.proxy.shortcut import Shortcut
from ttft.proxy.spare_time import SpareTime

BODY = b'{"model":"m","stream":true,"messages":[{"role":"user","content":"Hi"}]}'
REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
DONE = b"data: [DONE]\n\n"
END = b"0\r\n\r\n"


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


def said(text, field="content", reason=None):
    return event(choices=[{"delta": {field: text}, "finish_reason": reason}])


def chunk(data, size_format=b"%x"):
    return size_format % len(data) + b"\r\n" + data + b"\r\n"


TOKEN = said("a")
ODD_EVENTS = [
    said("\n"),
    said("<think>"),
    said("</think>"),
    said("hm", "reasoning_content"),
    said("long " * 1000),
    said("", reason="stop"),
    said("", reason="abort"),
    event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": 70}),
    event(error={"message": "Out of memory", "code": 500}),
    b": ping\n\n",
    b"data: not JSON\n\n",
    chunk(TOKEN),  # A body may look like its own framing.
    DONE,
]


def random_reads(draw):
    events = [draw.choice(ODD_EVENTS) if draw.random() < 0.1 else TOKEN for _ in range(120)]
    parts = [part for each in events[: draw.randrange(120)] for part in sometimes_cut(each, draw)]
    formats = [b"%x"] * 20 + [b"%X", b"%04x", b"%x;a=b"]
    reads = [HEAD]
    for part in parts:
        for read in sometimes_cut(chunk(part, draw.choice(formats)), draw):
            reads.append(reads.pop() + read if draw.random() < 0.05 else read)
    return reads + draw.choice([[], [END], [chunk(DONE), END], [chunk(DONE)], [b"junk\r\n"]])


def sometimes_cut(data, draw):
    cut = draw.choice([1, data.index(b"\n") + 1, len(data) - 2, draw.randrange(1, len(data))])
    return list(filter(None, [data[:cut], data[cut:]])) if draw.random() < 0.1 else [data]


def relayed(reads, client_leaves, asks_usage):
    """What the client got, and the record. There are no sockets, so that times are exact."""
    written, records, relays = [], [], []
    dispatch = dispatch_for(ProxySettings(["127.0.0.1:9"], asks_usage=asks_usage), print)
    connection = Quiet(is_open=True, is_sending=False, was_closed_unread=False)
    dispatch.replicas[0].idle.keep(connection)

    def keep(passage):
        passage.arrived_ns = start_ns
        records.append(msgspec.to_builtins(_record_of(passage, passage.asked)))

    def relay_for(request, front):
        relays.append(Relay(request, front, dispatch, keep))
        return relays[0]

    front = Front(relay_for, set())
    front.connection_made(Quiet(write=written.append))
    front.data_received(REQUEST)
    start_ns = relays[0].passage.attempts[0].started_ns
    for at_ms, read in enumerate(reads, 1):
        if not records:
            connection.receiver.on_bytes(read, start_ns + at_ms * 1_000_000)
    is_cut = not (records or client_leaves)
    if is_cut:
        connection.receiver.on_closed(reset=False)
    front.connection_lost(None)
    by_the_clock = ["id", "due_at", "admission_ms", "waited_ms", "e2e_ms" if is_cut else ""]
    (record,) = records
    return body_in(b"".join(written)), {k: v for k, v in record.items() if k not in by_the_clock}


class Quiet(SimpleNamespace):
    """Takes any call that it was not given."""

    def __getattr__(self, name):
        return lambda *arguments: None


def body_in(answer):
    response = HTTPResponse(SimpleNamespace(makefile=lambda mode: io.BytesIO(answer)))
    response.begin()
    try:
        return response.read(), "whole"
    except IncompleteRead as error:
        return error.partial, "cut"


@pytest.mark.parametrize("asks_usage", [False, True])
def test_the_shortcut_changes_neither_the_answer_nor_its_record(monkeypatch, asks_usage):
    monkeypatch.setattr("ttft.proxy.attempt._SLICE_S", 60)
    long_reads = []
    on_bytes = Attempt.on_bytes
    monkeypatch.setattr(Attempt, "on_bytes", lambda *a: (long_reads.append(1), on_bytes(*a)))
    cases = [(random_reads(random.Random(seed)), seed % 2) for seed in range(150)]

    async def relay_all():
        return [relayed(reads, client_leaves, asks_usage) for reads, client_leaves in cases]

    short = run(relay_all())
    assert len(long_reads) < sum(len(reads) for reads, _ in cases) * 0.6
    monkeypatch.setattr(Delivery, "try_shortcut", lambda self: None)
    for by_shortcut, by_long_way in zip(short, run(relay_all()), strict=True):
        assert by_shortcut == by_long_way


@pytest.mark.parametrize("ending", ["whole", "reset", "left"])
def test_tokens_pass_one_by_one_and_leave_nothing_to_the_collector(stack, proxy, ending):
    was_read = threading.Semaphore(0)

    def answer(sock, _):
        sock.sendall(HEAD)
        for _ in range(40):
            sock.sendall(chunk(TOKEN))
            was_read.acquire(timeout=10)
        if ending == "whole":
            sock.sendall(chunk(DONE) + END)
        if ending == "reset":
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return sock.close()
        read_until(sock)

    running = proxy(stack.enter_context(raw_server(answer)))
    gc.disable()
    stack.callback(gc.enable)
    with socket.create_connection(running.address, 10) as sock:
        sock.sendall(REQUEST)
        for _ in range(40):
            assert read_until(sock, chunk(TOKEN)).endswith(chunk(TOKEN))
            was_read.release()
        if ending != "left":
            assert read_until(sock, END).endswith(END) == (ending == "whole")
    (record,) = running.records(1)
    assert len(record.token_gaps_ms) == 39 and min(record.token_gaps_ms) > 0
    assert (record.ok, record.hung_up) == (ending != "reset", ending == "left")
    eventually(
        lambda: not any(type(each) in (Relay, Attempt, Shortcut) for each in gc.get_objects())
    )


def test_a_slow_client_holds_back_an_answer_on_the_shortcut(stack, proxy):
    token, sent, is_held_back = said("a" * 3000), [], threading.Event()

    def answer(sock, _):
        sock.sendall(HEAD)
        sock.settimeout(0.3)
        rest = b""
        while not is_held_back.is_set() and len(sent) < 30_000:
            sent.append(rest := chunk(token))
            try:
                while rest:
                    rest = rest[sock.send(rest) :]
            except TimeoutError:
                is_held_back.set()
        sock.settimeout(10)
        sock.sendall(rest + chunk(DONE) + END)

    running = proxy(stack.enter_context(raw_server(answer)))
    with socket.create_connection(running.address, 10) as sock:
        sock.sendall(REQUEST)
        assert is_held_back.wait(10)
        with HTTPResponse(sock) as response:
            response.begin()
            assert response.read() == token * len(sent) + DONE
    assert len(running.records(1)[0].token_gaps_ms) == len(sent) - 1


def test_the_metrics_count_a_request_whose_record_still_waits(stack, proxy, monkeypatch):
    monkeypatch.setattr("ttft.proxy.spare_time._HEAD_START_S", 60)
    answer = HEAD + chunk(TOKEN + DONE) + END
    running = proxy(stack.enter_context(raw_server(lambda sock, _: sock.sendall(answer))))
    exchange(running.address, REQUEST, END)
    assert b"queue_seconds_count 1.0" in exchange(
        running.address, b"GET /_ttft/metrics HTTP/1.0\r\n\r\n"
    )


def test_spare_jobs_keep_their_order_and_do_not_pile_up():
    done = []

    def job(number):
        yield
        done.append(number)

    async def add_many():
        spare_time = SpareTime()
        for number in range(100):
            spare_time.add(job(number))
        assert 50 < len(done) < 100
        while len(done) < 100:
            await asyncio.sleep(0.001)

    run(add_many())
    assert done == list(range(100))
