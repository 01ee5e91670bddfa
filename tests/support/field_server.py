"""A sleeping stand-in for servers that people have reported as slow.

It speaks OpenAI's chat, and Ollama's. A word is a token, and every delay has log-normal noise.
"""

import json
import random
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.scripted import Seen

MODEL = "field-8b"
ANSWER_TOKENS = 200


@dataclass(frozen=True)
class Faults:
    owner: str = "someone"  # In its list of models.
    floor_s: float = 0.01
    token_s: float = 0.00002  # To prefill.
    gap_s: float = 0.005
    noise: float = 0.07
    seed: int = 1
    first_s: float = 0  # Once, on the first request.
    fresh_s: float = 0  # On a connection's first request.
    reused_s: float = 0  # On its later ones.
    gateway_s: float = 0  # Told in LiteLLM's header.
    health_s: float = 0
    unseen_thinking_s: float = 0  # Neither shown nor counted.
    schema_s: float = 0
    load_s: float = 0  # Whenever num_ctx changes.
    flush_s: float = 0  # Output is sent on a timer, which the first token starts.
    block_tokens: int = 1  # Output is released this many tokens at a time.
    can_rewind: bool = True  # Otherwise its cache serves only a prompt that extends an earlier one.
    least_output_tokens: int = 0
    forbidden_field: str | None = None
    others_running: int | None = None  # As vLLM's metrics show them.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    is_reused = False

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def note(self, body):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.seen.append(Seen(self.command, self.path, headers, body))

    def pause(self, seconds, noise=None):
        taken_s = seconds * self.server.random.lognormvariate(0, noise or self.server.faults.noise)
        time.sleep(taken_s)
        return taken_s

    def do_GET(self):
        faults = self.server.faults
        self.note(None)
        self.is_reused = True
        if self.path == "/health":
            self.pause(faults.health_s)
        pages = {"/health": {}, "/v1/models": {"data": [{"id": MODEL, "owned_by": faults.owner}]}}
        if faults.owner == "library":
            pages["/api/version"] = {"version": "0.24.0"}
        if faults.others_running is not None:
            pages["/metrics"] = f"vllm:num_requests_running {faults.others_running}\n"
        self.send_whole(200 if self.path in pages else 404, pages.get(self.path, {}))

    def do_POST(self):
        faults = self.server.faults
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.note(body)
        tokens = body.get("max_tokens") or body.get("options", {}).get("num_predict") or 10**6
        if self.path not in ("/v1/chat/completions", "/api/chat"):
            self.send_whole(404, {})
        elif tokens < faults.least_output_tokens:
            text = "Could not finish because max_tokens or its output limit was reached."
            self.send_whole(400, {"error": {"message": text, "param": None}})
        elif faults.forbidden_field in body:
            fault = {
                "loc": ["body", faults.forbidden_field],
                "msg": "Extra inputs are not permitted",
            }
            self.send_whole(422, {"message": {"detail": [fault]}})
        else:
            self.answer(body, min(tokens, ANSWER_TOKENS))
        self.is_reused = True

    def answer(self, body, output_tokens):
        server, faults = self.server, self.server.faults
        self.pause(faults.reused_s if self.is_reused else faults.fresh_s)
        gateway_s = self.pause(faults.gateway_s)
        self.pause(faults.floor_s + (0 if server.prompts else faults.first_s))
        self.pause(faults.schema_s if "response_format" in body else 0)
        self.pause(faults.unseen_thinking_s, noise=0.3)
        context = body.get("options", {}).get("num_ctx")
        load_s = self.pause(faults.load_s if context != server.context else 0)
        server.context = context

        words = " ".join(f"{each['role']} {each['content']}" for each in body["messages"]).split()
        if faults.can_rewind:
            shared = [common_words(old, words) for old in server.prompts]
        else:
            shared = [len(old) for old in server.prompts if words[: len(old)] == old]
        cached_tokens = max(shared, default=0)
        self.pause((len(words) - cached_tokens) * faults.token_s)
        server.prompts = [*server.prompts[-15:], words]

        self.send_response_only(200)
        if gateway_s:
            self.send_header("x-litellm-overhead-duration-ms", f"{gateway_s * 1000:.1f}")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        if self.path == "/api/chat":
            token = json.dumps({"message": {"content": " tide"}}) + "\n"
            counts = {"prompt_eval_count": len(words), "eval_count": output_tokens}
            ending = json.dumps({"done": True, "load_duration": load_s * 1e9, **counts}) + "\n"
        else:
            token = f"data: {json.dumps({'choices': [{'delta': {'content': ' tide'}}]})}\n\n"
            last = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
            if "stream_options" in body:
                last["usage"] = {
                    "prompt_tokens": len(words),
                    "completion_tokens": output_tokens,
                    "prompt_tokens_details": {"cached_tokens": cached_tokens},
                }
            ending = f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n"
        self.stream(token, output_tokens, ending)

    def stream(self, token, count, ending):
        """On a schedule, so that a busy host does not slow the pace."""
        faults, held = self.server.faults, ""
        started_at = time.monotonic()
        flush_at = started_at + faults.flush_s
        for number in range(1, count + 1):
            made_at = started_at + (number - 1) * faults.gap_s
            if faults.flush_s and made_at > flush_at:
                sleep_until(flush_at)
                self.send_chunk(held)
                held, flush_at = "", flush_at + faults.flush_s
            held += token
            if not faults.flush_s and number % faults.block_tokens == 0:
                sleep_until(made_at)
                self.send_chunk(held)
                held = ""
        sleep_until(max(made_at, flush_at))
        self.send_chunk(held + ending)
        self.send_chunk("")

    def send_chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def send_whole(self, status, page):
        data = (page if isinstance(page, str) else json.dumps(page)).encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def common_words(old, new):
    pairs = enumerate(zip(old, new, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(old), len(new)))


def sleep_until(at):
    time.sleep(max(at - time.monotonic(), 0))


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def field_server(faults):
    """Yields the URL and the list of requests."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.faults, server.random = faults, random.Random(faults.seed)
        server.seen, server.prompts, server.context = [], [], None
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.seen
        finally:
            server.shutdown()
