"""Opening a connection phase by phase: DNS, TCP, a proxy's tunnel, TLS."""

import asyncio
import contextlib
import errno
import os
import socket
import ssl
import time

from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.net.address import Address
from ttft.net.channel import Channel
from ttft.net.connection import Connection, Handshake
from ttft.net.endpoint import Endpoint, basic_authorization
from ttft.net.http1 import Http1
from ttft.net.transport import Transport
from ttft.net.wire import encode_request_head
from ttft.record.record import Failure, FailureKind
from ttft.record.run import Detour

_MAX_TUNNEL_REPLY_BYTES = 1 << 16
_QUOTED_BYTES = 80


class FailureError(Exception):
    def __init__(self, kind: FailureKind, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(kind, message)


async def open_channel(endpoint: Endpoint, transport: Transport) -> Channel:
    """Raises FailureError. The opening of HTTP/2 or a WebSocket counts as connecting."""
    connection = await connect(endpoint)
    if transport is Transport.HTTP1:
        return Http1(connection)
    started_ns, address = time.monotonic_ns(), endpoint.address
    channel: Channel
    if transport is Transport.HTTP2:
        from ttft.net.http2 import Http2

        channel, advice = Http2(connection, address.scheme), "does not speak HTTP/2 ({})"
    else:
        from ttft.net.websocket import WebSocket

        api = endpoint.options.api or address.api or OPENAI_CHAT
        url = f"ws://{address.authority}{address.generation_path(api, '')}"
        channel = WebSocket(connection, url, endpoint.headers(api))
        advice = "refused a WebSocket ({}). Check the key; only ttft serve is known to offer one"
    complaint: str | None = "no answer"
    try:
        with contextlib.suppress(TimeoutError):
            complaint = await asyncio.wait_for(channel.opened, endpoint.options.timeouts.connect_s)
    finally:
        if complaint:
            channel.close()
    if complaint:
        message = f"{address.host_and_port} {advice.format(complaint)}. Try --transport http1."
        raise FailureError(FailureKind.CONNECT, message)
    connect_ms = connection.handshake.connect_ms + (time.monotonic_ns() - started_ns) / 1e6
    connection.handshake = connection.handshake._replace(connect_ms=connect_ms)
    return channel


async def connect(endpoint: Endpoint) -> Connection:
    """Open a connection, timing each phase. Raises FailureError."""
    peer = endpoint.proxy or endpoint.address
    name = f"the proxy {peer.host_and_port}" if endpoint.proxy else peer.host_and_port
    timeout_s = endpoint.options.timeouts.connect_s
    phase, started_ns = FailureKind.DNS, time.monotonic_ns()
    with contextlib.ExitStack() as on_failure:
        try:
            async with asyncio.timeout(timeout_s):
                candidates = await _resolve(peer)
                phase, resolved_ns = FailureKind.CONNECT, time.monotonic_ns()
                sock, detour = await _connect_any(candidates, timeout_s)
                on_failure.enter_context(sock)
                if endpoint.proxy and not endpoint.is_forwarded:
                    phase = FailureKind.PROXY
                    await _open_tunnel(sock, endpoint.address, endpoint.proxy)
                connected_ns, tls_ms = time.monotonic_ns(), None
                if endpoint.tls:
                    phase, name = FailureKind.TLS, endpoint.address.host_and_port
                    sock = endpoint.tls.wrap_socket(
                        sock, server_hostname=endpoint.address.host, do_handshake_on_connect=False
                    )
                    await _shake_hands(on_failure.enter_context(sock))
                    tls_ms = (time.monotonic_ns() - connected_ns) / 1e6
        except OSError as error:
            raise _explain(error, phase, name, timeout_s) from None
        on_failure.pop_all()
    dns_ms, connect_ms = (resolved_ns - started_ns) / 1e6, (connected_ns - resolved_ns) / 1e6
    return Connection(sock, Handshake(dns_ms, connect_ms, tls_ms), detour)


_Candidate = tuple[socket.AddressFamily, tuple[object, ...]]


async def _resolve(peer: Address) -> list[_Candidate]:
    try:  # A literal address needs no look-up, and so no thread.
        found = socket.getaddrinfo(
            peer.host, peer.port, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST
        )
    except socket.gaierror:
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(peer.host, peer.port, type=socket.SOCK_STREAM)
    return [(family, address) for family, _, _, _, address in found]


async def _connect_any(
    candidates: list[_Candidate], timeout_s: float
) -> tuple[socket.socket, Detour | None]:
    """Try each address in turn, leaving time for the next when one is silent."""
    hosts = [str(address[0]) for _, address in candidates]
    started_ns, detour = time.monotonic_ns(), None
    for tried, candidate in enumerate(candidates[:-1], 1):
        with contextlib.suppress(OSError):
            async with asyncio.timeout(timeout_s / len(candidates)):
                return await _connect_one(candidate), detour
        lost_ms = round((time.monotonic_ns() - started_ns) / 1e6, 3)
        detour = Detour(failed=hosts[:tried], answered=hosts[tried], lost_ms=lost_ms)
    return await _connect_one(candidates[-1]), detour


async def _connect_one(candidate: _Candidate) -> socket.socket:
    family, address = candidate
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            sock.connect(address)
        except BlockingIOError:
            await _until_ready(sock, to_write=True)
            if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code)) from None
    except BaseException:
        sock.close()
        raise
    return sock


