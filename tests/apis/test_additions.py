"""A new server or API is one file and one line: here each is added to a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import ttft

SERVER = """
from ttft.servers.remedy import Flags, Lever
from ttft.servers.server import Server

ACME = Server(
    name="Acme",
    owned_by="acme",
    takes_ignore_eos=True,
    levers=lambda situation: {Lever.SLOTS: [Flags("acme", add=("--lanes", situation.amount))]},
)
"""
API = """
from ttft.apis.api import Api

class AcmeApi(Api):
    name = "acme"
    path = "/say"
    prompt_field = "words"

    def body(self, prompt, dialect):
        return {"words": prompt.messages(), "max_tokens": prompt.max_tokens}

    def read_event(self, event, reading):
        if text := event.get("text"):
            reading.on_text(text)
        if event.get("done"):
            reading.on_end()

ACME = AcmeApi()
"""
STREAMS = {
    "/v1/say": [{"text": "Hi"}, {"done": True}],
    "/v1/chat/completions": [{"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}],
}


class Acme(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer("application/json", json.dumps({"data": [{"id": "m", "owned_by": "acme"}]}))

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        events = (f"data: {json.dumps(event)}\n\n" for event in STREAMS[self.path])
        self.answer("text/event-stream", "".join(events))

    def answer(self, content_type, text):
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.send_header("content-length", len(text))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def acme():
    with ThreadingHTTPServer(("127.0.0.1", 0), Acme) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def add(folder, package, source, listing):
    """Returns what runs Python on the copy."""
    shutil.copytree(Path(ttft.__file__).parent, folder / "ttft")
    (folder / "ttft" / package / "acme.py").write_text(source)
    known = folder / "ttft" / package / "known.py"
    listed = f"from ttft.{package} import acme\n{listing}\n    acme.ACME,"
    known.write_text(known.read_text().replace(listing, listed))

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(folder)}
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


def bench(run, folder, url):
    """The run's line and its records."""
    run("-m", "ttft", "bench", url, "--requests", "2", "--out", "run.jsonl")
    lines = list(map(json.loads, (folder / "run.jsonl").read_text().splitlines()))
    return [line for line in lines if "url" in line][-1], [
        line for line in lines if "due_at" in line
    ]


def test_a_listed_server_is_recognised_and_has_its_remedies(acme, tmp_path):
    run = add(tmp_path, "servers", SERVER, "SERVERS = [")
    info, _ = bench(run, tmp_path, f"127.0.0.1:{acme.server_port}")
    assert info["server"]["kind"] == "Acme"
    assert acme.bodies[-1]["ignore_eos"]
    script = (
        "from ttft.servers import known, remedy;"
        "print(remedy.in_words(known.server_named('acme').remedies(remedy.Lever.SLOTS, 4)))"
    )
    assert run("-c", script) == "Start acme with --lanes 4."


def test_a_listed_api_is_spoken_and_its_prompts_are_read(acme, tmp_path):
    run = add(tmp_path, "apis", API, "APIS: list[Api] = [")
    info, records = bench(run, tmp_path, f"127.0.0.1:{acme.server_port}/v1/say")
    assert info["api"] == "acme"
    assert len(records) >= 2
    assert all(record["ttft_ms"] > 0 and "failure" not in record for record in records)
    script = "from ttft.apis.segments import prompt_text; print(prompt_text({'words': 'Hello'}))"
    assert run("-c", script) == "Hello"
