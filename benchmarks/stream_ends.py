"""Both ends of many token streams in one process, to time the hop that stands between them.

A message is timed from just before it is sent until the kernel stamps it at the other end. So the
time that this process takes to read it is not counted. Linux only.
"""

import contextlib
import gc
import heapq
import itertools
import json
import random
import re
import select
import socket
import struct
import time
from collections import deque
from dataclasses import dataclass, field
from urllib.parse import urlsplit

SO_TIMESTAMPNS = 35
RETRY_NS = 100_000
FIRST_TOKEN_NS = 100_000_000
WORDS = [" The", " first", " token", " of", " an", " answer", " comes", " soon", ".", "\n"]
ANSWER_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
LAST_CHUNK = b"0\r\n\r\n"
TOKEN_MARK = b'{"content":'
CALL_NUMBER = re.compile(rb"x-request-id: (\d+)")
BODY_LENGTH = re.compile(rb"(?i)content-length: (\d+)")


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(delta, finish_reason=None, **more):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
    fields = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    text = json.dumps({**fields, "choices": [choice], **more}, separators=(",", ":"))
    return f"data: {text}\n\n".encode()


OPENING = ANSWER_HEAD + chunk(event({"role": "assistant"}))
TOKENS = [chunk(event({"content": word})) for word in WORDS]
ENDING = chunk(event({}, "length", usage={"prompt_tokens": 256})) + chunk(b"data: [DONE]\n\n")


@dataclass(slots=True)
class Call:
    body: bytes
    tokens: int
    is_timed: bool
    whole_answer: bytes | None = None  # Sent at once, in place of tokens.
    asked_ns: int = 0
    added_ns: int = 0  # On the way there, and on the first token's way back.
    has_token: bool = False
    in_transit_ns: deque = field(default_factory=deque)  # When each unread token was sent.


@dataclass
class Timings:
    first_ms: list = field(default_factory=list)
    later_ms: list = field(default_factory=list)
    tokens: int = 0


class Peer:
    """A socket of either end, with the call that it carries."""

    def __init__(self, ends, sock):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        sock.setblocking(False)
        self.ends = ends
        self.sock = sock
        self.call = None
        ends.watch(sock, self.read)

    def read(self):
        data, stamps, _, _ = self.sock.recvmsg(1 << 18, 64)
        if not data:
            return self.on_close()
        seconds, nanoseconds = struct.unpack("@ll", stamps[0][2]) if stamps else (0, time.time_ns())
        self.on_bytes(data, seconds * 1_000_000_000 + nanoseconds)

    def send(self, rest):
        with contextlib.suppress(BlockingIOError):
            rest = rest[self.sock.send(rest) :]
        if rest:
            self.ends.at(time.time_ns() + RETRY_NS, lambda: self.send(rest))

    def on_close(self):
        assert self.call is None or self.call.whole_answer, "A stream was cut."
        self.ends.forget(self.sock)


class Asker(Peer):
    """Asks again as soon as it has its answer, or after `pause_ns`."""

    def __init__(self, ends, url, next_body, timings, pause_ns=0, tokens=range(48, 81)):
        address = urlsplit(url)
        super().__init__(ends, socket.create_connection((address.hostname, address.port)))
        self.next_body = next_body
        self.timings = timings
        self.pause_ns = pause_ns
        self.tokens = tokens
        self.tail = b""

    def ask(self):
        ends = self.ends
        self.call = Call(self.next_body(), ends.draw.choice(self.tokens), ends.is_timing)
        ends.calls[number := next(ends.numbers)] = self.call
        head = (
            b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\nx-request-id: %d\r\n"
            b"authorization: Bearer none\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\n\r\n" % (number, len(self.call.body))
        )
        request = memoryview(head + self.call.body)
        self.call.asked_ns = time.time_ns()
        self.send(request)

    def on_bytes(self, data, at_ns):
        call, timings = self.call, self.timings
        data = self.tail + data
        self.tail = data[1 - len(TOKEN_MARK) :]
        for _ in range(data.count(TOKEN_MARK)):
            delay_ns = at_ns - call.in_transit_ns.popleft()
            if self.ends.is_timing:
                timings.tokens += 1
                if call.has_token:
                    timings.later_ms.append(delay_ns / 1e6)
                elif call.is_timed:
                    timings.first_ms.append((call.added_ns + delay_ns) / 1e6)
            call.has_token = True
        if data.endswith(b"\r\n" + LAST_CHUNK):
            assert call.has_token and not call.in_transit_ns, "Tokens were lost."
            self.call = None
            self.ends.at(time.time_ns() + self.pause_ns, self.ask)


