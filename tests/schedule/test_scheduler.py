"""The scheduler over plain integers, against a model that only checks what it is told."""

import random
from itertools import pairwise

import pytest

from ttft.schedule.cost import CostLearner, CostModel
from ttft.schedule.limits import StepLimits
from ttft.schedule.memory import KvMemory
from ttft.schedule.plan import Clear, Request, Restore, Save, Share
from ttft.schedule.policy import MIN_PATIENCE_S, Policy
from ttft.schedule.scheduler import Scheduler
from ttft.schedule.shelf import Shelf, Stored

STEP_MS = 64


class Rig:
    """A token takes a millisecond. A slot's cells are (owner's salt, token, unique number)."""

    def __init__(self, policy=Policy.FIRST_TOKEN, cells=8192, running=8, can_cut=True, shelf=0):
        self.shelf, self.cells, self.can_cut = Shelf(shelf, can_cut), cells, can_cut
        self.memory = KvMemory(cells, 2 * running, self.shelf)
        limits = StepLimits(running, STEP_MS, 4, 512)
        self.scheduler = Scheduler(self.memory, CostModel(0, 1), limits, policy)
        self.slots = [[] for _ in range(2 * running)]
        self.now_s, self.computed, self.token_times_s, self.numbered = 0.0, 0, {}, 0

    def add(self, tokens, max_tokens=1, **fields):
        self.scheduler.add(request := Request(list(tokens), max_tokens, self.now_s, **fields))
        self.token_times_s[request] = []
        return request

    def new_cells(self, salt, tokens):
        self.numbered += len(tokens)
        return [(salt, token, self.numbered - n) for n, token in enumerate(tokens)]

    def move(self, move):
        match move:
            case Clear(slot, start):
                assert self.can_cut or start == 0
                del self.slots[slot][start:]
            case Share(source, slot, length):
                assert not self.slots[slot] and (self.can_cut or length == len(self.slots[source]))
                self.slots[slot] = self.slots[source][:length]
            case Save(slot, salt, tokens):
                assert [cell[:2] for cell in self.slots[slot]] == [(salt, t) for t in tokens]
                self.shelf.put(Stored(salt, tokens, len(tokens), None))
            case Restore(stored, slot):
                assert not self.slots[slot]
                self.slots[slot] = self.new_cells(stored.salt, stored.tokens)
                self.check_capacity()

    def check_capacity(self):
        assert len({cell for slot in self.slots for cell in slot}) <= self.cells

    def step(self):
        plan = self.scheduler.plan(self.now_s)
        for move in plan.moves:
            self.move(move)
        self.shelf.trim()
        for request, slot, start, tokens, _ in plan.chunks:
            self.slots[slot] += self.new_cells(request.salt, tokens)
            expected = [(request.salt, token) for token in request.tokens[: start + len(tokens)]]
            assert [cell[:2] for cell in self.slots[slot]] == expected
        self.check_capacity()
        size = sum(len(chunk.tokens) for chunk in plan.chunks)
        assert size <= STEP_MS + 4 + self.scheduler.limits.running
        self.now_s, self.computed = self.now_s + size / 1000, self.computed + size
        sampled = {chunk.request: 7 for chunk in plan.chunks if chunk.samples}
        self.scheduler.commit(plan.chunks, sampled)
        for request in sampled:
            self.token_times_s[request].append(self.now_s)
            if request.output_tokens == request.max_tokens:
                self.scheduler.remove(request)
        self.memory.check_books()
        return size

    def finish(self):
        while self.scheduler.requests:
            assert self.step(), "no request can get on"

    def ttft_ms(self, request):
        return round((self.token_times_s[request][0] - request.arrival_s) * 1000)


def prompt(name, length):
    return [name * 10_000 + n for n in range(length)]


@pytest.mark.parametrize(
    ("policy", "overtakes", "old_stream_stalls", "young_stream_stalls"),
    [
        (Policy.FIRST_TOKEN, True, False, False),
        (Policy.DECODE_FIRST, False, False, False),
        (Policy.PREFILL_FIRST, False, True, True),
        (Policy.FCFS, False, False, True),
    ],
)
def test_each_policy_has_its_order(policy, overtakes, old_stream_stalls, young_stream_stalls):
    rig = Rig(policy)
    streams = [rig.add(prompt(1, 10), 60), rig.add(prompt(2, 10), 60)]
    rig.step()
    long = rig.add(prompt(3, 2000))
    streams[1].arrival_s = 0.03  # As if the long prompt had come between the two, and waited.
    rig.step()
    short = rig.add(prompt(4, 20))
    rig.finish()
    assert (rig.ttft_ms(short) <= STEP_MS) == overtakes
    assert rig.ttft_ms(long) < 2100
    for stream, stalls in zip(streams, (old_stream_stalls, young_stream_stalls), strict=True):
        times_s = rig.token_times_s[stream]
        assert (max(b - a for a, b in pairwise(times_s)) > 1) == stalls


