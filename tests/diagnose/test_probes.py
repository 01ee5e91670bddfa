"""Reading the doctor's records, in cases that a live server gives only now and then."""

import random

import pytest

from ttft.diagnose.probes.answer import read_buffering
from ttft.diagnose.probes.cache import read_cache
from ttft.diagnose.probes.gap import gap_between
from ttft.diagnose.probes.samples import Samples
from ttft.diagnose.verdicts.doctor import diagnose_probes
from ttft.record.profile import PrefillFit
from ttft.record.record import Record, ServerTimings
from ttft.record.run import Examination, Reference, Run, RunInfo, ServerFacts, Step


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


@pytest.mark.parametrize(("count", "other_count"), [(2, 2), (3, 3), (2, 5), (5, 9), (12, 12)])
def test_noise_alone_seldom_makes_a_gap(count, other_count):
    source = random.Random(0)

    def waits_ms(size):
        return [source.lognormvariate(7, 0.3) for _ in range(size)]

    gaps = [gap_between(waits_ms(count), waits_ms(other_count)) for _ in range(1000)]
    assert sum(gap.is_decided for gap in gaps) <= 15


def test_an_outlier_does_not_hide_a_gap():
    gap = gap_between([*range(440, 460, 2)], [*range(190, 210, 2), 2000])
    assert gap.is_decided and gap.ms == pytest.approx(250, abs=10)


def diagnosed(
    floors_ms, connect_ms=0.4, page_ms=0.3, longest=2000, told=None, others=(), engine_ms=None
):
    """Of a server that takes 0.01 ms a token."""

    def sent(step, tokens, wait_ms, **fields):
        known = {"input_tokens": tokens, "ttft_ms": wait_ms + tokens / 100, "server": told}
        return Record(id="", due_at=0, step=step, **known, **fields)

    records = [sent(Step.FLOOR, 20, ms) for ms in floors_ms]
    records += [sent(Step.FRESH_CONNECTION, 20, ms, connect_ms=connect_ms) for ms in floors_ms]
    usual_ms = sorted(floors_ms)[len(floors_ms) // 2]
    records += [sent(Step.LADDER, longest // share, usual_ms) for share in (1, 1, 2, 4, 8)]
    examination = Examination(
        Reference(), [page_ms] * 5, others_in_flight=list(others), engine_ms=engine_ms
    )
    info = RunInfo(id="", started_at=0, url="u", server=ServerFacts(), examination=examination)
    return diagnose_probes(Run(info, records))


STEADY_MS = [600, 602, 598, 601, 599, 600, 603]
VARYING_MS = [100, 120, 700, 800, 900, 1100, 1500]


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [
        ({"floors_ms": STEADY_MS}, "unexplained"),
        ({"floors_ms": STEADY_MS, "connect_ms": 400, "page_ms": 405}, "network"),
        ({"floors_ms": STEADY_MS, "page_ms": 405}, "gateway"),
        ({"floors_ms": STEADY_MS, "page_ms": 1000}, "unexplained"),
        ({"floors_ms": STEADY_MS, "told": ServerTimings(queue_ms=550)}, "contention"),
        ({"floors_ms": STEADY_MS, "told": ServerTimings(load_ms=550)}, "cold-start"),
        (
            {"floors_ms": STEADY_MS, "told": ServerTimings(prefill_ms=5, total_ms=590)},
            "server-overhead",
        ),
        ({"floors_ms": STEADY_MS, "engine_ms": 20}, "server-overhead"),
        ({"floors_ms": STEADY_MS, "engine_ms": 580}, "unexplained"),
        ({"floors_ms": VARYING_MS}, "unexplained"),
        ({"floors_ms": VARYING_MS, "others": [9, 12, 8]}, "contention"),
    ],
)
def test_a_large_floor_is_named_only_by_a_witness(evidence, cause):
    assert diagnosed(**evidence).findings[0].cause == cause


def test_an_extrapolated_wait_says_so_and_meets_no_target():
    result = diagnosed([20, 21, 19, 20], longest=400)
    assert result.is_extrapolated and result.meets_target is None
    assert result.verdict.startswith("The reference workload was not measured.")
