import asyncio
import select
import socket
import struct

import pytest

from ttft.net.connection import Connection, Handshake
from ttft.net.loop import run, wait_until


class Gathering:
    def __init__(self):
        self.data, self.endings = b"", []

    def on_bytes(self, data, at_ns):
        self.data += data

    def on_closed(self, reset):
        self.endings.append(reset)


@pytest.mark.skipif(not hasattr(select, "epoll"), reason="Only Linux keeps data behind a reset")
@pytest.mark.parametrize("read_bytes", [4, 64])
def test_a_reset_right_behind_data_is_noticed(monkeypatch, read_bytes):
    monkeypatch.setattr("ttft.net.connection._READ_BYTES", read_bytes)

    async def receive():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ours = socket.create_connection(listener.getsockname())
            theirs, _ = listener.accept()
        ours.setblocking(False)
        connection = Connection(ours, Handshake(0, 0, None))
        connection.receiver = gathering = Gathering()
        await asyncio.sleep(0)
        with theirs:  # The loop does not run meanwhile, and so learns of both at once.
            theirs.sendall(b"last words")
            select.select([ours], [], [], 5)
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await wait_until(lambda: gathering.endings, 5)
        connection.close()
        return gathering

    gathering = run(receive())
    assert (gathering.data, gathering.endings) == (b"last words", [True])
