"""One engine in a Ray worker. A leg is the part of one answer that one engine generates."""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from ttft.engine.backends import backend_of
from ttft.engine.backends.seam import State
from ttft.engine.cache_keys import portable_layout_key
from ttft.engine.generation import Event, Finished, Gauges, Generation, Order
from ttft.engine.prepare import Preparer
from ttft.engine.recipe import Recipe
from ttft.engine.settings import Kernels, default_threads
from ttft.errors import InputError, TtftError
from ttft.schedule.shelf import Stored

_POLL_S = 0.5
_FETCH_S = 30.0


class Layout(NamedTuple):
    """Engines can take up each other's answers only if they agree on all of this.

    The KV type needs no check, as every engine takes it from the same recipe.
    """

    model: str
    kernels: str
    ttft: str

    @classmethod
    def of(cls, path: Path, kernels: Kernels) -> "Layout":
        return cls(portable_layout_key(path), backend_of(kernels).STATE_FORMAT, version("ttft"))

    def check(self, other: "Layout") -> None:
        names = ("model file", "version of the kernels' library", "version of ttft")
        for name, own, others in zip(names, self, other, strict=True):
            if own != others:
                raise InputError(f"Its {name} differs from this machine's.")


@dataclass(slots=True)
class Parcel:
    """A KV state in the object store. Only the reference passes through the front."""

    reference: Any


class LegReport(NamedTuple):
    leg: int
    event: Event | Parcel
    tokens: list[int]  # Those behind this event's text.
    opening: Finished | None  # The leg's figures so far, with its first event.


class News(NamedTuple):
    reports: list[LegReport]
    gauges: Gauges
    warnings: list[str]


class EngineActor:
    """Ray builds it anew after a death. Until `start`, every other call then fails."""

    def __init__(self) -> None:
        self._legs: dict[int, Generation] = {}
        self._reports: list[LegReport] = []
        self._warnings: list[str] = []
        self._has_news = asyncio.Event()
        self._starting = asyncio.Lock()

    async def place(self) -> str:
        return f"{ray.util.get_node_ip_address()} (process {os.getpid()})"  # type: ignore[no-untyped-call]

    async def start(self, recipe: Recipe, layout: Layout, cpus: int) -> int:
        """Returns the context's length."""
        async with self._starting:
            if not hasattr(self, "_engine"):
                await asyncio.to_thread(self._load, recipe, layout, cpus)
        return self._engine.context_tokens

    def _load(self, recipe: Recipe, layout: Layout, cpus: int) -> None:
        path = recipe.pull()
        settings = recipe.settings
        layout.check(Layout.of(path, recipe.kernels))
        # Ray counts a core's second thread as a CPU.
        cores = cpus * default_threads() // (os.cpu_count() or 1)
        threads = settings.threads or min(max(cores, 1), default_threads())
        recipe = replace(recipe, settings=replace(settings, threads=threads))
        engine = recipe.start(path, self._warnings.append)
        self._preparer = Preparer(engine.model, engine.context_tokens)
        self._engine = engine

    async def begin(
        self, leg: int, order: Order, answered: list[int], hands_over: bool, parcel: Parcel | None
    ) -> bool:
        """Returns whether the parcel came. If not, the prompt is computed again."""
        loop = asyncio.get_running_loop()
        generation = await asyncio.to_thread(self._preparer.generation, order, answered)
        if parcel and parcel.reference:
            with contextlib.suppress(RayError, TimeoutError):  # It died with its sender.
                stored = await asyncio.wait_for(parcel.reference, _FETCH_S)
                # A copy, or our cache would pin the object store's memory.
                state = await asyncio.to_thread(stored.place.copy)
                generation.handed_state = replace(stored, place=state)
        has_state = generation.handed_state is not None
        tokens = generation.request.tokens
        reported = begun = len(tokens)

        def emit(event: Event) -> None:
            nonlocal reported
            opening = generation.finished("", "", time.monotonic()) if reported == begun else None
            report = LegReport(leg, event, tokens[reported:], opening)
            reported = len(tokens)
            loop.call_soon_threadsafe(self._report, report)

        def hand_over(stored: Stored[State] | None) -> None:
            asyncio.run_coroutine_threadsafe(self._send_on(leg, stored), loop)

        generation.emit = emit
        generation.hand_over = hand_over if hands_over else None
        self._legs[leg] = generation
        self._engine.submit(generation)
        return has_state

    async def _send_on(self, leg: int, stored: Stored[State] | None) -> None:
        reference: Any = None
        with contextlib.suppress(RayError):  # The store is full, so the next engine computes it.
            if stored:
                reference = await asyncio.to_thread(lambda: ray.put(stored))
        self._report(LegReport(leg, Parcel(reference), [], None))

    async def cancel(self, leg: int) -> None:
        if generation := self._legs.pop(leg, None):
            self._engine.cancel(generation)

    async def poll(self) -> News:
        """One call carries a whole step's tokens, and doubles as the sign of life."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), _POLL_S)
        if self._engine.error:
            raise TtftError(f"The engine stopped: {self._engine.error}")
        self._has_news.clear()
        reports, self._reports = self._reports, []
        warnings = [self._warnings.pop(0) for _ in range(len(self._warnings))]
        return News(reports, self._engine.gauges(), warnings)

    async def stop(self) -> None:
        await asyncio.to_thread(self._engine.close)

    def _report(self, report: LegReport) -> None:
        if not isinstance(report.event, str):
            self._legs.pop(report.leg, None)
        self._reports.append(report)
        self._has_news.set()
