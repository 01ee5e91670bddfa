"""Running the engine as a server."""

import asyncio
import signal
import socket
from collections.abc import Callable

from granian.constants import Interfaces
from granian.log import LogLevels
from granian.server.embed import Server

from ttft.engine.app import create_app
from ttft.engine.engine import Engine
from ttft.engine.service import Service
from ttft.errors import InputError, TtftError


def claim_address(host: str, port: int) -> tuple[str, int]:
    """Resolve the host and a port of 0. Granian would share a busy port without a word."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address[:2], family=family) as probe:
            return probe.getsockname()[0], probe.getsockname()[1]
    except OSError as error:
        reason = (error.strerror or "").partition(" (")[0]
        raise InputError(
            f"Can't listen on {host}:{port}: {reason}. Choose another --port or --host."
        ) from None


async def serve(
    engine: Engine, name: str, address: tuple[str, int], on_ready: Callable[[], None]
) -> None:
    """Serve until SIGINT or SIGTERM."""
    loop = asyncio.get_running_loop()
    server = Server(
        create_app(Service(engine, name)),
        address=address[0],
        port=address[1],
        interface=Interfaces.ASGINL,
        backlog=2048,
        backpressure=4096,
        log_level=LogLevels.error,
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, server.stop)

    def stop() -> None:
        loop.call_soon_threadsafe(server.stop)

    engine.on_error = stop
    server.on_startup(on_ready)
    engine.start()
    try:
        await server.serve()
    finally:
        engine.close()
    if engine.error:
        raise TtftError(f"The engine stopped: {engine.error}")
