"""One simulated engine: the real scheduler, with a cost model in the place of the model."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import astuple
from functools import partial

from ttft.predict.clock import Clock
from ttft.predict.machine import Machine
from ttft.predict.profiled import Profiled
from ttft.predict.visit import Visit
from ttft.record.record import FailureKind
from ttft.schedule.cost import CostModel
from ttft.schedule.limits import StepLimits, engine_limits
from ttft.schedule.memory import KvMemory
from ttft.schedule.plan import Chunk, Request, Save
from ttft.schedule.scheduler import Scheduler
from ttft.schedule.shelf import WORTH_MOVING_TOKENS, Shelf, Stored
from ttft.servers.runtime import Setup

MAX_COAST_STEPS = 128  # All take the same time, though their contexts grow.
# Any more wait in order of arrival, so that an overload stays quick to simulate.
_SEEN_WAITING = 64
_CACHED_PREFIXES = 2048


class _Shelf(Shelf[None]):
    """Its sizes are in tokens."""

    def lacks(self, salt: int, tokens: list[int]) -> bool:
        return self.capacity_bytes > 0 and salt == 0 and super().lacks(salt, tokens)

    def keep(self, salt: int, tokens: list[int]) -> None:
        self.put(Stored(salt, tokens, len(tokens), None))
        self.trim()


def planning_cost(machine: Machine) -> CostModel:
    """What the engine would learn of its own steps."""
    return CostModel(*(machine.slowness * ms for ms in astuple(_predicted_cost(machine))))


def _predicted_cost(machine: Machine) -> CostModel:
    if isinstance(pace := machine.stepping, Profiled):
        return pace.cost
    short_tokens, long_tokens, depth_tokens = 64, 1088, 4096
    short_ms = pace.step_ms([(0, short_tokens)])
    long_ms = pace.step_ms([(0, long_tokens)])
    deep_ms = pace.step_ms([(depth_tokens, long_tokens)])
    token_ms = (long_ms - short_ms) / (long_tokens - short_tokens)
    pair_ms = (deep_ms - long_ms) / depth_tokens / long_tokens
    return CostModel(max(short_ms - short_tokens * token_ms, 0.0), token_ms, pair_ms, pair_ms)


class SimulatedWorker:
    """A worker that only prefills hands each request on after its first token."""

    def __init__(
        self,
        clock: Clock,
        machine: Machine,
        setup: Setup,
        hand_on: Callable[[Visit], None] | None = None,
    ) -> None:
        self._clock = clock
        self._pace, self._slowness = machine.stepping, machine.slowness
        self._setup = setup
        self._hand_on = hand_on
        self._shares_prefixes = setup.has_prefix_cache and setup.shares_running
        cost = planning_cost(machine)
        if setup.batch_tokens is None:
            limits = engine_limits(setup.slots, setup.itl_target_ms, cost)
            slots = 2 * setup.slots
        else:
            tokens = max(setup.batch_tokens, 2)
            limits = StepLimits(
                running=setup.slots,
                step_ms=math.inf,
                min_step_tokens=1,
                max_step_tokens=tokens,
                max_chunk_tokens=setup.chunk_tokens or tokens,
            )
            slots = setup.slots + _CACHED_PREFIXES if self._shares_prefixes else setup.slots
        self._shelf = _Shelf(setup.shelf_tokens if setup.shares_running else 0, can_cut=True)
        self._finished = _Shelf(setup.shelf_tokens, can_cut=True)  # If running ones share nothing.
        self._memory = KvMemory(setup.kv_tokens, slots + 1, self._shelf)
        self.scheduler = Scheduler(self._memory, cost, limits, setup.policy)
        self._queue: deque[Visit] = deque()
        self._visits: dict[Request, Visit] = {}
        self._received: dict[Request, Stored[None]] = {}
        self._is_busy = False
        self._coast: tuple[float, float, int] | None = None  # Start, one step's time, steps.

    @property
    def in_flight(self) -> int:
        return len(self._queue) + len(self._visits)

    def add(self, visit: Visit) -> None:
        setup = self._setup
        is_new = visit.first_s is None
        if is_new:
            visit.queue_depth = self.in_flight - self.scheduler.running
        if visit.input_tokens + visit.output_tokens > setup.kv_tokens:
            visit.failure = FailureKind.TOO_LONG
        elif is_new and self.in_flight - setup.slots >= (setup.max_queue or math.inf):
            visit.failure = FailureKind.RATE_LIMIT
        if visit.failure:
            return visit.on_end(visit)
        self._queue.append(visit)
        if self._coast:  # It ends with the step under way.
            start_s, step_s, steps = self._coast
            self._coast_for(
                start_s, step_s, min(int((self._clock.now_s - start_s) / step_s) + 1, steps)
            )
        elif not self._is_busy:
            self._is_busy = True
            self._clock.call_at(self._clock.now_s, self._step)

    def _step(self) -> None:
        self._take_from_queue()
        self._is_busy = bool(self._visits)
        if not self._is_busy:
            return
        if self._only_answers_are_left() and self._try_to_coast():
            return
        plan = self.scheduler.plan(self._clock.now_s)
        for move in plan.moves:
            if isinstance(move, Save):
                self._shelf.put(Stored(move.salt, move.tokens, len(move.tokens), None))
        if not self._received:
            self._shelf.trim()
        for chunk in plan.chunks if self._received else ():
            if stored := self._received.pop(chunk.request, None):
                self._shelf.remove(stored)
        splits = self._setup.batch_tokens is None
        self._run(self.scheduler.batches(plan) if splits else [plan.chunks])

    def _take_from_queue(self) -> None:
        setup = self._setup
        if setup.is_static and self._visits:
            return
        is_blind = setup.is_static or not setup.shares_running
        most_seen = setup.slots if is_blind else setup.slots + _SEEN_WAITING
        while self._queue and len(self._visits) < most_seen:
            visit = self._queue.popleft()
            tokens = visit.tokens()
            max_tokens = visit.output_tokens
            salt = 0 if self._shares_prefixes else visit.own_token
            is_new = visit.first_s is None
            known = 0  # Tokens whose state it comes with.
            if not is_new:  # Its state came from a prefill worker.
                known = len(tokens)
                max_tokens -= 1
                tokens.append(visit.own_token)
            elif setup.has_prefix_cache and not setup.shares_running:
                known = self._finished.prefixes.common(0, tokens[:-1])[0]
            if known < WORTH_MOVING_TOKENS:  # Too few for a shelf, and for attention to notice.
                tokens, known = tokens[known:], 0
                if is_new:
                    visit.cached_tokens += visit.input_tokens - len(tokens)
            request = Request(tokens, 1 if self._hand_on else max_tokens, visit.due_s, salt=salt)
            if known:
                self._received[request] = stored = Stored(salt, tokens[:known], 0, None)
                self._shelf.put(stored)
            self._visits[request] = visit
            self.scheduler.add(request)

    def _run(self, batches: list[list[Chunk]]) -> None:
        if not batches:
            return self._step()
        spans = [(chunk.start, len(chunk.tokens)) for chunk in batches[0]]
        took_ms = self._pace.step_ms(spans or [(0, 1)])
        if isinstance(self._pace, Profiled):
            last_chunks = (len(chunk.tokens) for chunk in batches[0] if chunk.samples)
            took_ms += self._pace.floor_ms(sum(count for count in last_chunks if count > 1))
        took_ms *= self._slowness
        self._clock.call_at(self._clock.now_s + took_ms / 1000, partial(self._commit, batches))

    def _commit(self, batches: list[list[Chunk]]) -> None:
        visits, now_s = self._visits, self._clock.now_s
        sampled = {c.request: visits[c.request].own_token for c in batches[0] if c.samples}
        self.scheduler.commit(batches[0], sampled)
        for request in sampled:
            visit = visits[request]
            if visit.first_s is None:
                visit.started_s = request.started_s
                visit.cached_tokens += request.cached_tokens
            visit.emit(now_s)
            if request.output_tokens >= request.max_tokens:
                self._finish(request)
        self._run(batches[1:])

    def _finish(self, request: Request) -> None:
        visit, setup = self._visits.pop(request), self._setup
        self.scheduler.remove(request)
        if setup.has_prefix_cache and not setup.shares_running:
            # With no room of its own, a cache holds what its slots last did.
            self._finished.capacity_bytes = setup.shelf_tokens or setup.slots * len(request.tokens)
            self._finished.keep(0, visit.tokens() + request.tokens[request.prompt_tokens :])
        if self._hand_on and visit.output_tokens > 1:
            self._hand_on(visit)
        else:
            visit.on_end(visit)

    # Most steps only add a token to each answer. Many of those are taken at once.

    def _only_answers_are_left(self) -> bool:
        scheduler, length = self.scheduler, self._memory.length
        if scheduler.running < min(len(self._visits), scheduler.limits.running):
            return False
        return scheduler.running <= scheduler.limits.max_step_tokens and all(
            each.slot is None or each.prompt_tokens <= length(each.slot) == len(each.tokens) - 1
            for each in scheduler.requests
        )

    def _try_to_coast(self) -> bool:
        running = [each for each in self.scheduler.requests if each.slot is not None]
        left = min(each.max_tokens + each.prompt_tokens - len(each.tokens) for each in running)
        steps = min(left, MAX_COAST_STEPS)
        if steps < 1 or not self._memory.make_room(steps * len(running)):
            return False
        spans = [(len(each.tokens) - 1 + steps // 2, 1) for each in running]
        step_s = self._slowness * self._pace.step_ms(spans) / 1000
        self._coast_for(self._clock.now_s, step_s, steps)
        return True

    def _coast_for(self, start_s: float, step_s: float, steps: int) -> None:
        self._coast = coast = start_s, step_s, steps
        self._clock.call_at(start_s + steps * step_s, partial(self._end_coast, coast))

    def _end_coast(self, coast: tuple[float, float, int]) -> None:
        if coast is not self._coast:  # An arrival cut it short.
            return
        start_s, step_s, steps = coast
        self._coast = None
        self.scheduler.coast(steps)
        later_gaps_ms = [round(step_s * 1000, 2)] * (steps - 1)
        for request in [each for each in self.scheduler.requests if each.slot is not None]:
            visit = self._visits[request]
            visit.emit(start_s + step_s)
            visit.gaps_ms += later_gaps_ms
            visit.last_s = self._clock.now_s
            if len(request.tokens) - request.prompt_tokens >= request.max_tokens:
                self._finish(request)
        self._step()
