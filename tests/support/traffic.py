"""Seeded traffic through a simulated application and server, with causes planted in it.

The server's queue is simulated, not drawn, so waits are related as real ones are.
"""

import heapq
import json
from dataclasses import dataclass, replace

import numpy as np

from ttft.record.record import MARKS

START_AT = 1_780_000_000.0
REGIONS, TYPES = ("us", "eu", "ap"), ("chat", "search", "summary")


@dataclass(frozen=True)
class World:
    requests: int = 1500
    utilisation: float = 0.15  # Of the prefill slots, by the requests as they are when healthy.
    slots: int = 1
    noise: float = 0.15  # The deviation of each phase's logarithm.
    check_ms: float = 8
    retrieval_ms: float = 35
    network_ms: float = 15
    own_tokens: int = 300
    token_ms: float = 0.15
    miss_share: float = 0.0  # Of the 2,000 tokens that prompts share.
    long_share: float = 0.0
    cold_ms: float = 0.0
    slowed_by: float = 1.0  # For a third of the run.
    far_region_ms: float = 0.0
    pace: float = 1.0  # Multiplies the time between arrivals.


def plant(cause, world, draw):
    ms = draw.uniform(450, 1200)
    # Work that is slower per request comes less often, so that it plants no queue as well.
    changes = {
        "retrieval": {"retrieval_ms": ms},
        "orchestration": {"check_ms": ms},
        "network": {"network_ms": ms / 1.5},
        "queueing": {"utilisation": draw.uniform(0.96, 1.0), "token_ms": 0.3},
        "head-of-line": {"long_share": 0.04, "slots": 1, "utilisation": 0.2},
        "cold-start": {"cold_ms": 5 * ms, "pace": draw.uniform(3, 30)},
        "contention": {"slowed_by": ms / 50, "pace": world.pace * 12},
        "long-prompt": {"own_tokens": int(ms / 0.15), "pace": world.pace * 12},
        "cache-routing": {"miss_share": 0.7, "token_ms": 0.25, "pace": world.pace * 6},
    }
    return replace(world, **changes[cause])


CAUSES = (
    "retrieval",
    "orchestration",
    "network",
    "queueing",
    "head-of-line",
    "cold-start",
    "contention",
    "long-prompt",
    "cache-routing",
)


def healthy(draw):
    return World(
        requests=int(draw.integers(600, 2500)),
        utilisation=draw.uniform(0.05, 0.4),
        slots=int(draw.choice([1, 2, 4])),
        noise=draw.uniform(0.08, 0.3),
        retrieval_ms=draw.uniform(10, 70),
        network_ms=draw.uniform(3, 35),
    )


def simulate(world, seed):
    """Columns, by name. One seed gives each request the same luck in every world."""
    draw, count = np.random.default_rng(seed), world.requests

    def around(ms):
        return ms * draw.lognormal(0, world.noise, count) / 1000

    tokens = 2000 + (world.own_tokens * draw.lognormal(0, 0.5, count)).astype(int)
    tokens += (draw.random(count) < world.long_share) * 9000
    cached = np.where(draw.random(count) < world.miss_share, 0, 2000)
    prefill_s = around(10 + world.token_ms * (tokens - cached))
    usual_s = (10 + world.token_ms * 340) / 1000 * np.exp(world.noise**2 / 2)
    gaps_s = draw.exponential(usual_s / world.slots / world.utilisation * world.pace, count)
    is_paused = draw.random(count) < 0.08
    received = START_AT + np.cumsum(gaps_s + is_paused * 400 * bool(world.cold_ms))
    prefill_s[count // 3 : 2 * count // 3] *= world.slowed_by
    regions = draw.choice(REGIONS, count, p=[0.6, 0.3, 0.1])
    network_s = around(world.network_ms + world.far_region_ms * (regions == "ap"))
    searching = received + around(world.check_ms)
    found = searching + around(world.retrieval_ms)
    ready = found + around(2)
    queued = ready + network_s / 2
    started, free_at, last_at, load_s = (
        np.zeros(count),
        [0.0] * world.slots,
        0,
        around(world.cold_ms),
    )
    for row in np.argsort(queued):
        if world.cold_ms and queued[row] - last_at > 300:
            free_at = [queued[row] + load_s[row]] * world.slots
        started[row], last_at = max(queued[row], heapq.heappop(free_at)), queued[row]
        heapq.heappush(free_at, started[row] + prefill_s[row])
    sent = started + prefill_s
    first, output_tokens = sent + network_s / 2, draw.integers(20, 200, count)
    marks = (received, searching, found, ready, queued, started, sent, first)
    return {
        **dict(zip(MARKS, (*marks, first + (output_tokens - 1) * around(25)), strict=True)),
        "input_tokens": tokens,
        "cached_tokens": cached,
        "output_tokens": output_tokens,
        "region": regions,
        "request_type": draw.choice(TYPES, count),
    }


def ttft_ms(columns):
    return 1000 * (columns["first_token_received_at"] - columns["request_received_at"])


def without_start_mark(columns):
    """As from a server that does not tell its queue from its prefill."""
    return {name: values for name, values in columns.items() if name != "inference_started_at"}


def write_jsonl(path, columns):
    rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
    path.write_text(
        "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
    )
    return path