def test_a_long_prompt_is_overtaken_for_a_bounded_time():
    rig = Rig()
    long = rig.add(prompt(0, 1000))
    for name in range(1, 400):
        rig.add(prompt(name, 64))
        rig.step()
    assert MIN_PATIENCE_S * 1000 < rig.ttft_ms(long) < MIN_PATIENCE_S * 1000 + 1000 + 2 * STEP_MS


@pytest.mark.parametrize("policy", Policy)
def test_priority_takes_a_slot_from_running_answers(policy):
    rig = Rig(policy, running=2)
    batch = [rig.add(prompt(name, 20), 500) for name in range(4)]
    rig.step()
    urgent = rig.add(prompt(9, 40), priority=-1)
    rig.finish()
    assert rig.ttft_ms(urgent) <= STEP_MS
    assert [len(rig.token_times_s[request]) for request in batch] == [500] * 4


@pytest.mark.parametrize("policy", Policy)
def test_a_burst_on_a_cold_prefix_computes_it_once(policy):
    rig = Rig(policy)
    burst = [rig.add(prompt(0, 1000) + prompt(name, 20)) for name in range(1, 9)]
    rig.finish()
    assert rig.computed == 1000 + 8 * 20
    assert sum(request.cached_tokens for request in burst) == 7 * 1000


def test_a_salt_keeps_tenants_apart():
    rig = Rig()
    requests = [rig.add(prompt(0, 200), salt=salt) for salt in (1, 2, 1)]
    rig.finish()
    assert sum(request.cached_tokens for request in requests[::2]) > 190
    assert requests[1].cached_tokens == 0


def test_a_cancelled_prompt_leaves_its_prefix_cached():
    rig = Rig()
    cancelled = rig.add(prompt(0, 1000))
    rig.step(), rig.step()
    rig.scheduler.remove(cancelled)
    assert rig.step() == 0
    again = rig.add(prompt(0, 1000))
    rig.finish()
    assert again.cached_tokens == 2 * STEP_MS


@pytest.mark.parametrize(("shelf", "cached_tokens"), [(0, 0), (10_000, 599)])
def test_an_evicted_prefix_comes_back_from_the_shelf(shelf, cached_tokens):
    rig = Rig(cells=1000, shelf=shelf)
    for name in (1, 2, 1):
        request = rig.add(prompt(name, 600))
        rig.finish()
    assert request.cached_tokens == cached_tokens


def test_a_model_that_cannot_be_cut_resumes_from_checkpoints():
    rig, cached = Rig(can_cut=False, shelf=10_000), []
    for name in (1, 2, 3):
        request = rig.add(prompt(0, 300) + prompt(name, 50))
        rig.finish()
        cached.append(request.cached_tokens)
    assert cached == [0, 0, 300]


@pytest.mark.parametrize("seed", range(60))
def test_under_pressure_every_request_ends_and_the_books_balance(seed):
    draw = random.Random(seed)
    cells, can_cut = draw.choice([200, 300, 800]), draw.random() < 0.7
    rig = Rig(draw.choice(list(Policy)), cells, draw.randint(1, 5), can_cut, draw.choice([0, 600]))
    kept = set()
    for name in range(10, 50):
        tokens = prompt(draw.randrange(3), draw.randrange(100)) + prompt(name, draw.randint(1, 40))
        if kept and draw.random() < 0.3:  # The next turn of a conversation, or the same again.
            tokens = draw.choice(list(rig.token_times_s)).tokens[:139] + [name] * draw.randrange(2)
        checkpoints = set() if can_cut else {draw.randrange(len(tokens))}
        fields = {"priority": draw.choice([0, 0, 1]), "salt": draw.choice([0, 0, 5])}
        kept.add(rig.add(tokens, draw.randint(1, 60), checkpoints=checkpoints, **fields))
        for _ in range(draw.randrange(8)):
            rig.step()
        if rig.scheduler.requests and draw.random() < 0.2:
            rig.scheduler.remove(cancelled := draw.choice(rig.scheduler.requests))
            kept.remove(cancelled)
            rig.memory.check_books()
        if draw.random() < 0.03:
            rig.scheduler.plan(rig.now_s)
            rig.scheduler.start_over()
        rig.now_s += draw.choice([0, 0, 0, 6])
    rig.finish()
    assert all(request.output_tokens == request.max_tokens for request in kept)
    assert all(request.cached_tokens < request.prompt_tokens for request in kept)
    assert rig.scheduler.running == 0 and rig.memory.make_room(cells)


def test_the_cost_model_is_learnt_from_steps():
    truth, learner, draw = CostModel(8, 2, 0.002, 0.01), CostLearner(), random.Random(0)
    for _ in range(200):
        spans = [(draw.randrange(2000), draw.choice([1, 1, 64, 200])) for _ in range(2)]
        took_ms = truth.step_ms + sum(truth.span_ms(*span) for span in spans)
        learner.observe(spans, took_ms * draw.uniform(0.9, 1.1))
    assert learner.model.span_ms(1500, 100) == pytest.approx(truth.span_ms(1500, 100), rel=0.05)
    assert truth.span_ms(0, truth.tokens_within(101, 0, 999)) == pytest.approx(100, abs=1)
