"""One engine, two replicas and separate pools on the same cores; the hand-over; load from Ray.

python -m benchmarks.cluster [shapes handover load]
"""

import asyncio
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import servers
from benchmarks.load_testers import streams_held, ttft_errors
from benchmarks.serve_workloads import measure
from tests.support.processes import served, truth_server, ttft_json
from tests.support.ray_cluster import ray_cluster

POOLS = "--prefill-workers 1 --decode-workers 1"
SHAPES = {"one engine": "", "two replicas": "--replicas 2", "separate pools": POOLS}
SEEDS = 3


def write_trace(path, seed):
    """Every 2.5 s or so, in turn: a short prompt with a long answer, and the reverse."""
    draw = np.random.default_rng(seed)
    rows = ["TIMESTAMP,ContextTokens,GeneratedTokens"]
    for number, at_s in enumerate(np.cumsum(draw.uniform(1.5, 3.5, 14))):
        lengths = "800,16" if number % 2 else "48,250"
        rows.append(f"2026-01-01 00:{at_s // 60:02.0f}:{at_s % 60:06.3f},{lengths}")
    path.write_text("\n".join(rows))


def shapes():
    """A worker with half the cores is simulated from the profile of an engine with half."""
    gguf, half = servers.demo_gguf(), max(int(servers.THREADS) // 2, 1)
    with tempfile.TemporaryDirectory() as name:
        folder, figures = Path(name), {shape: [] for shape in SHAPES}
        for profile, threads in (("whole", servers.THREADS), ("half", half)):
            with served(gguf, "--threads", threads) as server:
                ttft_json("doctor", server.url, "--out", folder / profile)
        for seed in range(SEEDS):
            write_trace(trace := folder / "trace.csv", seed)
            for shape, flags in SHAPES.items():
                run = folder / f"{shape}-{seed}"
                with served(gguf, *flags.split()) as server:
                    real = ttft_json("bench", server.url, "--trace", trace, "--out", run)
                profile = ("--profile", folder / ("half" if flags else "whole"))
                predicted = ttft_json(
                    "simulate", *profile, *flags.split(), "--trace", run, "--out", f"{run}-sim"
                )
                keys = (("ttft_ms", "p95"), ("itl_ms", "p95"), ("itl_ms", "p99"))
                figures[shape].append([[r[m][p] for m, p in keys] for r in (real, predicted)])
                print(seed, shape, figures[shape][-1], flush=True)
    for shape, runs in figures.items():
        real, predicted = np.median(runs, axis=0).round()
        print(f"{shape}: TTFT p95, gap p95 and p99 {real} ms; predicted {predicted}")


def handover():
    async def long_prompts(visitor):
        records = []
        for _ in range(5):
            records.append(await visitor.ask(visitor.fresh(1000, 8)))
            await asyncio.sleep(0.2)
        return records

    with served(servers.demo_gguf(), *POOLS.split()) as server:
        records = measure(long_prompts, server.url, 0)
    prefill_ms = statistics.median(record.server.prefill_ms for record in records)
    transfer_ms = statistics.median(record.server.transfer_ms for record in records)
    all_gaps_ms = (record.token_gaps_ms for record in records)
    extra_ms = statistics.median(first - statistics.median(rest) for first, *rest in all_gaps_ms)
    print(
        f"Prefill {prefill_ms:.0f} ms, transfer {transfer_ms:.0f} ms. The first gap is "
        f"{extra_ms:.0f} ms longer than the rest: {extra_ms / prefill_ms:.1%} of the prefill."
    )


def load():
    """Both machines, the truth server and Ray itself share this one's cores."""
    with ray_cluster() as cluster, tempfile.TemporaryDirectory() as name:
        for pace in (
            "--concurrency 256 --requests 2048",
            "--rate 200 --requests 2000",
            "--rate 50 --requests 1000",
        ):
            for place, flags in (("two processes", ""), ("Ray", f"--ray {cluster.address}")):
                with truth_server("--host 0.0.0.0" * bool(cluster.near), cluster.launcher) as truth:
                    url = truth.url.replace("0.0.0.0", "10.0.0.1")
                    flags += f" {pace} --workers 2 --input-tokens 128 --output-tokens 64"
                    ttft_json(
                        "bench",
                        url,
                        *flags.split(),
                        "--out",
                        f"{name}/run.jsonl",
                        launcher=cluster.launcher,
                    )
                p50, p99, lag = ttft_errors(Path(name), truth.log)
                print(
                    f"{pace}, {place}: error {p50:.3f} / {p99:.3f} ms, p99 send lag {lag:.1f} ms, "
                    f"{streams_held(truth.log):.0f} streams held",
                    flush=True,
                )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (shapes, handover, load)}
    for part_name in sys.argv[1:] or parts:
        parts[part_name]()
