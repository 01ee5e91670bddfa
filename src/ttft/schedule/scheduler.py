"""Deciding what each step of the model computes. No tensors, sockets or clock reads.

Requests take their share of the step in the policy's order. Memory goes by seniority, which is
priority and then age: a request may pre-empt only its juniors, so the most senior always gets on,
and every request ends.
"""

import bisect
from dataclasses import dataclass

from ttft.schedule.cost import CostModel
from ttft.schedule.limits import StepLimits
from ttft.schedule.memory import KvMemory
from ttft.schedule.plan import Chunk, Plan, Request
from ttft.schedule.policy import Policy, overdue_at_s
from ttft.schedule.prefix_index import common_length
from ttft.schedule.shelf import WORTH_MOVING_TOKENS

# Fewer shared tokens than this are cheaper to compute twice than to wait a step for.
_WORTH_WAITING_TOKENS = 16
_CHEAP_PASS_SHARE = 0.1


@dataclass(slots=True)
class _Step:
    """A plan in the making."""

    plan: Plan
    now_s: float
    left_ms: float
    left_tokens: int
    has_prompt: bool = False
    is_full: bool = False
    may_admit: bool = True


class Scheduler:
    """Call `plan`, then run and `commit` each of its `batches`. `add` belongs between steps."""

    def __init__(
        self,
        memory: KvMemory,
        cost: CostModel,
        limits: StepLimits,
        policy: Policy = Policy.FIRST_TOKEN,
    ) -> None:
        self.memory = memory
        self.cost = cost
        self.limits = limits
        self.policy = policy
        self.requests: list[Request] = []  # Most senior first.
        self.running = 0
        self.preemptions = 0

    def add(self, request: Request) -> None:
        request.overdue_s = overdue_at_s(request.arrival_s, self._work_ms(request))
        if not self.memory.can_cut:  # Where this prompt parts from an earlier one, so may the next.
            seen = self.memory.seen(request)
            if seen >= self._start(request) + WORTH_MOVING_TOKENS:
                request.checkpoints.add(seen)
        bisect.insort(self.requests, request, key=lambda each: (each.priority, each.arrival_s))

    def remove(self, request: Request) -> None:
        """It finished or was cancelled. What it computed stays cached."""
        self.requests.remove(request)
        self._suspend(request)

    def plan(self, now_s: float) -> Plan:
        limits = self.limits
        step = _Step(Plan(), now_s, limits.step_ms - self.cost.step_ms, limits.max_step_tokens)
        answers_may_wait = self.policy in (Policy.PREFILL_FIRST, Policy.FCFS)
        for request in sorted(self._candidates(), key=lambda request: self._rank(request, now_s)):
            if not step.left_tokens or (step.is_full and answers_may_wait):
                break
            if self._is_decoding(request):
                if self._find_room(request, 1, step.plan):
                    self._add_chunk(request, 1, step)
            elif not step.is_full:
                self._offer_to_prompt(request, step)
        step.plan.moves = self.memory.take_moves()
        return step.plan

    def batches(self, plan: Plan) -> list[list[Chunk]]:
        """Answers run ahead of a slice of a prompt, where a second pass costs little.

        Their tokens leave sooner, and a CPU runs the two apart faster than mixed.
        """
        ending = [chunk for chunk in plan.chunks if chunk.samples]
        slices = [chunk for chunk in plan.chunks if not chunk.samples]
        slices_ms = sum(self.cost.span_ms(chunk.start, len(chunk.tokens)) for chunk in slices)
        is_cheap = self.cost.step_ms < _CHEAP_PASS_SHARE * slices_ms
        return [ending, slices] if ending and is_cheap else [plan.chunks]

    def commit(self, chunks: list[Chunk], sampled: dict[Request, int]) -> None:
        for chunk in chunks:
            self.memory.append(chunk.slot, chunk.tokens)
            if chunk.start + len(chunk.tokens) in chunk.request.checkpoints:
                self.memory.save(chunk.slot)
        for request, token in sampled.items():
            request.tokens.append(token)

    def coast(self, steps: int) -> bool:
        """What so many plans and commits would do while only answers run, at once, for a simulator.

        Each answer repeats its last token. Does nothing, and says so, if memory would run out.
        """
        if not self.memory.make_room(steps * self.running):
            return False
        for request in self.requests:
            if request.slot is not None:
                self.memory.reserve(request.slot, steps)
                self.memory.append(request.slot, tokens := request.tokens[-1:] * steps)
                request.tokens += tokens
                request.reached_tokens += steps
        return True

    def start_over(self) -> None:
        """In place of `commit`, after a step that failed. Requests resume from their tokens."""
        for request in self.requests:
            self._suspend(request)
        self.memory.wipe()

    def _candidates(self) -> list[Request]:
        """Ranking a prompt takes a search, so a long queue is left out while no slot can be had."""
        if self.running < self.limits.running:
            return self.requests
        lowest = max(request.priority for request in self.requests if request.slot is not None)
        return [each for each in self.requests if each.slot is not None or each.priority < lowest]

    def _rank(self, request: Request, now_s: float) -> tuple[float, ...]:
        is_answer = self._is_decoding(request)
        priority = request.priority
        if self.policy is Policy.FCFS:
            return priority, request.arrival_s
        if self.policy is Policy.PREFILL_FIRST:
            return priority, is_answer, request.arrival_s
        if self.policy is Policy.DECODE_FIRST or is_answer or now_s >= request.overdue_s:
            return priority, not is_answer, request.arrival_s
        return priority, 2, self._work_ms(request)

    def _is_decoding(self, request: Request) -> bool:
        length = len(request.tokens)
        return length > request.prompt_tokens and self.memory.length(request.slot) == length - 1

    def _uncomputed(self, request: Request) -> int:
        return len(request.tokens) - self.memory.length(request.slot)

    def _start(self, request: Request) -> int:
        """Where computing would begin, given all that is cached or in flight."""
        return max(self.memory.length(request.slot), self.memory.reusable(request))

    def _work_ms(self, request: Request) -> float:
        start = self._start(request)
        return self.cost.span_ms(start, len(request.tokens) - start)

    def _offer_to_prompt(self, request: Request, step: _Step) -> None:
        start = self._start(request)
        if self._is_being_computed(request, start, step.plan):
            return
        if not self._chunk_size(request, start, step):
            # Answers may still ride along, but no prompt that ranks lower may slip past.
            step.left_ms = 0.0
            step.may_admit = False
            return
        if request.slot is None and not (step.may_admit and self._admit(request, step)):
            # Smaller prompts may slip past one that lacks memory, until it is overdue.
            step.may_admit &= self.policy is Policy.FIRST_TOKEN and step.now_s < request.overdue_s
            return
        assert request.slot is not None
        self.memory.catch_up(request.slot, request)
        start = self.memory.length(request.slot)
        count = self._chunk_size(request, start, step)
        if count and self._find_room(request, count, step.plan):
            self._add_chunk(request, count, step)
            is_sliced = start + count < len(request.tokens)
            step.has_prompt = True
            step.is_full = is_sliced and not self.limits.max_chunk_tokens

    def _is_being_computed(self, request: Request, start: int, plan: Plan) -> bool:
        """Whether this step already computes the tokens that the request needs next."""
        return any(
            common_length(chunk.request.tokens, request.tokens) >= start + _WORTH_WAITING_TOKENS
            for chunk in plan.chunks
            if len(chunk.tokens) > 1 and chunk.request.salt == request.salt
        )

    def _chunk_size(self, request: Request, start: int, step: _Step) -> int:
        end = min((at for at in request.checkpoints if at > start), default=len(request.tokens))
        room = min(end - start, step.left_tokens)
        if self.limits.max_chunk_tokens:
            return min(room, self.limits.max_chunk_tokens)
        count = self.cost.tokens_within(step.left_ms, start, room)
        if step.has_prompt:
            # An earlier prompt ends in this step. Its first token waits only for another that
            # also ends in it, never for a slice of a long one.
            return count if count == len(request.tokens) - start else 0
        return max(count, min(self.limits.min_step_tokens, room))

    def _admit(self, request: Request, step: _Step) -> bool:
        outranked = [
            other
            for other in self._juniors(request, step.plan)
            if other.priority > request.priority
        ]
        if self.running >= self.limits.running:
            if not outranked:
                return False
            self._preempt(outranked.pop())
        # Leave room for the prompts already begun, or they would only pre-empt this one.
        others = [each for each in self.requests if each.slot is not None and each not in outranked]
        promised = sum(
            len(other.tokens) - self._start(other)
            for other in others
            if not self._is_decoding(other)
        )
        request.slot = self.memory.open(request)
        self.running += 1
        needed = promised + len(others) + self._uncomputed(request)
        while others and not self.memory.make_room(needed):
            if not outranked:
                self._suspend(request)
                return False
            self._preempt(outranked.pop())
        if request.started_s is None:
            request.started_s = step.now_s
        return True

    def _juniors(self, request: Request, plan: Plan) -> list[Request]:
        """Those that it may pre-empt, the first to go last."""
        planned = {chunk.request for chunk in plan.chunks}
        later = self.requests[self.requests.index(request) + 1 :]
        return [other for other in later if other.slot is not None and other not in planned]

    def _find_room(self, request: Request, cells: int, plan: Plan) -> bool:
        """Evict cached prefixes, then pre-empt."""
        while not self.memory.make_room(cells):
            if not (juniors := self._juniors(request, plan)):
                return False
            self._preempt(juniors[-1])
        return True

    def _preempt(self, request: Request) -> None:
        self.preemptions += 1
        self._suspend(request)

    def _suspend(self, request: Request) -> None:
        if request.slot is not None:
            self.memory.close(request.slot)
            request.slot = None
            self.running -= 1

    def _add_chunk(self, request: Request, count: int, step: _Step) -> None:
        assert request.slot is not None
        start = self.memory.length(request.slot)
        self.memory.reserve(request.slot, count)
        tokens = request.tokens[start : start + count]
        samples = start + count == len(request.tokens)
        step.plan.chunks.append(Chunk(request, request.slot, start, tokens, samples))
        step.left_ms -= self.cost.span_ms(start, count)
        step.left_tokens -= count
        # What it gets back after a pre-emption is its own work, not a cache hit.
        request.cached_tokens += max(start - request.reached_tokens, 0)
        request.reached_tokens = max(request.reached_tokens, start + count)
