"""The time and CPU that the proxy adds, beside nginx. The hop has one core, and the load the other.

python -m benchmarks.proxy_cost [streams long_prompts floods]
"""

import gzip
import itertools
import json
import os
import random
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import servers
from benchmarks.proxy import proxy
from benchmarks.stream_ends import (
    ANSWER_HEAD,
    LAST_CHUNK,
    Asker,
    FloodAsker,
    StreamEnds,
    Timings,
    chunk,
    event,
)
from ttft.net.open_files import raise_open_file_limit

HOP_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
ON_HOP_CORE = ("taskset", "-c", str(HOP_CORE))
ROUNDS = 3
WARM_UP_S = 4  # For all streams to begin, and for the painter to start.
LOADS = ((64, 20), (500, 50), (1000, 50))  # Streams, and ms between tokens.
MEAN_TOKENS = 64
LONG_PROMPT_CHARS = 400_000  # About 100,000 tokens.
VOCABULARY = ["".join(random.Random(n).choices("etaoinshrdlu", k=2 + n % 7)) for n in range(2000)]


@contextmanager
def direct(url):
    yield url


def nginx(url):
    """With connections kept open on both sides, and requests held in memory, as in ttft."""
    pool = f"upstream pool {{ server {url.removeprefix('http://')}; keepalive 1024; }}"
    directives = (
        'proxy_buffering off; proxy_http_version 1.1; proxy_set_header Connection ""; '
        "client_body_buffer_size 1m;"
    )
    return servers.nginx("http://pool", directives, ON_HOP_CORE, pool)


@contextmanager
def ttft(url, *flags):
    with proxy(url, *flags, launcher=ON_HOP_CORE) as running:
        yield running.url


def ttft_mending(url):
    return ttft(url, "--mend")


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [child for task in tasks for child in (task / "children").read_text().split()]


def cpu_s():
    """Used so far by the hop, by its own children such as the painter, and by this process."""

    def used_s(pids):
        stats = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(path.read_text().split()[0]) for path in stats) / 1e9

    hops = children_of("self")
    helpers = [child for hop in hops for child in children_of(hop)]
    return np.array([used_s(hops), used_s(helpers), time.process_time()])


@contextmanager
def loaded(way, streams, gap_ms, seed):
    """Gives the ends, the hop's URL and the streams' timings, once all the streams are running."""
    with ExitStack() as stack:
        ends = StreamEnds(gap_ms, seed)
        is_up = threading.Event()

        def answer_until_up():
            while not is_up.is_set():
                ends.run(0.01)

        (answering := threading.Thread(target=answer_until_up)).start()
        try:
            url = stack.enter_context(way(ends.url))
        finally:
            is_up.set()
            answering.join()
        stack.enter_context(closing(ends))
        timings, answer_s = Timings(), MEAN_TOKENS * gap_ms / 1000
        bodies = itertools.cycle([short_body(ends.draw) for _ in range(4096)])
        askers = [Asker(ends, url, bodies.__next__, timings) for _ in range(streams)]
        for asker in askers:
            ends.at(time.time_ns() + int(ends.draw.uniform(0, answer_s * 1e9)), asker.ask)
        ends.run(WARM_UP_S)
        yield ends, url, timings


