"""HTTP by hand, for what a well-behaved client or server would never do."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


@contextmanager
def raw_server(handle):
    """`handle(sock, head)` is called once the head of a connection's first request is in."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                if head := read_until(self.request, b"\r\n\r\n"):
                    handle(self.request, head)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def read_until(sock, ending=None):
    data = b""
    while not (ending and ending in data) and (more := sock.recv(1 << 16)):
        data += more
    return data


def exchange(address, request, ending=None):
    with socket.create_connection(address, 10) as sock:
        sock.sendall(request)
        return read_until(sock, ending)


def eventually(is_met, within_s=10):
    deadline_s = time.monotonic() + within_s
    while not is_met():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)
