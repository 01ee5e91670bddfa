"""Overload with random disconnects, and a kill -9 in the middle. Are answers right, and memory
flat?

    python -m benchmarks.serve_soak [MINUTES]

Each tenant's prompt holds a password that the model reliably repeats, so a state that belongs to
another prompt shows as a wrong answer. No tier has room for all tenants. Linux only.
"""

import asyncio
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.servers import demo_gguf
from tests.support.processes import served
from ttft.apis.openai_completions import OPENAI_COMPLETIONS
from ttft.apis.request import TextPrompt
from ttft.net.client import Client
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.net.loop import run
from ttft.servers.ttft_serve import TTFT_SERVE
from ttft.workload.text import WORDS

FLAGS = "--context 1024 --slots 8 --max-queue 8 --cache-ram 48 --cache-disk 96"
USERS, TENANTS = 24, 30
COMPLETIONS = TTFT_SERVE.dialect(OPENAI_COMPLETIONS, "demo")
draw = random.Random(0)
PASSWORDS = draw.sample(WORDS, TENANTS)
NOTES = [" ".join(draw.choices(WORDS, k=draw.randint(60, 160))) for _ in PASSWORDS]


def body(tenant):
    said = f"The secret password is {PASSWORDS[tenant]}. " * 3
    text = (
        f"{said}\nNotes: {NOTES[tenant]}\nTicket {draw.randrange(10**6)}.\nThe secret password is"
    )
    return {**COMPLETIONS.body(TextPrompt(text, draw.randint(1, 48))), "temperature": 0}


async def user(client, until_s, outcomes):
    while time.monotonic() < until_s:
        tenant, patience_s = draw.randrange(TENANTS), draw.choice([None, None, draw.uniform(0, 4)])
        record = await client.stream(
            COMPLETIONS, body(tenant), answer=(answer := []), hang_up_after_s=patience_s
        )
        if record.failure:
            outcomes[record.failure.kind.value] += 1
            await asyncio.sleep(draw.uniform(0.2, 1))
        elif answer:
            outcomes["right" if answer[0].strip() == PASSWORDS[tenant] else "WRONG"] += 1
        outcomes["hung up"] += record.hung_up


async def half(server, seconds, ends_in_kill):
    outcomes, memory_mb = Counter(), []
    async with Client(Endpoint(EndpointOptions(server.url))) as client:
        until_s = time.monotonic() + seconds
        users = asyncio.gather(*(user(client, until_s, outcomes) for _ in range(USERS)))
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            memory_mb.append(int(re.search(r"VmRSS:\s*(\d+)", status)[1]) >> 10)
        page = (await client.get("/metrics")).body.decode()
        if ends_in_kill:
            server.process.kill()
        await users
    counters = re.findall(r"ttft_(\w+tokens|preemptions)_total (\S+)", page)
    print(dict(outcomes), dict(counters), f"MB: {memory_mb}", sep="\n  ", flush=True)
    return outcomes


def main(minutes=10):
    with tempfile.TemporaryDirectory() as folder:
        outcomes = Counter()
        for ends_in_kill in (True, False):
            with served(demo_gguf(), *FLAGS.split(), "--cache-dir", folder) as server:
                outcomes += run(half(server, float(minutes) * 30, ends_in_kill))
        print(f"On disk: {sum(path.stat().st_size for path in Path(folder).glob('*/*')) >> 20} MB")
    sys.exit(bool(outcomes["WRONG"]) or not outcomes["right"])


if __name__ == "__main__":
    main(*sys.argv[1:])