def prose(draw, chars):
    lines = (" ".join(draw.choices(VOCABULARY, k=12)) + ".\n" for _ in range(chars // 60 + 1))
    return "".join(lines)[:chars]


def body_of(messages, **more):
    return json.dumps({"model": "m", "stream": True, "messages": messages, **more}).encode()


def short_body(draw):
    return body_of([{"role": "user", "content": prose(draw, 1000)}])


def spread(values_ms):
    p50, p99 = np.percentile(values_ms, [50, 99])
    return f"{p50:.2f} / {p99:.2f}"


def streams(seconds=6, ways=(direct, nginx, ttft), loads=LOADS, rounds=ROUNDS):
    for count, gap_ms in loads:
        print(f"{count} streams of {1000 // gap_ms} tokens a second. Added ms, at p50 / p99:")
        for seed, way in itertools.product(range(rounds), ways):
            with loaded(way, count, gap_ms, seed) as (ends, _, timings):
                before_s = cpu_s()
                ends.run(seconds, is_timing=True)
                hop_s, painter_s, own_s = cpu_s() - before_s
            print(
                f"  {way.__name__:7} first token {spread(timings.first_ms)}, "
                f"later {spread(timings.later_ms)}, at worst {max(timings.later_ms):.1f}; "
                f"{timings.tokens / seconds:,.0f} tokens a second, "
                f"{hop_s / timings.tokens * 1e6:.1f} µs of CPU each; "
                f"busy: hop {hop_s / seconds:.0%}, painter {painter_s / seconds:.0%}, "
                f"load {own_s / seconds:.0%}",
                flush=True,
            )


def conversation(system_chars, messages, turns):
    """The bodies of its turns. A clock in the system prompt changes on each."""
    draw = random.Random(0)
    system = prose(draw, system_chars)
    each_chars = (LONG_PROMPT_CHARS - system_chars) // messages
    said = [
        {"role": "assistant" if n % 2 else "user", "content": prose(draw, max(each_chars, 100))}
        for n in range(messages + 2 * turns)
    ]
    for turn in range(turns):
        yield body_of([clocked(system, turn), *said[: messages + 2 * turn]])


def agent_steps(calls, turns):
    """The same for an agent, whose 40 tools also come in a new order each time."""
    draw = random.Random(0)
    system = prose(draw, 12_000)

    def tool(number):
        fields = {name: {"type": "string", "description": prose(draw, 100)} for name in "abcde"}
        schema = {"type": "object", "properties": fields, "required": ["a"]}
        function = {"name": f"tool{number}", "description": prose(draw, 500), "parameters": schema}
        return {"type": "function", "function": function}

    tools = list(map(tool, range(40)))
    said = [{"role": "user", "content": prose(draw, 200)}]
    result_chars = (LONG_PROMPT_CHARS - len(system) - len(json.dumps(tools))) // calls - 200
    for number in range(calls + turns):
        function = {"name": "tool0", "arguments": json.dumps({"a": prose(draw, 100)})}
        call = {"id": f"call{number}", "type": "function", "function": function}
        said.append({"role": "assistant", "content": None, "tool_calls": [call]})
        result = prose(draw, result_chars)
        said.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    for turn in range(turns):
        draw.shuffle(tools)
        yield body_of([clocked(system, turn), *said[: 1 + 2 * (calls + turn)]], tools=tools)


def clocked(system, turn):
    return {"role": "system", "content": f"You help.\nThe time is 12:{turn:02}.\n{system}"}


SHAPES = {
    "one long system prompt": partial(conversation, LONG_PROMPT_CHARS, 1),
    "500 messages": partial(conversation, 12_000, 501),
    "3,000 messages": partial(conversation, 12_000, 3001),
    "250 calls of 40 tools": partial(agent_steps, 250),
}


def long_prompts(seconds=5, ways=(nginx, ttft, ttft_mending), shapes=SHAPES):
    """A turn every quarter of a second, among 64 other streams."""
    for shape, way in itertools.product(shapes, ways):
        bodies = iter(list(SHAPES[shape](turns=5 * seconds)))
        with loaded(way, 64, 20, seed=0) as (ends, url, others):
            own = Timings()
            asker = Asker(ends, url, bodies.__next__, own, pause_ns=100_000_000, tokens=[2])
            ends.at(time.time_ns(), asker.ask)
            ends.run(seconds, is_timing=True)
        first_ms, *later_ms = own.first_ms
        print(
            f"{shape:23} {way.__name__:13} adds {first_ms:.1f} ms to the first turn, and to later "
            f"ones {np.median(later_ms):.1f} (at worst {max(later_ms):.1f}); "
            f"others' tokens {spread(others.later_ms)}, at worst {max(others.later_ms):.1f}",
            flush=True,
        )


def floods(seconds=3):
    """What an answer that no model would give does to 64 other streams."""
    token = event({"content": "a"})
    tokens = token * (20_000_000 // len(token))
    compressed_head = ANSWER_HEAD[:-2] + b"content-encoding: gzip\r\n\r\n"
    answers = {
        "200 MB with no line break": (ANSWER_HEAD, b"data: " + b"x" * 200_000_000),
        "20 MB of tokens at once": (ANSWER_HEAD, tokens),
        "20 MB of tokens in gzip": (compressed_head, gzip.compress(tokens)),
        "50 MB of line breaks in gzip": (compressed_head, gzip.compress(b"\n" * 50_000_000)),
    }
    for name, (head, body) in answers.items():
        answer = head + chunk(body) + LAST_CHUNK
        with loaded(ttft, 64, 20, seed=0) as (ends, url, others):
            asker = FloodAsker(ends, url, short_body(ends.draw), answer)
            ends.run(seconds, is_timing=True)
        print(
            f"{name:29} others' tokens {spread(others.later_ms)}, at worst "
            f"{max(others.later_ms):.1f}; {min(asker.received_bytes / len(body), 1):.0%} passed",
            flush=True,
        )


if __name__ == "__main__":
    raise_open_file_limit()
    os.sched_setaffinity(0, {LOAD_CORE})
    parts = {part.__name__: part for part in (streams, long_prompts, floods)}
    for name in sys.argv[1:] or parts:
        parts[name]()
