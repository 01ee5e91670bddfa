"""Deciding what each step of the model computes. No tensors, sockets or clock reads.

Running answers get their next token; the rest of the step goes to prompts, least uncached work
first. Memory goes to the oldest: a request may pre-empt only younger ones, so the oldest always
gets on, and every request ends.
"""

from dataclasses import dataclass

from ttft.schedule.cost import CostModel
from ttft.schedule.memory import KvMemory
from ttft.schedule.plan import Chunk, Plan, Request
from ttft.schedule.prefix_index import common_length

# A prompt is overtaken for at most this long, or this many times its own prefill if that is more.
MIN_PATIENCE_S = 10.0
PATIENCE_IN_PREFILLS = 4
# Fewer shared tokens than this are cheaper to compute twice than to wait a step for.
_WORTH_WAITING_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Limits:
    running: int  # Requests that hold a slot at once.
    step_ms: float
    min_step_tokens: int  # Even if they take longer, so that prompts always get on.
    max_step_tokens: int


class Scheduler:
    """Call `plan`, run it, then `commit` it. `add` and `remove` belong between steps."""

    def __init__(self, memory: KvMemory, cost: CostModel, limits: Limits) -> None:
        self.memory = memory
        self.cost = cost
        self.limits = limits
        self.requests: list[Request] = []  # Oldest first.

    def add(self, request: Request) -> None:
        patience_s = max(MIN_PATIENCE_S, PATIENCE_IN_PREFILLS * self._work_ms(request) / 1000)
        request.overdue_s = request.arrival_s + patience_s
        self.requests.append(request)

    def remove(self, request: Request) -> None:
        """It finished or was cancelled. What it computed stays cached."""
        self.requests.remove(request)
        self._suspend(request)

    def plan(self, now_s: float) -> Plan:
        plan = Plan()
        for request in self.requests:
            if self._is_decoding(request) and self._find_room(request, 1, plan):
                self._add_chunk(plan, request, 1)
        prompts = [request for request in self.requests if not self._is_decoding(request)]
        may_admit, has_prefill = True, False
        for request in sorted(prompts, key=lambda request: self._rank(request, now_s)):
            if self._should_wait_for_sharer(request, plan):
                continue
            count = self._chunk_size(request, plan, has_prefill)
            if not count:
                break
            if request.slot is None and not (may_admit and self._admit(request, now_s)):
                # Smaller prompts may slip past one that lacks memory, until it is overdue.
                may_admit = may_admit and now_s < request.overdue_s
                continue
            has_prefill |= self._prefill(request, count, plan)
        plan.moves = self.memory.take_moves()
        return plan

    def commit(self, plan: Plan, sampled: dict[Request, int]) -> None:
        for chunk in plan.chunks:
            self.memory.append(chunk.slot, chunk.tokens)
        for request, token in sampled.items():
            request.tokens.append(token)

    def _is_decoding(self, request: Request) -> bool:
        return (
            request.output_tokens > 0
            and self._uncomputed(request) == 1
            and request.slot is not None
        )

    def _uncomputed(self, request: Request) -> int:
        return len(request.tokens) - self.memory.length(request.slot)

    def _start(self, request: Request) -> int:
        """Where computing would begin, given all that is cached or in flight."""
        return max(self.memory.length(request.slot), self.memory.reusable(request.tokens))

    def _work_ms(self, request: Request) -> float:
        start = self._start(request)
        return self.cost.span_ms(start, len(request.tokens) - start)

    def _rank(self, request: Request, now_s: float) -> tuple[int, float]:
        if now_s >= request.overdue_s:
            return 0, request.arrival_s
        return 1, self._work_ms(request)

    def _should_wait_for_sharer(self, request: Request, plan: Plan) -> bool:
        """Whether this step is already computing the tokens that the request needs next."""
        prefills = [chunk for chunk in plan.chunks if len(chunk.tokens) > 1]
        if not prefills:
            return False
        needed = self._start(request) + _WORTH_WAITING_TOKENS
        return any(
            common_length(chunk.request.tokens, request.tokens) >= needed for chunk in prefills
        )

    def _chunk_size(self, request: Request, plan: Plan, has_prefill: bool) -> int:
        limits, start = self.limits, self._start(request)
        planned_tokens = sum(len(chunk.tokens) for chunk in plan.chunks)
        planned_ms = sum(self.cost.span_ms(chunk.start, len(chunk.tokens)) for chunk in plan.chunks)
        room = max(min(len(request.tokens) - start, limits.max_step_tokens - planned_tokens), 0)
        count = self.cost.tokens_within(
            limits.step_ms - self.cost.step_ms - planned_ms, start, room
        )
        if has_prefill:
            # An earlier prompt ends in this step. Its first token waits only for another that
            # also ends in it, never for a slice of a long one.
            return count if count == len(request.tokens) - start else 0
        return max(count, min(limits.min_step_tokens, room))

    def _admit(self, request: Request, now_s: float) -> bool:
        running = [other for other in self.requests if other.slot is not None]
        if len(running) >= self.limits.running:
            return False
        # Leave room for the prompts already begun, or they would only pre-empt this one.
        promised = sum(len(other.tokens) - self._start(other) for other in running)
        request.slot = self.memory.open(request.tokens)
        if running and not self.memory.make_room(promised + self._uncomputed(request)):
            self._suspend(request)
            return False
        if request.started_s is None:
            request.started_s, request.cached_tokens = now_s, self.memory.length(request.slot)
        return True

    def _prefill(self, request: Request, count: int, plan: Plan) -> bool:
        assert request.slot is not None
        uncomputed = self._uncomputed(request)
        self.memory.catch_up(request.slot, request.tokens)
        if not request.output_tokens:
            request.cached_tokens += uncomputed - self._uncomputed(request)
        count = min(count, self._uncomputed(request))
        if not self._find_room(request, count, plan):
            return False
        self._add_chunk(plan, request, count)
        return True

    def _find_room(self, request: Request, cells: int, plan: Plan) -> bool:
        """Evict cached prefixes, then pre-empt younger requests, youngest first."""
        while not self.memory.make_room(cells):
            planned = [chunk.request for chunk in plan.chunks]
            younger = self.requests[self.requests.index(request) + 1 :]
            victims = [
                other for other in younger if other.slot is not None and other not in planned
            ]
            if not victims:
                return False
            self._suspend(victims[-1])
        return True

    def _suspend(self, request: Request) -> None:
        if request.slot is not None:
            self.memory.close(request.slot)
            request.slot = None

    def _add_chunk(self, plan: Plan, request: Request, count: int) -> None:
        assert request.slot is not None
        start = self.memory.length(request.slot)
        self.memory.reserve(request.slot, count)
        samples = start + count == len(request.tokens)
        plan.chunks.append(
            Chunk(request, request.slot, start, request.tokens[start : start + count], samples)
        )
