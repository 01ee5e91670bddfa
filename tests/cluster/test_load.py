import itertools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.support.namespaces import long_way
from tests.support.processes import TTFT, exported, truth_server, ttft

SHAPE = ("--input-tokens", 32, "--output-tokens", 4, "--arrivals", "constant")


def bench(cluster, url, *flags):
    flags = ("--ray", cluster.address, "--workers", 2, *SHAPE, *flags, "--json")
    return list(map(str, [*cluster.launcher, *TTFT, "bench", url, *flags]))


def truth_on(cluster, flags=""):
    return truth_server(f"{flags} --host 0.0.0.0" if cluster.near else flags, cluster.launcher)


def test_one_schedule_from_two_regions(two_nodes, tmp_path):
    if not os.access("/dev/net/tun", os.W_OK):
        pytest.skip("a slow link needs /dev/net/tun")
    out = tmp_path / "run.jsonl"
    with long_way(two_nodes.near, two_nodes.far, 30), truth_on(two_nodes) as truth:
        url = truth.url.replace("0.0.0.0", "10.1.0.1")
        command = bench(two_nodes, url, "--rate", 25, "--requests", 60, "--out", out)
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    near, far = json.loads(done.stdout)["regions"]
    assert (near["region"], near["requests"], near["adds_ms"]) == ("near", 30, None)
    assert (far["region"], far["requests"]) == ("far", 30)
    assert far["round_trip_ms"] >= 60 > near["round_trip_ms"]
    assert far["adds_ms"] == pytest.approx(far["round_trip_ms"], rel=0.3)
    assert "far would save about" in ttft("report", out).stdout

    # The far machine's monotonic clock is 1,000 s ahead, and its requests still take their turns.
    regions = [row["region"] for row in exported(out)]
    assert np.mean([a != b for a, b in itertools.pairwise(regions)]) > 0.9


def test_a_lost_worker_is_reported_and_its_records_are_kept(cluster, tmp_path):
    out = tmp_path / "run.jsonl"
    with truth_on(cluster) as truth:
        url = truth.url.replace("0.0.0.0", "10.0.0.1")
        command = bench(
            cluster, url, "--rate", 20, "--requests", 60, "--out", out, "--slo", "ttft.p50<9s"
        )
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
            while not (
                out.exists() and all(f'"worker":"worker-{n}"' in out.read_text() for n in (1, 2))
            ):
                assert run.poll() is None
                time.sleep(0.05)
            os.kill(process_named("ray::LoadActor"), signal.SIGKILL)
            result = json.loads(run.communicate(timeout=60)[0])
    assert run.returncode == 1 and "the run did not finish" in result["slo"]["violations"]
    (lost,) = (each for each in result["steps"][0]["workers"] if "lost" in each)
    assert any(lost["name"] in warning and "was lost" in warning for warning in result["warnings"])
    assert 30 < result["requests"] < 55 and not result["failed"]
    assert len(truth.log) < 2 + 55  # Its process sent no more.


def process_named(title):
    for path in sorted(Path("/proc").glob("[0-9]*/cmdline"), key=lambda p: -int(p.parent.name)):
        with suppress(OSError):  # It has ended since.
            if path.read_bytes().startswith(title.encode()):
                return int(path.parent.name)


def test_another_version_of_ray_is_refused(two_nodes, tmp_path):
    older = "import ray; ray.__version__ = '2.0.0'; from ttft.cli.main import main; main()"
    flags = ("bench", "localhost:9", "--ray", two_nodes.address, "--out", tmp_path / "run")
    command = [*two_nodes.launcher, sys.executable, "-c", older, *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "Version mismatch" in done.stderr, done.stderr
    assert "Ray: 2.0.0" in done.stderr and "Traceback" not in done.stderr


def test_other_machines_are_not_sent_to_loopback(two_nodes, tmp_path):
    with truth_server(launcher=two_nodes.launcher) as truth:
        command = bench(two_nodes, truth.url, "--rate", 5, "--out", tmp_path / "run")
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "10.0.0.2 can't reach this machine's loopback" in done.stderr
