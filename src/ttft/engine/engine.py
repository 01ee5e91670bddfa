"""The engine's thread: plan a step, run it, commit it."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from ttft.engine.backends.seam import Logits, Model, Runner, State, StepError
from ttft.engine.cache_keys import layout_key
from ttft.engine.constraint import ConstraintError
from ttft.engine.disk import Disk
from ttft.engine.generation import STOPPING, Failed, Gauges, Generation
from ttft.engine.pace import timed_compute, warm_up
from ttft.engine.settings import EngineSettings, default_threads
from ttft.errors import InputError
from ttft.schedule.context import AGENT_CONTEXT_TOKENS, DEFAULT_CONTEXT_TOKENS
from ttft.schedule.limits import engine_limits
from ttft.schedule.memory import KvMemory
from ttft.schedule.plan import Chunk, Request
from ttft.schedule.scheduler import Scheduler
from ttft.schedule.shelf import WORTH_MOVING_TOKENS, Shelf, Stored

# A client that is about to send its next request should not wait for a copy to the disk tier.
_SAVE_AFTER_IDLE_S = 0.05
_WRITE_POLL_S = 0.001
_MAX_FAILED_STEPS = 3
_KV_MEMORY_SHARE = 0.4


def _largest_runner(model: Model, settings: EngineSettings, slots: int) -> tuple[int, Runner]:
    """And its cells. By default there is room for an agent, if the model and the memory allow."""
    threads = settings.threads or default_threads()
    cells = min(model.trained_context_tokens, AGENT_CONTEXT_TOKENS)
    room_bytes = _KV_MEMORY_SHARE * psutil.virtual_memory().available
    has_room = cells * model.kv_bytes_per_token <= room_bytes
    if not settings.context_tokens and cells > DEFAULT_CONTEXT_TOKENS and has_room:
        with contextlib.suppress(InputError):  # A GPU may have less.
            return cells, model.new_runner(cells, slots, threads, settings.kv_type)
    cells = settings.context_tokens or DEFAULT_CONTEXT_TOKENS
    return cells, model.new_runner(cells, slots, threads, settings.kv_type)


class Engine:
    """`submit` and `cancel` may be called from any thread."""

    def __init__(self, model: Model, settings: EngineSettings, warn: Callable[[str], None]) -> None:
        self.model = model
        self.settings = settings
        self.slots = settings.slots
        slots = 2 * settings.slots  # The spare half holds cached prefixes.
        self.cells, self._runner = _largest_runner(model, settings, slots)
        self.context_tokens = settings.context_tokens or min(
            self.cells, model.trained_context_tokens or self.cells
        )
        self.host: Shelf[State] = Shelf(settings.cache_ram_mb << 20, model.can_cut)
        self.disk = None
        if settings.cache_dir:
            layout = layout_key(model.path, model.state_format, settings.kv_type.value)
            shelf: Shelf[Path] = Shelf(settings.cache_disk_mb << 20, model.can_cut)
            self.disk = Disk(settings.cache_dir, layout, shelf, warn)

        self._runner.on_saved = self._keep
        # On a thread that then ends. A second thread that has run the kernels keeps an OpenMP team
        # of its own, and with more threads than cores they all sleep at each barrier, not spin.
        with ThreadPoolExecutor(1) as once:
            warming = once.submit(warm_up, self._runner, self.context_tokens, model.vocabulary_size)
        self._learner = warming.result()
        self._memory = KvMemory(self.cells, slots, self.host)
        cost = self._learner.model
        self.scheduler = Scheduler(
            self._memory,
            cost,
            engine_limits(settings.slots, settings.itl_target_ms, cost),
            settings.policy,
        )

        self._generations: dict[Request, Generation] = {}
        self._awaiting_disk: dict[Stored[Path], list[Generation]] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._is_running = True
        self._failed_steps = 0
        self._warn = warn
        self.error: Exception | None = None
        self.on_error: Callable[[], object] = lambda: None

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Fail whatever is still running, and write the cached prefixes to the disk tier."""
        if self._thread.is_alive():
            self._is_running = False
            self._inbox.put(lambda: None)
            self._thread.join()

    def close(self) -> None:
        self.stop()
        if self.disk:
            self.disk.close()
        self._runner.close()

    def gauges(self) -> Gauges:
        return Gauges(
            running=self.scheduler.running,
            kv_used_cells=self.cells - self._memory.free_cells,
            kv_cells=self.cells,
            cache_ram_bytes=self.host.used_bytes,
            cache_disk_bytes=self.disk.shelf.used_bytes if self.disk else 0,
            preemptions=self.scheduler.preemptions,
            engines_up=int(self.error is None),
        )

    def submit(self, generation: Generation) -> None:
        self._inbox.put(partial(self._add, generation))

    def cancel(self, generation: Generation) -> None:
        self._inbox.put(partial(self._remove, generation))

    def _serve(self) -> None:
        try:
            while self._is_running:
                if not self._generations:
                    self._rest()
                while not self._inbox.empty():
                    self._inbox.get()()
                self._step()
            self._fail_all()
            while self.disk and self._save_one(self.disk):
                time.sleep(_WRITE_POLL_S)
        except Exception as error:  # The KV cache can't be trusted now, so the server stops.
            self.error = error
            self.on_error()
            self._fail_all()

    def _fail_all(self) -> None:
        waiting = [each for group in self._awaiting_disk.values() for each in group]
        for generation in (*self._generations.values(), *waiting):
            generation.emit(STOPPING)
            if not self.error:
                self._remove(generation)

    def _rest(self) -> None:
        """Wait for a message. Spare time goes to the disk tier, so that a crash loses little."""
        timeout_s: float | None = _SAVE_AFTER_IDLE_S
        while True:
            try:
                return self._inbox.get(timeout=timeout_s)()
            except queue.Empty:
                self._runner.move(self._memory.take_moves())
                if not (self.disk and self._save_one(self.disk)):
                    timeout_s = None

    def _save_one(self, disk: Disk) -> bool:
        """Returns whether there may be more to save."""
        has_more = bool(disk.pending_writes) or self._memory.save_one_idle()
        self._runner.move(self._memory.take_moves())
        self.host.trim()
        return has_more

    def _keep(self, stored: Stored[State]) -> None:
        self.host.put(stored)
        if self.disk:
            self.disk.write(stored)

    def _step(self) -> None:
        plan = self.scheduler.plan(time.monotonic())
        try:
            self._runner.move(plan.moves)
            for chunks in self.scheduler.batches(plan):
                self._run(chunks)
        except StepError as error:
            return self._recover(error)
        self._failed_steps = 0
        # The default step is so many tokens' time, which a warm-up on a busy host overstates.
        self.scheduler.cost = cost = self._learner.model
        self.scheduler.limits = engine_limits(
            self.settings.slots, self.settings.itl_target_ms, cost
        )
        self.host.trim()

    def _run(self, chunks: list[Chunk]) -> None:
        outputs = timed_compute(self._runner, self._learner, chunks)
        sampled = {request: self._sample(request, logits) for request, logits in outputs.items()}
        tokens = {request: token for request, token in sampled.items() if isinstance(token, int)}
        self.scheduler.commit(chunks, tokens)
        for request, token in sampled.items():
            self._deliver(self._generations[request], token)

    def _recover(self, error: StepError) -> None:
        if not error.culprit:
            self._failed_steps += 1
        if self._failed_steps >= _MAX_FAILED_STEPS:
            raise error
        self._warn(f"{error} Requests in flight are computed again.")
        if culprit := error.culprit:
            self.host.remove(culprit)
            if self.disk:
                _, copy = self.disk.shelf.prefixes.whole(culprit.salt, culprit.tokens)
                if copy:
                    self.disk.forget(copy)
        self.scheduler.start_over()

    def _sample(self, request: Request, logits: Logits) -> int | Failed | None:
        try:
            return self._generations[request].sampler.sample(logits) if request.max_tokens else None
        except ConstraintError as error:
            return Failed(f"The schema can't be followed further: {error}", 400)

    def _deliver(self, generation: Generation, token: int | Failed | None) -> None:
        if isinstance(token, Failed):
            generation.emit(token)
            return self._remove(generation)
        request = generation.request
        now_s = time.monotonic()
        generation.first_token_s = generation.first_token_s or now_s
        is_end = token in self.model.end_tokens
        is_last = is_end or request.output_tokens >= request.max_tokens
        text = generation.text.feed(None if is_end else token, is_last)
        if is_last or generation.text.stop_text:
            reason = "stop" if is_end or generation.text.stop_text else "length"
            generation.emit(generation.finished(reason, text, now_s))
            self._remove(generation)
        elif text:
            generation.emit(text)
            if generation.hand_over and request.slot is not None:
                generation.hand_over(
                    self._runner.copy_out(request.slot, request.salt, request.tokens[:-1])
                )
                self._remove(generation)

    def _add(self, generation: Generation) -> None:
        """A request whose prefix is on disk waits aside for it, while the others go on."""
        request = generation.request
        if generation.handed_state:
            self.host.put(generation.handed_state)
            generation.handed_state = None
        if self.disk:
            length, stored = self.disk.shelf.prefixes.reusable(request.salt, request.tokens[:-1])
            if stored and length >= self._memory.reusable(request) + WORTH_MOVING_TOKENS:
                if stored not in self._awaiting_disk:
                    self.disk.read(stored).add_done_callback(
                        lambda read: self._inbox.put(partial(self._on_read, stored, read))
                    )
                return self._awaiting_disk.setdefault(stored, []).append(generation)
        self._schedule(generation)

    def _on_read(self, stored: Stored[Path], read: Future[Stored[State] | None]) -> None:
        assert self.disk is not None
        state = read.result()
        if state:
            self.host.put(state)
        else:
            self.disk.forget(stored)
        for generation in self._awaiting_disk.pop(stored):
            if state:
                self._schedule(generation)
            else:  # A shorter prefix may be on disk.
                self._add(generation)

    def _schedule(self, generation: Generation) -> None:
        self._generations[generation.request] = generation
        self.scheduler.add(generation.request)

    def _remove(self, generation: Generation) -> None:
        if self._generations.pop(generation.request, None):
            self.scheduler.remove(generation.request)
        for group in self._awaiting_disk.values():
            if generation in group:
                group.remove(generation)
