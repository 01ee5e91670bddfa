"""What the proxy saves. `proxy_cost.py` measures what it costs.

python -m benchmarks.proxy [tenants killed burst engines]
"""

import asyncio
import random
import statistics
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks import servers
from benchmarks.serve_workloads import DIALECT, measure, ttft_ms
from benchmarks.serve_workloads import burst as design_burst
from tests.support.processes import proxied, truth_server
from ttft.apis.request import TextPrompt


@contextmanager
def proxy(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder, proxied(*arguments, cwd=folder, **options) as it:
        yield it


def tenant_load(tenants, each, tokens, users):
    async def tenant_load(visitor):
        prefixes = [visitor.words(tokens) for _ in range(tenants)] * each
        visitor.draw.shuffle(prefixes)

        async def user(own):
            return [await visitor.ask(TextPrompt(visitor.words(16), 4, prefix)) for prefix in own]

        answers = await asyncio.gather(*(user(prefixes[n::users]) for n in range(users)))
        records = [record for own in answers for record in own]
        hits = statistics.fmean(record.cached_tokens > tokens / 2 for record in records)
        return ttft_ms(records, 50), ttft_ms(records, 95), hits

    return tenant_load


def compare_routing(start_server, count, workload):
    p50_ms = []
    for routing in ("round-robin", "first-token"):
        with ExitStack() as stack:
            urls = [stack.enter_context(start_server()) for _ in range(count)]
            running = stack.enter_context(proxy(*urls, "--routing", routing))
            p50, p95, hits = measure(workload, running.url, 0)
        print(f"  {routing}: p50 {p50:.0f} ms, p95 {p95:.0f} ms, {hits:.0%} hit")
        p50_ms.append(p50)
    print(f"  {p50_ms[0] / p50_ms[1]:.1f} times lower")


def tenants():
    @contextmanager
    def start(flags):
        with truth_server(
            f"--per-prompt-token-us 200 --prefix-cache --cache-room 10 {flags}"
        ) as it:
            yield it.url

    for flags, users in (("", 32), ("--slots 1 --ttft-ms 20", 16)):
        print(f"32 tenants, {users} users, truth servers {flags}")
        compare_routing(partial(start, flags), 4, tenant_load(32, 50, 2000, users))


def engines():
    print("6 tenants of 300 tokens, on two of ttft serve with room for 4 each")
    start = partial(servers.ttft_serve, servers.demo_gguf(), "--context 1536 --cache-ram 0")
    compare_routing(start, 2, tenant_load(6, 8, 300, 1))


def killed():
    async def load(visitor):
        async def ask(after_s):
            await asyncio.sleep(after_s)
            body = DIALECT.body(TextPrompt(visitor.words(200), 20))
            return await visitor.client.stream(DIALECT, body)

        asyncio.get_running_loop().call_later(2, doomed.process.kill)
        return await asyncio.gather(*(ask(random.uniform(0, 5)) for _ in range(1000)))

    with truth_server() as doomed, truth_server() as other, proxy(doomed.url, other.url) as running:
        failed = [record for record in measure(load, running.url, 0) if not record.ok]
    unbegun = sum(record.ttft_ms is None for record in failed)
    print(f"Of 1,000 requests {len(failed)} failed, {unbegun} of them before their first token")


def burst(seeds=3):
    gguf, p95_ms = servers.demo_gguf(), {"direct": [], "proxied": []}
    for seed in range(seeds):
        with servers.llama_server(gguf) as url:
            p95_ms["direct"] += measure(design_burst, url, seed).values()
        with servers.llama_server(gguf) as url, proxy(url, "--max-in-flight", 4) as running:
            p95_ms["proxied"] += measure(design_burst, running.url, seed).values()
    before, after = map(statistics.median, p95_ms.values())
    print(
        f"Burst p95: {before:.0f} ms direct, {after:.0f} proxied, {before / after:.1f} times lower"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tenants, killed, burst, engines)}
    for name in sys.argv[1:] or parts:
        parts[name]()
