"""Machines of our own: network namespaces, from which nothing else can be reached. No root needed.

As a program, this is the plumbing that runs inside them.
"""

import asyncio
import fcntl
import functools
import os
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass

PLUMBING = [sys.executable, __file__]
_HOLD = ["sh", "-c", "ip link set lo up && echo ready && exec cat"]
_ENVIRONMENT = {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}


@dataclass
class Machine:
    pid: int
    extra: tuple = ()

    @property
    def launcher(self):
        enter = ["nsenter", "--preserve-credentials", "--user", "--net"]
        return [*enter, *self.extra, f"--target={self.pid}"]

    def run(self, script):
        command = [*self.launcher, "sh", "-ec", script]
        subprocess.run(command, env=_ENVIRONMENT, check=True, capture_output=True)


@contextmanager
def helper(command, **options):
    """A process that prints a line when it is ready, and ends with its input."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), env=_ENVIRONMENT, **pipes, **options) as process:
        try:
            if not process.stdout.readline():
                raise OSError(f"{command[0]} failed")
            yield process
        finally:
            process.kill()


@contextmanager
def machine():
    with helper(["unshare", "--map-root-user", "--net", *_HOLD], stderr=subprocess.DEVNULL) as held:
        yield Machine(held.pid)


@contextmanager
def two_machines():
    """10.0.0.1 and 10.0.0.2. The second has mounts of its own, and another monotonic clock."""
    apart = ["unshare", "--net", "--mount", "--time", "--monotonic=1000", *_HOLD]
    with machine() as near, helper([*near.launcher, *apart], stderr=subprocess.DEVNULL) as held:
        far = Machine(held.pid, ("--mount", "--time", "--wd"))
        near.run(f"ip link add name wire type veth peer name wire netns {far.pid}")
        for own, each in enumerate((near, far), 1):
            each.run(f"ip addr add 10.0.0.{own}/24 dev wire; ip link set wire up")
            each.run(f"ip route add default via 10.0.0.{3 - own}")  # Ray finds its address by it.
        yield near, far


@functools.cache
def why_not():
    try:
        with two_machines():
            return None
    except (OSError, subprocess.CalledProcessError) as error:
        return f"network namespaces can't be made here: {error}"


@contextmanager
def long_way(near, far, one_way_ms):
    """A second link, on which the near machine is 10.1.0.1. Few kernels have netem."""
    ends = socket.socketpair(type=socket.SOCK_DGRAM)
    with (
        ends[0],
        ends[1],
        _link_end(near, 1, ends[0], one_way_ms),
        _link_end(far, 2, ends[1], one_way_ms),
    ):
        yield


def _link_end(where, number, end, one_way_ms):
    command = [*where.launcher, *PLUMBING, "link", number, end.fileno(), one_way_ms]
    return helper(command, pass_fds=[end.fileno()])


def door(launcher, path, port):
    """A Unix socket that leads to a port inside a machine."""
    return helper([*launcher, *PLUMBING, "door", path, port])


async def _link(number, other_end, one_way_ms):
    loop, other_end = asyncio.get_running_loop(), int(other_end)
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, 0x400454CA, struct.pack("16sH", b"slow", 0x1001))  # TUNSETIFF, bare packets
    setup = f"ip addr add 10.1.0.{number}/24 dev slow && ip link set slow up"
    subprocess.run(setup, shell=True, check=True)
    loop.add_reader(tun, lambda: os.write(other_end, os.read(tun, 65536)))
    delay_s = float(one_way_ms) / 1000
    loop.add_reader(
        other_end, lambda: loop.call_later(delay_s, os.write, tun, os.read(other_end, 65536))
    )


async def _door(path, port):
    async def pour(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def join(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pour(reader, inner_writer), pour(inner_reader, writer))

    await asyncio.start_unix_server(join, path)


async def _plumb(job, *arguments):
    await {"link": _link, "door": _door}[job](*arguments)
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_plumb(*sys.argv[1:]))