class FloodAsker(Asker):
    """Asks once, for the given answer, and drops it."""

    def __init__(self, ends, url, body, answer):
        super().__init__(ends, url, lambda: body, timings=None)
        self.ask()
        self.call.whole_answer = answer
        self.received_bytes = 0

    def on_bytes(self, data, at_ns):
        self.received_bytes += len(data)


class Answerer(Peer):
    unread_bytes = 0

    def on_bytes(self, data, at_ns):
        if self.call is None:
            head, _, data = data.partition(b"\r\n\r\n")
            if not (number := CALL_NUMBER.search(head)):  # Asked whether it is up.
                return self.sock.send(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
            self.call = self.ends.calls.pop(int(number[1]))
            self.unread_bytes = int(BODY_LENGTH.search(head)[1])
        self.unread_bytes -= len(data)
        if not self.unread_bytes and self.call.whole_answer:
            self.send(memoryview(self.call.whole_answer))
        elif not self.unread_bytes:
            self.call.added_ns = at_ns - self.call.asked_ns
            self.sock.send(OPENING)
            self.due_ns = at_ns + FIRST_TOKEN_NS
            self.ends.at(self.due_ns, self.send_token)

    def send_token(self):
        call, ends = self.call, self.ends
        if not call.tokens:
            self.call = None
            return self.sock.send(ENDING + LAST_CHUNK)
        call.tokens -= 1
        token = ends.draw.choice(TOKENS)
        call.in_transit_ns.append(time.time_ns())
        self.sock.send(token)
        self.due_ns += ends.gap_ns
        ends.at(self.due_ns, self.send_token)


class StreamEnds:
    """It answers at `url`. Askers are pointed at a hop that leads back there."""

    def __init__(self, gap_ms, seed):
        self.gap_ns = gap_ms * 1_000_000
        self.draw = random.Random(seed)
        self.is_timing = False
        self.calls = {}  # By number, until they have arrived.
        self.numbers = itertools.count()
        self._epoll = select.epoll()
        self._watched = {}
        self._timers = []
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        listener.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.watch(listener, lambda: Answerer(self, listener.accept()[0]))

    def watch(self, sock, read):
        self._watched[sock.fileno()] = (sock, read)
        self._epoll.register(sock, select.EPOLLIN)

    def forget(self, sock):
        del self._watched[sock.fileno()]
        sock.close()

    def at(self, due_ns, action):
        heapq.heappush(self._timers, (due_ns, next(self.numbers), action))

    def run(self, seconds, is_timing=False):
        self.is_timing = is_timing
        timers, end_ns = self._timers, time.time_ns() + seconds * 1e9
        gc.disable()
        while (now_ns := time.time_ns()) < end_ns:
            while timers and timers[0][0] <= now_ns:
                heapq.heappop(timers)[2]()
            wait_s = (timers[0][0] - time.time_ns()) / 1e9 if timers else 0.01
            for descriptor, _ in self._epoll.poll(min(max(wait_s, 0), 0.01)):
                self._watched[descriptor][1]()
        gc.enable()

    def close(self):
        for sock, _ in self._watched.values():
            sock.close()
        self._epoll.close()
