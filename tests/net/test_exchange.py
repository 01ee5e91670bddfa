"""Single requests over real sockets."""

import asyncio
import json
import socket
import socketserver
import threading
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
import trustme

from tests.support.processes import truth_server
from tests.support.replay_stream import serve
from tests.support.scripted import chat_stream, models, posted, scripted
from tests.support.stream_cases import check_records
from ttft.apis.api import Dialect
from ttft.apis.known import api_named
from ttft.apis.request import TextPrompt
from ttft.net import connection
from ttft.net.client import Client
from ttft.net.connection import KERNEL_TIMESTAMPS
from ttft.net.endpoint import Endpoint, EndpointOptions, Timeouts

CHAT = "/v1/chat/completions"


async def measure(url, api="openai-chat", environ=None, max_tokens=3, **options):
    dialect = Dialect(api_named(api), "m")
    async with Client(Endpoint(EndpointOptions(url, **options), environ or {})) as client:
        return await client.stream(dialect, dialect.body(TextPrompt("hello", max_tokens)))


def test_every_stream_case_over_a_socket():
    async def measure_all(cases):
        with ExitStack() as servers:
            urls = [servers.enter_context(serve(case)) for case in cases]
            return await asyncio.gather(*map(measure, urls, [case["api"] for case in cases]))

    check_records(lambda cases: asyncio.run(measure_all(cases)))


@pytest.mark.skipif(not KERNEL_TIMESTAMPS, reason="the platform has no receive timestamps")
@pytest.mark.parametrize(("max_tokens", "is_upper_bound"), [(1, False), (3, True)])
def test_a_busy_client_does_not_inflate_ttft(max_tokens, is_upper_bound):
    async def while_blocked(url):
        asyncio.get_running_loop().call_later(0.05, time.sleep, 0.6)
        return await measure(url, max_tokens=max_tokens)

    with truth_server("--ttft-ms 150") as truth:
        record = asyncio.run(while_blocked(truth.url))
    assert record.ttft_ms < 450  # It was read no sooner than 650 ms.
    assert record.ttft_is_upper_bound == is_upper_bound


@pytest.mark.parametrize(
    ("flags", "timeouts", "kind"),
    [
        ("--ttft-ms 5000", Timeouts(first_token_s=0.1), "first-token-timeout"),
        ("--ttft-ms 1 --itl-ms 5000", Timeouts(stall_s=0.1), "stall"),
    ],
)
def test_timeouts_name_their_phase(flags, timeouts, kind):
    with truth_server(flags) as truth:
        assert asyncio.run(measure(truth.url, timeouts=timeouts)).failure.kind == kind


def test_a_silent_tls_peer_meets_the_connect_timeout():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        failure = asyncio.run(measure(url, timeouts=Timeouts(connect_s=0.1))).failure
    assert failure.kind == "tls" and "--connect-timeout" in failure.message


@pytest.fixture
def secure(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    with scripted({CHAT: chat_stream("x" * 100_000)}, authority.issue_cert("127.0.0.1")) as (
        url,
        _,
    ):
        yield url, ca_file


def test_https_is_verified(secure):
    url, ca_file = secure
    assert "--ca-file" in asyncio.run(measure(url)).failure.message
    wrong_name = asyncio.run(measure(url.replace("127.0.0.1", "localhost"), ca_file=ca_file))
    assert wrong_name.failure.kind == "tls"
    record = asyncio.run(measure(url, ca_file=ca_file))
    assert (
        record.ok and 0 < record.tls_ms < record.send_lag_ms < record.headers_ms <= record.ttft_ms
    )


def test_https_proxy_and_no_proxy(secure):
    url, ca_file = secure
    heads = []

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            heads.append(self.request.recv(4096).decode())
            with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as upstream:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(target=pipe, args=(upstream, self.request), daemon=True).start()
                pipe(self.request, upstream)

    def pipe(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        environ = {"HTTPS_PROXY": f"http://me:pw@127.0.0.1:{proxy.server_address[1]}"}
        assert asyncio.run(measure(url, environ=environ, ca_file=ca_file)).ok
        exempt = environ | {"no_proxy": "example.org,127.0.0.0/8"}
        assert asyncio.run(measure(url, environ=exempt, ca_file=ca_file)).ok
        proxy.shutdown()
    (head,) = heads
    assert head.startswith("CONNECT 127.0.0.1:") and "Basic bWU6cHc=" in head


@pytest.mark.parametrize("command", ["bench", "doctor"])
@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ((401, {}, {"error": {"message": "Incorrect API key"}}), "refused the key"),
        ((404, {}, {"error": "model 'm' not found"}), "Check --model"),
        ((404, {}, {"detail": "Not Found"}), f"nothing at {CHAT}"),
        ((429, {"Retry-After": "7"}, {"error": {"message": "slow"}}), "pause of 7 s"),
        ((502, {}, b"<html><title>502 Bad Gateway</title>"), 'HTML page titled "502 Bad Gateway"'),
        ((200, {"Content-Type": "text/html"}, b"<html><title>Log in</title>"), "login page"),
        ((400, {}, {"error": {"message": "maximum context length is 8"}}), "--input-tokens"),
        ((200, {}, {"choices": [{"message": {"content": "Hi"}}]}), "does not stream"),
        ((308, {"Location": "https://127.0.0.1/v2"}, b""), "redirects to https://127.0.0.1/v2"),
    ],
)
def test_each_fault_gets_one_plain_message(cli, command, answer, expected):
    with scripted({"/v1/models": models("m"), CHAT: answer}) as (url, _):
        done = cli(command, url, *(["--requests", 2] if command == "bench" else []))
    assert done.status == 1
    assert done.words.count(expected) == 1 and done.err.count("Error:") == 1


