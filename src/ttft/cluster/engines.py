"""Many engines as one. Its work is done on a thread and a loop of its own."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from ttft.cluster.answer import Answer
from ttft.cluster.engine_actor import Layout
from ttft.cluster.engine_link import EngineLink
from ttft.cluster.nodes import cpus_each, gpu_share, live_nodes
from ttft.engine.backends import backend_of
from ttft.engine.generation import STOPPING, Gauges, Generation
from ttft.engine.recipe import Recipe
from ttft.schedule.policy import Routing
from ttft.schedule.pools import Pools, worker_names


class Engines:
    def __init__(
        self,
        gguf: Path,
        recipe: Recipe,
        prefillers: int,
        decoders: int,
        routing: Routing,
        warn: Callable[[str], None],
    ) -> None:
        backend = backend_of(recipe.kernels)
        self.model = backend.load_model(gguf, has_weights=False)
        self.context_tokens = 0
        self.slots = recipe.settings.slots * (prefillers + decoders)
        self.error: Exception | None = None
        self.on_error: Callable[[], object] = lambda: None
        nodes = live_nodes()
        names = worker_names(prefillers, decoders)
        cpus = cpus_each(nodes, len(names), recipe.settings.threads)
        uses_gpu = recipe.gpu_layers != 0 and backend.has_gpu()
        gpus = gpu_share(nodes, len(names)) if uses_gpu else 0.0
        layout = Layout.of(gguf, recipe.kernels)
        self._links = [
            EngineLink(name, _own(recipe, name), layout, cpus, gpus, warn) for name in names
        ]
        self._pools = Pools(self._links[:prefillers], self._links[prefillers:], routing)
        self._answers: dict[Generation, asyncio.Task[None]] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="cluster", daemon=True).start()

    def start(self) -> list[str]:
        """Returns where each engine is, once all are warm."""
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return [link.title for link in self._links]

    def stop(self) -> None:
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()

    def gauges(self) -> Gauges:
        return Gauges(*map(sum, zip(*(link.gauges for link in self._links), strict=True)))

    def submit(self, generation: Generation) -> None:
        self._loop.call_soon_threadsafe(self._submit, generation)

    def cancel(self, generation: Generation) -> None:
        self._loop.call_soon_threadsafe(self._cancel, generation)

    async def _start(self) -> None:
        await asyncio.gather(*(link.start() for link in self._links))
        self.context_tokens = min(link.context_tokens for link in self._links)
        self._keepers = [self._watched(link.keep_running()) for link in self._links]

    async def _stop(self) -> None:
        for generation in list(self._answers):
            self._cancel(generation)
            generation.emit(STOPPING)
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*(link.stop() for link in self._links))

    def _submit(self, generation: Generation) -> None:
        answer = Answer(generation, self._pools, lambda: any(link.is_up for link in self._links))
        self._answers[generation] = self._watched(answer.run())

    def _cancel(self, generation: Generation) -> None:
        if task := self._answers.pop(generation, None):
            task.cancel()

    def _watched(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A task that died unseen would leave clients waiting, so the server stops instead."""

        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.error = error
                self.on_error()

        task = self._loop.create_task(work)
        task.add_done_callback(check)
        return task


def _own(recipe: Recipe, name: str) -> Recipe:
    """Two engines in one folder would delete each other's files."""
    folder = recipe.settings.cache_dir
    settings = replace(recipe.settings, cache_dir=folder and folder.absolute() / name)
    return replace(recipe, settings=settings)
