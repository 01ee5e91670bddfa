"""What each of the engine's techniques is worth, by switching it off.

python -m benchmarks.serve_techniques [scheduling cache weights kv schema]
"""

import statistics
import sys
import tempfile
from contextlib import ExitStack
from functools import partial

from benchmarks import servers
from benchmarks.serve_against_llama import figures_of, show
from benchmarks.serve_workloads import (
    after_restart,
    burst,
    conversations,
    decoding,
    idle,
    measure,
    medians,
    mixed,
)
from ttft.apis.request import TextPrompt
from ttft.engine.weights.pull import QUANTIZATIONS


def run_each(all_flags, workloads):
    for flags in all_flags:
        start = partial(servers.ttft_serve, servers.demo_gguf(), flags)
        show(flags or "the defaults", figures_of(start, 0, workloads))


def scheduling():
    run_each(["", "--policy fcfs", "--itl-target 100s", "--itl-target 100ms"], [mixed])


def cache():
    gguf = servers.demo_gguf()
    for is_shared in (True, False):
        with servers.ttft_serve(gguf) as url:
            show(f"sharing {is_shared}", measure(burst, url, 0, cache_prompt=is_shared))
    # The conversations need twice this context, so they can't all stay live.
    run_each(["--context 2048", "--context 2048 --cache-ram 0"], [conversations])
    with tempfile.TemporaryDirectory() as folder:
        for name, flags in (("disk tier", f"--cache-dir {folder}"), ("no disk tier", "")):
            show(name, after_restart(partial(servers.ttft_serve, gguf, flags), 0))


def weights():
    """All stay up and take turns, as the machine's drift is as large as the differences."""
    workloads = (partial(idle, tokens=512, count=1), decoding)
    with ExitStack() as stack:
        urls = {
            name: stack.enter_context(
                servers.ttft_serve(servers.demo_gguf(name), "--kernels llama")
            )
            for name in QUANTIZATIONS
        }
        for workload in workloads:
            runs = [
                {n: measure(workload, url, seed) for n, url in urls.items()} for seed in range(3)
            ]
            for name in urls:
                show(name, medians([run[name] for run in runs]))


def kv():
    async def deep(visitor):
        record = await visitor.ask(visitor.fresh(1500, 32))
        return {"1,500 tokens ms": record.ttft_ms, "then ms a token": record.itl_ms}

    # Only llama.cpp has a quantised KV cache.
    run_each([f"--kernels llama --kv-precision {name}" for name in ("f16", "q8_0", "q4_0")], [deep])


def schema():
    async def listing(visitor):
        prompt = TextPrompt("List twenty fruits as JSON.", 48)
        records = [await visitor.ask(prompt) for _ in range(9)][1:]  # The prompt is then cached.
        return {
            name: statistics.median(getattr(record, name) for record in records)
            for name in ("ttft_ms", "itl_ms")
        }

    fruits = {"type": "array", "items": {"type": "string"}, "minItems": 20}
    wanted = {"type": "json_schema", "schema": {"type": "object", "properties": {"fruits": fruits}}}
    wanted["schema"]["required"] = ["fruits"]
    with servers.ttft_serve(servers.demo_gguf()) as url:
        show("free", measure(listing, url, 0))
        show("constrained", measure(listing, url, 0, response_format=wanted))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scheduling, cache, weights, kv, schema)}
    for name in sys.argv[1:] or parts:
        parts[name]()
