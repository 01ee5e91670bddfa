"""A sleeping stand-in for llama-server, whose waits follow its flags.

Four characters are a token. `--quirks` names what else it does. Like Ollama, it starts a worker
in a session of its own. Both note their process ids in the file that PIDS names.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from pathlib import Path

TOKEN_S, FLOOR_S, GAP_S = 0.00005, 0.004, 0.001

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--host")
parser.add_argument("--port", type=int, default=0)
parser.add_argument("-fa", "--flash-attn", dest="fa", default="on")
parser.add_argument("-np", type=int, default=4)
parser.add_argument("--no-cache-prompt", action="store_true")
parser.add_argument("--reasoning", default="auto")
parser.add_argument("--log-file")
parser.add_argument("--api-key")
parser.add_argument("--quirks", default="")
flags, _ = parser.parse_known_args()
slots, held = threading.Semaphore(flags.np), []


def does(quirk):
    """With flash attention on, so that the obvious remedy has a catch."""
    return quirk in flags.quirks and flags.fa == "on"


def shared_chars(old, new):
    return sum(1 for _ in takewhile(bool, map(str.__eq__, old, new)))


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        pages = {"/health": {}, "/v1/models": {"data": [{"id": "m", "owned_by": "llamacpp"}]}}
        self.begin(200 if self.path in pages else 404, "application/json")
        self.wfile.write(json.dumps(pages.get(self.path, {})).encode())

    def event(self, **fields):
        self.wfile.write(f"data: {json.dumps(fields)}\n\n".encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if does("dies"):
            print("ggml_abort: fatal error in flash attention", flush=True)
            os._exit(134)
        first, *rest = (f"<{each['role']}>{each['content']}" for each in body["messages"])
        tools = "".join(map(json.dumps, body.get("tools", ())))
        text = "".join([tools + first if does("tools-first") else first + tools, *rest])
        text = text[:200] if does("truncates") else text
        with slots, suppress(OSError):
            self.answer(body, text)

    def answer(self, body, text):
        is_cached = not flags.no_cache_prompt and body.get("cache_prompt", True)
        shared = [shared_chars(old, text) for old in held[-flags.np :]]
        tokens, cached = len(text) // 4, max(shared, default=0) // 4 if is_cached else 0
        prefill_s = (tokens - cached) * TOKEN_S * (4 if flags.fa == "off" else 1)
        if does("notes-cost") and not is_cached and "is given later" in text:
            prefill_s *= 2
        time.sleep(FLOOR_S + prefill_s)
        held.append(text)
        self.begin(200, "text/event-stream")
        thinks = "thinks" in flags.quirks and flags.reasoning != "off"
        fields = ["reasoning_content"] * 40 * thinks + ["content"] * 40
        for field in (fields := fields[: body.get("max_tokens")]):
            self.event(choices=[{"delta": {field: " word"}}])
            time.sleep(GAP_S * (8 if does("drawls") else 1))
        timings = {"cache_n": cached, "prompt_n": tokens - cached, "prompt_ms": 1000 * prefill_s}
        usage = {"prompt_tokens": tokens, "completion_tokens": len(fields)}
        self.event(choices=[{"delta": {}, "finish_reason": "stop"}], timings=timings, usage=usage)
        self.wfile.write(b"data: [DONE]\n\n")


if does("refuses"):
    sys.exit(
        "llama_init: error: flash attention needs another head size\nexiting due to that error"
    )
if flags.log_file:
    Path(flags.log_file).touch()
if pids := os.environ.get("PIDS"):
    worker = subprocess.Popen(["sleep", "120"], start_new_session=True)
    with Path(pids).open("a") as file:
        print(os.getpid(), worker.pid, file=file)
server = ThreadingHTTPServer((flags.host or "127.0.0.1", flags.port), Handler)
print(server.server_port, flush=True)
server.serve_forever()