async def _until_ready(sock: socket.socket, to_write: bool) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(sock.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(sock.fileno())


async def _shake_hands(sock: ssl.SSLSocket) -> None:
    while True:
        try:
            return sock.do_handshake()
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wanted:
            await _until_ready(sock, to_write=isinstance(wanted, ssl.SSLWantWriteError))


async def _open_tunnel(sock: socket.socket, target: Address, proxy: Address) -> None:
    headers = {"Host": target.host_and_port}
    if proxy.user_info:
        headers["Proxy-Authorization"] = basic_authorization(proxy.user_info)
    sock.sendall(encode_request_head("CONNECT", target.host_and_port, headers))
    head = b""
    while b"\r\n\r\n" not in head and len(head) < _MAX_TUNNEL_REPLY_BYTES:
        await _until_ready(sock, to_write=False)
        if not (data := sock.recv(_MAX_TUNNEL_REPLY_BYTES)):
            break
        head += data
    status = head.partition(b"\r\n")[0].partition(b" ")[2][:_QUOTED_BYTES].decode(errors="replace")
    if not status.startswith("2"):
        raise FailureError(
            FailureKind.PROXY,
            f"The proxy {proxy.host_and_port} refused a tunnel to {target.host_and_port} "
            f"({status or 'no answer'}). Check HTTPS_PROXY, or add the host to NO_PROXY.",
        )


def _explain(error: OSError, phase: FailureKind, name: str, timeout_s: float) -> FailureError:
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL):
        message = "This machine ran out of open files or ports. Raise `ulimit -n`, or send less."
        return FailureError(FailureKind.CLIENT_LIMIT, message)
    if isinstance(error, TimeoutError):
        message = (
            f"No connection to {name} within {timeout_s:g} s (stuck at: {phase}). "
            "Check the address and any firewall, or raise --connect-timeout."
        )
    elif isinstance(error, socket.gaierror):
        message = f"Can't find the address of {name}. Check the host name."
    elif isinstance(error, ssl.SSLCertVerificationError):
        message = (
            f"The certificate of {name} is not trusted ({error.verify_message.rstrip('.')}). "
            "For a private authority, give its certificate with --ca-file."
        )
    elif phase is FailureKind.TLS:
        reason = getattr(error, "reason", None) or "the connection closed"
        message = f"TLS with {name} failed ({reason}). If it speaks plain HTTP, use http://."
    elif isinstance(error, ConnectionRefusedError):
        message = f"Connection refused by {name}. Is the server running, and on that port?"
    else:
        message = f"Can't connect to {name}: {error.strerror}."
    return FailureError(phase, message)
