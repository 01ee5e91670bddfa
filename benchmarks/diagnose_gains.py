"""On real sockets: is the gain that `diagnose` predicts what removing the fault really gives?

python -m benchmarks.diagnose_gains
"""

import asyncio
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

import ttft
from tests.support.processes import truth_server, ttft_json

SERVER = "--ttft-ms 20 --per-prompt-token-us 100 --itl-ms 5 --jitter-ms 4"
LOAD = "--input-tokens 200-600 --output-tokens 30 --requests 200"
SHARED = "--rate 20 --input-tokens 3800-4400 --shared-tokens 3600 --prefix-groups 8"
# Cause: the load, and the server's flags with the fault and without it.
SERVER_FAULTS = {
    "queueing": ("--rate 15", "--slots 1", ""),
    "queueing, slots held": ("--concurrency 6", "--slots 2 --hold-slots", ""),
    "reasoning": ("--rate 15", "--reasoning-tokens 80", ""),
    "reasoning, hidden": ("--rate 15", "--reasoning-tokens 80 --hide-reasoning", ""),
    "buffering": ("--rate 15 --output-tokens 40-160", "--buffer", ""),
    "no-prefix-cache": (SHARED, "", "--prefix-cache"),
}


def outcome(before, after):
    """The first finding, its predicted gain, and the real one."""
    found, fixed = (ttft_json("diagnose", path) for path in (before, after))
    first, at = found["findings"][0], found["percentile"]
    return first["cause"], first["gain_ms"], found["wait_ms"][at] - fixed["wait_ms"][at]


def server_fault(name, folder):
    load, *servers = SERVER_FAULTS[name]

    def bench(number):
        with truth_server(f"{SERVER} {servers[number]}") as truth:
            path = Path(folder) / f"{name}{number}.jsonl"
            ttft_json("bench", truth.url, *f"{LOAD} {load}".split(), "--out", path)
        return path

    with ThreadPoolExecutor() as pool:
        return outcome(*pool.map(bench, (0, 1)))


async def application(url, retrieval_s):
    """A policy check runs beside retrieval, and would still take its time without it."""
    client, draw = (
        ttft.instrument(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-")),
        random.Random(0),
    )

    async def step(name, seconds):
        with ttft.stage(name):
            await asyncio.sleep(seconds)

    @ttft.trace()
    async def answer(noise):
        await asyncio.gather(step("retrieval", retrieval_s * noise), step("policy", 0.15))
        messages = [{"role": "user", "content": "word " * 300}]
        async for _ in await client.chat.completions.create(
            model="m", messages=messages, stream=True
        ):
            pass

    async with client, asyncio.TaskGroup() as tasks:
        for _ in range(100):
            tasks.create_task(answer(draw.lognormvariate(0, 0.3)))
            await asyncio.sleep(0.03)


def application_fault(folder):
    paths = [Path(folder) / name for name in ("slow.jsonl", "quick.jsonl")]
    with truth_server(SERVER) as truth:
        for path, retrieval_s in zip(paths, (0.6, 0), strict=True):
            ttft.configure(path)
            asyncio.run(application(truth.url, retrieval_s))
            ttft.flush()
    return outcome(*paths)


def main():
    started_s = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        results = {name: server_fault(name, folder) for name in SERVER_FAULTS}
        results["retrieval"] = application_fault(folder)
    for name, (cause, predicted_ms, real_ms) in results.items():
        print(
            f"| {name} | {cause} | {predicted_ms:.0f} | {real_ms:.0f} | "
            f"{predicted_ms / real_ms - 1:+.0%} |"
        )
    print(f"{time.monotonic() - started_s:.0f} s")


if __name__ == "__main__":
    main()
