"""What the engine benchmarks send. A seed fixes the arrivals and the text, for every server."""

import asyncio
import random
import statistics
import time

import numpy as np

from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.apis.request import TextPrompt
from ttft.net.client import Client
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.net.loop import run
from ttft.servers.ttft_serve import TTFT_SERVE
from ttft.workload.text import WORDS

DIALECT = TTFT_SERVE.dialect(OPENAI_CHAT, "demo")
TEMPLATE_TOKENS = 14  # Of the demo model, around a system prompt and a question.


class Visitor:
    def __init__(self, client, seed, extra):
        self.client, self.draw, self.extra = client, random.Random(seed), extra

    def words(self, count):
        return " ".join(self.draw.choices(WORDS, k=count))

    def fresh(self, tokens, output_tokens):
        return TextPrompt(self.words(tokens - TEMPLATE_TOKENS - 4), output_tokens, self.words(4))

    async def ask(self, prompt, after_s=0.0, answer=None):
        due_ns = time.monotonic_ns() + round(after_s * 1e9)
        await asyncio.sleep(after_s)
        body = {**DIALECT.body(prompt), "temperature": 0, **self.extra}
        record = await self.client.stream(DIALECT, body, due_ns=due_ns, answer=answer)
        assert record.ok, record.failure
        return record


def measure(workload, url, seed, **extra):
    async def visit():
        async with Client(Endpoint(EndpointOptions(url))) as client:
            visitor = Visitor(
                client, f"{getattr(workload, '__name__', None) or workload.keywords}{seed}", extra
            )
            return await workload(visitor)

    return run(visit())


def ttft_ms(records, percentile):
    return float(np.percentile([record.ttft_ms for record in records], percentile))


async def mixed(visitor):
    """30 Poisson arrivals at 1 a second: 48 tokens, every tenth 1,500, and 8 out."""
    arrivals_s = np.cumsum([visitor.draw.expovariate(1) for _ in range(30)]).tolist()
    prompts = [visitor.fresh(1500 if number % 10 == 4 else 48, 8) for number in range(30)]
    records = await asyncio.gather(*map(visitor.ask, prompts, arrivals_s))
    short = [record for record in records if record.input_tokens < 1000]
    return {
        "mixed, short p95 ms": ttft_ms(short, 95),
        "mixed, long p50 ms": ttft_ms([record for record in records if record not in short], 50),
        "mixed, longest gap ms": max(max(record.token_gaps_ms, default=0) for record in records),
    }


async def burst(visitor):
    """8 requests 20 ms apart, on one cold prefix of 1,000 tokens."""
    prefix = visitor.words(1000)
    asked = [visitor.ask(TextPrompt(visitor.words(16), 8, prefix), 0.02 * n) for n in range(8)]
    return {"burst, p95 ms": ttft_ms(await asyncio.gather(*asked), 95)}


async def conversations(visitor):
    """16 of 5 turns, each on 100 tokens of its own, taken in rotation by 4 clients."""
    waiting, records = asyncio.Queue(), []
    for _ in range(16):
        waiting.put_nowait((visitor.words(100), (), [visitor.words(24) for _ in range(5)]))

    async def take_turns():
        while not waiting.empty():
            system, history, (question, *later) = waiting.get_nowait()
            prompt = TextPrompt(question, 12, system, history)
            records.append(await visitor.ask(prompt, answer=(answer := [])))
            if later:
                waiting.put_nowait((system, (*history, question, "".join(answer)), later))

    await asyncio.gather(*(take_turns() for _ in range(4)))
    return {"conversations, p95 ms": ttft_ms(records, 95)}


async def idle(visitor, tokens, count):
    records = [await visitor.ask(visitor.fresh(tokens, 2)) for _ in range(count)]
    return {f"idle, {tokens:,} tokens ms": ttft_ms(records, 50)}


async def after_cached(visitor):
    system = visitor.words(4000 - TEMPLATE_TOKENS)
    records = [await visitor.ask(TextPrompt(visitor.words(58), 2, system)) for _ in range(6)]
    return {"64 tokens after 4,000 cached ms": ttft_ms(records[1:], 50)}


async def decoding(visitor):
    """From the first token of any stream to the last of all, per token."""
    figures = {}
    for streams, tokens in ((1, 128), (8, 96)):
        asked = (visitor.ask(visitor.fresh(20, tokens)) for _ in range(streams))
        records = await asyncio.gather(*asked)
        took_ms = max(r.e2e_ms for r in records) - min(r.ttft_ms for r in records)
        figures[f"decode, {streams} at once, ms a token"] = took_ms / (streams * (tokens - 1))
    return figures


def after_restart(start_server, seed, tokens=2000, starts=2):
    """Each start of the server sees the same system prompt of so many tokens."""

    def asking(question):
        async def restart(visitor):
            return (await visitor.ask(TextPrompt(question, 4, visitor.words(tokens)))).ttft_ms

        return restart

    for question in ("What is first on the list?", "Which word comes last?")[:starts]:
        with start_server() as url:
            waited_ms = measure(asking(question), url, seed)
    return {"after a restart ms": waited_ms}


def medians(runs):
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}
