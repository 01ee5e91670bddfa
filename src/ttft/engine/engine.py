"""The engine's thread: plan a step, run it, commit it."""

import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ttft.engine.generation import Failed, Generation
from ttft.engine.model import Model
from ttft.engine.runner import MAX_STEP_TOKENS, Output, Runner
from ttft.schedule.cost import CostLearner
from ttft.schedule.memory import KvMemory
from ttft.schedule.plan import Chunk, Clear, Plan, Request
from ttft.schedule.scheduler import Limits, Scheduler

_DEFAULT_CONTEXT_TOKENS = 16_384
# llama.cpp's CPU attention works on tiles of this many tokens, and is much slower below one.
_TILE_TOKENS = 64
_MIN_STEP_MS = 50.0
_WARM_UP_S = 2.0


@dataclass(frozen=True, slots=True)
class Settings:
    threads: int | None = None
    context_tokens: int | None = None
    slots: int = 16


def default_threads() -> int:
    """Physical cores, as the kernels gain nothing from a core's second thread."""
    cpus = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({Path(topology.format(cpu)).read_text() for cpu in cpus})
    except OSError:
        return max(len(cpus) // 2, 1)


class Engine:
    """`submit` and `cancel` may be called from any thread."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        cells = settings.context_tokens or _DEFAULT_CONTEXT_TOKENS
        self.context_tokens = min(cells, settings.context_tokens or model.trained_context_tokens)
        slots = 2 * settings.slots  # The spare half holds cached prefixes.
        self._runner = Runner(model, cells, slots, settings.threads or default_threads())
        self._learner = CostLearner()
        self._warm_up()
        cost = self._learner.model
        step_ms = max(cost.step_ms + cost.span_ms(0, 2 * _TILE_TOKENS), _MIN_STEP_MS)
        limits = Limits(settings.slots, step_ms, _TILE_TOKENS, MAX_STEP_TOKENS)
        self._scheduler = Scheduler(KvMemory(cells, slots, model.can_cut), cost, limits)
        self._generations: dict[Request, Generation] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._is_running = True
        self.error: Exception | None = None
        self.on_error: Callable[[], None] = lambda: None

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._is_running = False
            self._inbox.put(lambda: None)
            self._thread.join()
        self._runner.close()

    def submit(self, generation: Generation) -> None:
        self._inbox.put(partial(self._add, generation))

    def cancel(self, generation: Generation) -> None:
        self._inbox.put(partial(self._remove, generation))

    def _serve(self) -> None:
        try:
            while self._is_running:
                while self._is_running and not (self._generations and self._inbox.empty()):
                    self._inbox.get()()
                self._step()
        except Exception as error:  # The KV cache can't be trusted now, so the server stops.
            self.error = error
            self.on_error()
        for generation in self._generations.values():
            generation.emit(Failed("The server is stopping."))

    def _step(self) -> None:
        plan = self._scheduler.plan(time.monotonic())
        outputs = self._run(plan)
        sampled = {
            request: self._generations[request].sampler.sample(output)
            for request, output in outputs.items()
        }
        self._scheduler.commit(plan, sampled)
        for request, token in sampled.items():
            self._deliver(self._generations[request], token)
        self._scheduler.cost = self._learner.model

    def _run(self, plan: Plan) -> dict[Request, Output]:
        started_s = time.monotonic()
        outputs = self._runner.run(plan)
        if spans := [(chunk.start, len(chunk.tokens)) for chunk in plan.chunks]:
            self._learner.observe(spans, (time.monotonic() - started_s) * 1000)
        return outputs

    def _deliver(self, generation: Generation, token: int) -> None:
        request, now_s = generation.request, time.monotonic()
        generation.first_token_s = generation.first_token_s or now_s
        is_end = token in self.model.end_tokens
        is_last = is_end or request.output_tokens >= request.max_tokens
        if text := generation.text.feed(b"" if is_end else self.model.piece(token), is_last):
            generation.emit(text)
        if is_last or generation.text.stopped:
            reason = "stop" if is_end or generation.text.stopped else "length"
            generation.emit(generation.finished(reason, now_s))
            self._remove(generation)

    def _add(self, generation: Generation) -> None:
        self._generations[generation.request] = generation
        self._scheduler.add(generation.request)

    def _remove(self, generation: Generation) -> None:
        if self._generations.pop(generation.request, None):
            self._scheduler.remove(generation.request)
            generation.sampler.close()

    def _warm_up(self) -> None:
        """Page the weights in, then time steps of several shapes for the cost model."""
        request, start = Request([], 0, 0.0), 0
        self._runner.run(Plan([], [Chunk(request, 0, 0, [0, 0], True)]))
        self._runner.run(Plan([Clear(0, 0)]))
        deadline_s = time.monotonic() + _WARM_UP_S
        for count in (1, 1, 1, 16, 64, 1, 64, 128, 1, 64):
            if start + count > self.context_tokens or (
                start > 16 and time.monotonic() > deadline_s
            ):
                break
            tokens = [(start + i) * 7919 % self.model.vocabulary_size for i in range(count)]
            self._run(Plan([], [Chunk(request, 0, start, tokens, True)]))
            start += count
        self._runner.run(Plan([Clear(0, 0)]))
