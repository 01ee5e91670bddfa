"""Something early in the prompt changes, so all that follows it is computed again."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ttft.diagnose.causes import long_prompt
from ttft.diagnose.causes.cause import Cause
from ttft.diagnose.finding import Claim
from ttft.diagnose.fleet import Fleet
from ttft.diagnose.prompts.changes import Why
from ttft.diagnose.prompts.replay import Fault
from ttft.diagnose.traffic.books import Traffic
from ttft.servers.remedy import Advice
from ttft.units import percent

KEEP_STABLE = Advice(
    "Keep timestamps, ids and retrieved text after all that repeats in a prompt; `ttft lint` shows "
    "where prompts part."
)
_MOVE = "Move it after all that repeats, into the last message"
# Each new tenant or conversation misses once, and that is no fault.
_FAULTS = {
    Why.TIMESTAMP: Fault(
        "A timestamp changes ahead of text that repeats",
        f"{_MOVE}, or give only the date.",
        least_share=0.02,
    ),
    Why.RANDOM_ID: Fault(
        "An id changes ahead of text that repeats",
        f"{_MOVE}, or into the request's metadata.",
        least_share=0.02,
        least_requests=2,
    ),
    Why.USER_NAME: Fault(
        "A user's name comes ahead of text that all users share",
        "Put what is particular to a user after the shared instructions.",
        least_share=0.01,
        least_requests=2,
    ),
    Why.VALUE: Fault(
        "A value changes ahead of text that repeats", f"{_MOVE}.", least_share=0.3, least_requests=2
    ),
    Why.TOOL_ORDER: Fault("The same tools come in a changing order", "Sort the tools by name."),
    Why.KEY_ORDER: Fault(
        "The same JSON comes with its keys in a changing order", "Serialise it with sorted keys."
    ),
    Why.TOOL_SET: Fault(
        "The set of tools changes, and tools come first in a prompt",
        "Send one set throughout, or a few fixed ones, and steer with tool_choice.",
        least_share=0.3,
        least_requests=2,
    ),
    Why.EVIDENCE_FIRST: Fault(
        "Retrieved or other changing text comes ahead of text that repeats",
        "Put instructions and history first, and the evidence in the last message.",
        least_share=0.3,
        least_requests=2,
    ),
    Why.SLIDING: Fault(
        "History slides: the oldest turn goes at every turn",
        long_prompt.FOLD_HISTORY,
        least_share=0.05,
        least_requests=2,
    ),
    Why.REWRITTEN: Fault(
        "History or its summary is rewritten at every turn",
        long_prompt.FOLD_HISTORY,
        least_share=0.05,
        least_requests=2,
    ),
}


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    costs_ms = traffic.gathered(lambda at: at.prompts.stranded * at.prompts.token_ms)
    if met := traffic.affected_by(costs_ms):
        codes, places = traffic.table.labels("broke_at")
        place = places[int(np.bincount(codes, traffic.table.known("stranded_share")).argmax())]
        text = (
            f"{met.who} part from earlier ones in {place}, ahead of text that repeats. That is "
            f"{percent(met.median('stranded_share'))} of the prompt, and prefilling it again "
            f"typically takes {met.usual}."
        )
        yield replace(met.claim(text, [KEEP_STABLE]), where=place)
    if traffic.idle_cache_tokens:
        yield Claim(traffic.describe_idle_cache(), [KEEP_STABLE], needs=long_prompt.CAUSE.name)


def _in_metrics(fleet: Fleet) -> Iterator[Claim]:
    if fleet.misses_cache and fleet.usual.hit_share and fleet.usual.replicas == 1:
        yield Claim(fleet.describe_cache(), [KEEP_STABLE])


CAUSE = Cause(
    "unstable-prefix",
    in_traffic=_in_traffic,
    in_metrics=_in_metrics,
    in_prompts=lambda replay: replay.claims(_FAULTS),
    is_waste=True,
)
