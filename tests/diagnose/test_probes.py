"""Reading the doctor's records, in cases that a live server gives only now and then."""

import pytest

from ttft.diagnose.probes.answer import read_buffering
from ttft.diagnose.probes.cache import read_cache
from ttft.diagnose.probes.samples import Samples
from ttft.record.profile import PrefillFit
from ttft.record.record import Record
from ttft.record.run import Reference, Step


def answer(held_tokens, gaps_ms, step=Step.ANSWER):
    """From a server that takes 10 ms to its first token, and 5 ms to each later one."""
    ttft_ms = 10 + 5 * (held_tokens - 1)
    return Record(id="", due_at=0, step=step, ttft_ms=ttft_ms, token_gaps_ms=gaps_ms)


@pytest.mark.parametrize(
    ("answers", "held_tokens"),
    [
        ([answer(32, [0] * 31)], 200),
        ([answer(32, [0] * 31), answer(35, [0] * 34)], 200),
        ([answer(32, [0] * 10 + [2] + [0] * 20)], 200),
        ([answer(20, [0] * 19 + [5] * 80)], 20),
    ],
    ids=["whole", "of two lengths", "delivered in two pieces", "until a buffer is full"],
)
def test_what_holding_costs_the_reference_answer(answers, held_tokens):
    samples = Samples([answer(1, [], Step.FLOOR), *answers])
    held = read_buffering(samples, Reference(output_tokens=200)).held
    assert held.ms == pytest.approx(5 * (held_tokens - 1), rel=0.03)


@pytest.mark.parametrize(
    ("cached_tokens", "is_shared"),
    [([3, 264, 264, 264], True), ([120, 124, 264, 264], True), ([0, 0, 264, 264], False)],
)
def test_a_prefix_is_shared_in_flight_if_it_is_computed_once_in_all(cached_tokens, is_shared):
    def on_prefix(step, cached):
        known = {"planned_input_tokens": 300, "planned_cached_tokens": 256, "group": 1}
        return Record(id="", due_at=0, step=step, ttft_ms=50, cached_tokens=cached, **known)

    burst = [on_prefix(Step.CACHE_BURST, cached) for cached in cached_tokens]
    samples = Samples([on_prefix(Step.CACHE_REPEAT, 256), *burst])
    assert read_cache(samples, PrefillFit(10, 1, 0, 300), 1).shared_in_flight is is_shared
