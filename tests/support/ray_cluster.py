"""A real Ray cluster of two machines, or a local Ray where those can't be made."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.namespaces import Machine, two_machines, why_not

HEAD = "10.0.0.1:6379"


@dataclass
class Cluster:
    address: str = "local"
    near: Machine | None = None  # The head, where ttft runs.
    far: Machine | None = None

    @property
    def launcher(self):
        return [*self.near.launcher, "env", "RAY_AUTH_MODE=disabled"] if self.near else []


@contextlib.contextmanager
def ray_cluster(cpus=2, launcher=()):
    if why_not():
        yield Cluster()
        return
    with two_machines() as (near, far), contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # See ttft/cluster/connection.py.
        head = f"--head --include-dashboard=false --temp-dir={folder} --node-ip-address=10.0.0.1"
        other = f"--address={HEAD} --node-ip-address=10.0.0.2"
        for where, region, flags in ((near, "near", head), (far, "far", other)):
            flags += f" --num-cpus={cpus} --labels=region={region}"
            stack.enter_context(_node([*launcher, *where.launcher], flags, folder))
        yield Cluster(HEAD, near, far)


@contextlib.contextmanager
def _node(launcher, flags, home):
    ray = [sys.executable, "-u", "-m", "ray.scripts.scripts"]
    usual = "start --block --disable-usage-stats --object-store-memory=300000000"
    settings = {
        "HOME": str(home),
        "RAY_AUTH_MODE": "disabled",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
    }
    with subprocess.Popen(
        [*launcher, *ray, *usual.split(), *flags.split()],
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as node:
        try:
            said = ""
            while "Ray runtime started" not in said:
                line = node.stdout.readline()
                assert line, said
                said += line
            yield
        finally:
            os.killpg(node.pid, signal.SIGKILL)
