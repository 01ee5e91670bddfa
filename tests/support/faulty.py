"""A chat server that fails in the way that a test chooses, request by request."""

import itertools
import json
import re
import socket
import struct
import time
from contextlib import contextmanager

from tests.support.raw_http import raw_server, read_until
from tests.support.scripted import chat_stream, sse


def _respond(sock, status, content_type, body):
    head = f"HTTP/1.1 {status} X\r\ncontent-type: {content_type}\r\ncontent-length: {len(body)}"
    sock.sendall(head.encode() + b"\r\n\r\n" + body)


# Each way to treat a request returns whether the connection goes on.


def answer(sock, body):
    words = sum(len(message["content"].split()) for message in body["messages"])
    _respond(sock, 200, "text/event-stream", chat_stream(prompt_tokens=2 * words)[2])
    return True


def answer_nothing(sock, body):
    ending = sse({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    _respond(sock, 200, "text/event-stream", ending)
    return True


def answer_and_close(sock, body):
    """The close waits for the next request, as if the two had crossed."""
    answer(sock, body)
    sock.recv(1, socket.MSG_PEEK)
    sock.close()
    return False


def refuse(sock, body):
    _respond(sock, 500, "application/json", b'{"error": "out of order"}')
    return True


def reset(sock, body):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()
    return False


def close(sock, body):
    return False


def stay_silent(sock, body):
    read_until(sock)
    return False


def never_end(sock, body):
    sock.sendall(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
    while True:
        sock.sendall(sse({"choices": [{"delta": {"content": "on "}}]}))
        time.sleep(0.01)


@contextmanager
def faulty(choose):
    """`choose(number)` says how to treat each prompt, from 1. Yields the URL and the prompts."""
    prompts, numbers = [], itertools.count(1)

    def handle(sock, data):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data:
            head, _, body = data.partition(b"\r\n\r\n")
            if head.startswith(b"GET /v1/models"):
                _respond(sock, 200, "application/json", b'{"data": [{"id": "m"}]}')
            elif head.startswith(b"GET"):
                _respond(sock, 404, "application/json", b"{}")
            else:
                size = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
                while len(body) < size and (more := sock.recv(size)):
                    body += more
                prompts.append(body)
                if not choose(next(numbers))(sock, json.loads(body)):
                    return
            data = read_until(sock, b"\r\n\r\n")

    with raw_server(handle) as url:
        yield url, prompts
