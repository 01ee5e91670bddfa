"""Running `ttft serve` as an operator would, on tiny models."""

import http.client
import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.processes import served
from tests.support.raw_http import eventually
from tests.support.tiny_models import UNCUTTABLE, write_uncuttable_gguf
from ttft.engine.backends import backend_of
from ttft.engine.engine import Engine
from ttft.engine.settings import EngineSettings, Kernels

SYSTEM = "You answer for the harbour office, and only from its tide tables. " * 4
ENDLESS = {"stream": True, "ignore_eos": True, "max_tokens": 60_000}


@pytest.fixture(scope="module")
def model(tiny_gguf):
    return tiny_gguf()


def send(server, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    headers["connection"] = "close"
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    return closing(connection.getresponse())


def question(text="When?", **options):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": 8, "temperature": 0, **options}


def ask(server, text="When?"):
    with send(server, "/v1/chat/completions", question(text)) as response:
        answer = json.load(response)
    return answer["choices"][0]["message"]["content"], answer["timings"]["cache_n"]


def metrics(server):
    with send(server, "/metrics") as response:
        lines = [line for line in response.read().decode().splitlines() if line[0] != "#"]
    return {name: float(value) for name, value in map(str.split, lines)}


def wait_for(is_met):
    for _ in range(500):
        if is_met():
            return
        time.sleep(0.02)
    pytest.fail("it never happened")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_prefix_outlives_the_server_unless_it_is_damaged(model, tmp_path, stop):
    with served(model, "--cache-dir", tmp_path) as server:
        answer, _ = ask(server)
        if stop is signal.SIGKILL:
            wait_for(lambda: list(tmp_path.glob("*/*.kv")))
        server.process.send_signal(stop)
    with served(model, "--cache-dir", tmp_path, "--cache-ram", 0) as server:
        again, cached = ask(server)
        assert again == answer and cached > 200
    if stop is signal.SIGKILL:
        for path in tmp_path.glob("*/*.kv"):
            path.write_bytes(path.read_bytes()[:-9] + b"\0" * 9)
        with served(model, "--cache-dir", tmp_path) as server:
            assert ask(server) == (answer, 0)


@pytest.mark.parametrize("kind", UNCUTTABLE)
def test_a_warmed_system_prompt_is_reused_by_a_model_that_cannot_be_cut(tmp_path, kind):
    (tmp_path / "system.txt").write_text(SYSTEM, encoding="utf-8-sig")
    model = write_uncuttable_gguf(tmp_path, kind)
    with served(model, "--warm", tmp_path / "system.txt", kernels="auto") as server:
        assert server.said[0].startswith("Kernels: llama, as the model's family is")
        answer, cached = ask(server)
        with send(server, "/v1/chat/completions", question(cache_prompt=False)) as cold:
            assert json.load(cold)["choices"][0]["message"]["content"] == answer
        assert 200 < cached == ask(server, "Where?")[1]


def test_bad_settings_get_one_message(cli, model, tmp_path):
    (tmp_path / "warm.jsonl").write_text('{"prompt": "a"}\n{"messages": 1}\n')
    for flags, message in (
        (("--warm", "warm.jsonl"), "warm.jsonl, line 2"),
        (("--cache-dir", "warm.jsonl"), "Can't use warm.jsonl as --cache-dir"),
        (("--out", "."), "Can't write"),
    ):
        outcome = cli("serve", model, "--port", 0, *flags)
        assert outcome.status == 2 and message in outcome.words


def test_a_full_queue_answers_429_and_hang_ups_empty_it(model, tmp_path, rows):
    flags = ("--slots", 1, "--max-queue", 1, "--context", 65536, "--out", tmp_path / "out.jsonl")
    with served(model, *flags, "--gpu-layers", 1, kernels="auto") as server:
        assert "--gpu-layers" in server.said[0] and "CPU" in server.said[1]
        with ExitStack() as streams:
            for _ in range(3):
                last = streams.enter_context(
                    send(server, "/v1/chat/completions", question(**ENDLESS))
                )
            assert (last.status, last.headers["retry-after"]) == (429, "1")
            wait_for(lambda: metrics(server)["ttft_requests_running"] == 1)
            assert metrics(server)["ttft_requests_waiting"] == 1
        wait_for(lambda: metrics(server)["ttft_requests_running"] == 0)
        ask(server)
        assert metrics(server)['ttft_requests_total{outcome="hung-up"}'] == 2
    failures = [row["failure"] for row in rows("out.jsonl")]
    assert "abandoned" in failures[:2] and failures[2:] == ["rate-limit", None]
    assert [bool(row["waited_ms"]) for row in rows("out.jsonl")] == [True, True, False, False]
    assert "harbour" not in (tmp_path / "out.jsonl").read_text()


def test_sigterm_lets_answers_finish(model):
    with served(model) as server:
        body = question(**ENDLESS | {"max_tokens": 1500, "stream_options": {"include_usage": True}})
        with send(server, "/v1/chat/completions", body) as running:
            server.process.terminate()
            assert b'"completion_tokens":1500' in running.read()
        assert server.process.wait(10) == 0


def test_a_second_signal_cuts_answers_short_with_an_error(model):
    def status(path, body=None):
        with send(server, path, body) as response:
            return response.status

    with (
        served(model, "--context", 65536) as server,
        send(server, "/v1/chat/completions", question(**ENDLESS)) as running,
    ):
        server.process.terminate()
        wait_for(lambda: status("/health") == 503)
        assert status("/v1/chat/completions", question()) == 503
        server.process.terminate()
        assert b"The server is stopping" in running.read()
        server.process.wait(10)


@pytest.fixture(scope="module")
def keyed(model):
    with served(model, "--api-key", "open-sesame", "--kv-precision", "f16") as server:
        yield server


@pytest.mark.parametrize("transport", ["http1", "http2", "websocket"])
def test_bench_and_doctor_measure_each_transport(cli, rows, keyed, monkeypatch, transport):
    flags = ("--transport", transport, "--json")
    assert cli("bench", keyed.url, "--model", "m", "--requests", 1, *flags).status == 1
    monkeypatch.setenv("TTFT_API_KEY", "open-sesame")
    load = ("--concurrency", 3, "--requests", 9, "--input-tokens", 300, "--output-tokens", 20)
    result = cli(
        "bench", keyed.url, *load, "--out", "run.jsonl", "--server-metrics", keyed.url, *flags
    )
    assert (result.json["requests"], result.json["failed"]) == (9, 0)
    for row in rows("run.jsonl"):
        assert row["output_tokens"] == 20 and row["connect_ms"] is None
        assert row["server_prefill_ms"] < row["ttft_ms"]
    # Larger than HTTP/2's first window.
    refused = cli("bench", keyed.url, "--requests", 1, "--input-tokens", 300_000, *flags)
    assert refused.json["failures"] == {"prompt-too-long": 1}
    assert cli("doctor", keyed.url, "--budget", 3, *flags).json["profile"]["prefix_cache"]


def test_a_web_page_elsewhere_cannot_open_a_socket(keyed):
    url = keyed.url.replace("http", "ws") + "/completions"
    with pytest.raises(InvalidStatus):
        connect(url, origin="https://example.org", additional_headers={"x-api-key": "open-sesame"})
    with connect(url, additional_headers={"x-api-key": "open-sesame"}) as socket:
        socket.send("{")
        assert json.loads(socket.recv())["error"]["status"] == 400 and socket.recv() == "[DONE]"


def test_a_cache_dir_that_is_deleted_is_made_again(model, tmp_path):
    folder = tmp_path / "prefixes"
    with served(model, "--cache-dir", folder) as server:
        for first_token in (5, 6):
            body = {"prompt": [first_token] * 100, "max_tokens": 1}
            httpx.post(f"{server.url}/completions", json=body).raise_for_status()
            eventually(lambda: list(folder.glob("*/*.kv")))
            assert folder.stat().st_mode & 0o077 == 0
            shutil.rmtree(folder)


def test_ctrl_c_within_llama_cpps_log_ends_the_loading(model):
    script = f"""
import signal, sys
from ttft.cli.main import main
from ttft.engine.backends import llama
def log(*_):
    if not sent:
        sent.append(1)
        signal.raise_signal(signal.SIGINT)
sent, llama._log_callback = [], llama.llama.llama_log_callback(log)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.argv = ["ttft", "serve", {str(model)!r}, "--kernels", "llama", "--port", "0"]
main()
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 130 and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("trained_tokens", "free_bytes", "tokens"),
    [(2048, 1 << 40, 2048), (100_000, 1 << 40, 32_768), (100_000, 1 << 20, 16_384)],
)
def test_the_default_context_fits_an_agent_where_it_can(
    model, monkeypatch, trained_tokens, free_bytes, tokens
):
    loaded = backend_of(Kernels.OPENVINO).load_model(model)
    loaded.trained_context_tokens = trained_tokens
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_bytes))
    with closing(Engine(loaded, EngineSettings(), pytest.fail)) as engine:
        assert engine.context_tokens == tokens