@pytest.mark.parametrize("command", ["bench", "doctor"])
def test_a_wrong_port_is_named(cli, command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = cli(command, f"127.0.0.1:{unused.getsockname()[1]}", "--json")
    assert done.status == 1 and "Connection refused" in done.json["error"]


def test_keys_and_prompts_reach_no_file_or_screen(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("MY_KEY", "sk-from-the-environment")
    (tmp_path / "prompts.txt").write_text("my salary is far too low this year")

    def echo(request):
        said = f"{request.headers['authorization']} {request.headers['x-token']} {request.path}"
        return 400, {}, {"error": f"\x1b[2J{said} {json.dumps(request.body['messages'])}"}

    with scripted({CHAT: echo}) as (url, seen):
        done = cli(
            "bench",
            f"{url}/v1?key=sk-in-the-query",
            "--model",
            "m",
            "--api-key-env",
            "MY_KEY",
            "-H",
            "X-Token: sk-in-a-header",
            "--extra-body",
            '{"top_k": 3}',
            "--prompts",
            "prompts.txt",
            "--requests",
            1,
            "--out",
            "run.jsonl",
        )
    assert seen[-1].headers["authorization"] == "Bearer sk-from-the-environment"
    assert seen[-1].body["top_k"] == 3
    everything = done.out + done.err + (tmp_path / "run.jsonl").read_text()
    assert "[redacted]" in everything
    assert not any(secret in everything for secret in ("sk-", "salary", "\x1b", "\\u001b"))


def test_a_fussy_server_is_spoken_to_as_it_wants(cli):
    def fussy(request):
        if "stream_options" in request.body:
            return 400, {}, {"error": "Unknown field: stream_options"}
        return chat_stream()

    with scripted({"/v1/models": models("m"), "/v1/completions": fussy}) as (url, seen):
        assert cli("bench", url, "--requests", 2, "--json").json["failed"] == 0
    assert "prompt" in posted(seen)[-1]


@pytest.mark.parametrize(
    ("transport", "message"), [("http2", "HTTP/2"), ("websocket", "WebSocket")]
)
def test_a_transport_that_the_server_lacks_gets_one_message(cli, transport, message):
    with truth_server() as truth:
        flags = ("--transport", transport, "--requests", 1, "--connect-timeout", 1)
        outcome = cli("bench", truth.url, *flags)
    assert outcome.status == 1 and message in outcome.words


def test_a_pause_between_reading_the_two_clocks_does_not_move_a_token(monkeypatch):
    now_ns, pauses_ns = 5_000_000, [25_000_000]

    def wall_ns():
        nonlocal now_ns
        now_ns += pauses_ns.pop() if pauses_ns else 0
        return 10**9 + now_ns

    clocks = SimpleNamespace(monotonic_ns=lambda: now_ns, time_ns=wall_ns)
    monkeypatch.setattr(connection, "time", clocks)
    stamp = connection._TIMESPEC.pack(1, 4_000_000)
    assert connection._arrival_ns([(0, 0, stamp)]) == 4_000_000
