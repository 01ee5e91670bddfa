"""A server whose every answer a test writes, and which keeps what it was sent."""

import json
import ssl
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def sse(*events):
    texts = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return "".join(f"data: {text}\n\n" for text in texts).encode()


def chat_stream(text="Hi", **usage):
    delta = {"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]}
    return 200, {"Content-Type": "text/event-stream"}, sse({**delta, "usage": usage}, "[DONE]")


def models(*names, **fields):
    return 200, {}, {"data": [{"id": name, **fields} for name in names]}


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    body: object


@contextmanager
def scripted(routes, certificate=None):
    """Routes map a path to (status, headers, body), or to a function of the request that gives it.

    Yields the URL and the list of requests.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self):
            with suppress(OSError):
                super().handle()

        def log_message(self, *_):
            pass

        def do_GET(self):
            raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items()}
            seen.append(
                request := Seen(self.command, self.path, headers, json.loads(raw or "null"))
            )
            answer = routes.get(self.path.partition("?")[0], (404, {}, {"error": "not found"}))
            status, headers, body = answer(request) if callable(answer) else answer
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response_only(status)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def posted(seen):
    return [request.body for request in seen if request.method == "POST"]
