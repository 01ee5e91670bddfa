"""A short prompt waits for the prefill of a long one that came just before it."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes import queueing
from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.diagnose.traffic.books import Traffic
from ttft.servers.remedy import Lever, Remedy
from ttft.servers.server import Server
from ttft.units import duration


def _remedies(server: Server) -> list[Remedy]:
    return remedies_for(
        server,
        Lever.SHORT_PROMPTS_FIRST,
        own="Turn on chunked prefill, or send long prompts to a replica of their own.",
        hosted="Send long prompts to a separate deployment or key.",
    )


def _in_probes(price: Price) -> Iterator[Claim]:
    seen = price.seen.interference
    text = (
        f"A short prompt sent just after one of {seen.long_tokens:,} tokens waited "
        f"{duration(seen.short_delay.ms)} for it. The saving is for a request just behind "
        "a reference prompt that missed the cache."
    )
    claim = price.behind_long_prompt.claim(text, _remedies(price.seen.server))
    is_short_of_slots = price.seen.concurrency.tiny_prompts_queue or price.slots == 1
    if is_short_of_slots and queueing.has_spare_compute(price):
        claim.unless = [queueing.CAUSE.name]  # A symptom of the queue, which more slots cure.
    yield claim


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    costs_ms = traffic.gathered(lambda at: np.where(at.time.is_behind_long, at.time.queue_ms, 0))
    if met := traffic.affected_by(costs_ms):
        at = traffic.busiest
        longest_tokens = np.quantile(at.visits.tokens - at.visits.cached, 0.99, method="higher")
        text = (
            f"{met.who} are short, but waited behind a long prompt of up to {longest_tokens:,.0f} "
            f"tokens, typically for {met.usual}. Short ones that come at other times hardly wait."
        )
        yield met.claim(text, _remedies(traffic.server))


CAUSE = Cause(
    "head-of-line",
    _in_probes,
    _in_traffic,
    is_waste=True,
    summary="Short prompts wait behind long ones",
)
