"""The front's hold on one engine: starting it, hearing from it, and starting it again."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import RayError

from ttft.cluster.connection import reason_of
from ttft.cluster.engine_actor import EngineActor, Layout, LegReport, News
from ttft.cluster.nodes import PLACEMENT_S
from ttft.engine.generation import Gauges
from ttft.engine.recipe import Recipe
from ttft.errors import InputError, TtftError
from ttft.schedule.replica import Replica

# An engine that is silent for this long is frozen, or cut off.
SILENCE_S = 10.0
_FIRST_PAUSE_S = 0.2  # Before a restart. It doubles with each that fails.
_LONGEST_PAUSE_S = 30.0
_STOP_S = 30.0

Inbox = asyncio.Queue[LegReport | None]  # None: the engine is lost.


class EngineLink(Replica):
    def __init__(
        self,
        name: str,
        recipe: Recipe,
        layout: Layout,
        cpus: int,
        gpus: float,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__()
        self.name = self.title = name
        self.gauges = Gauges()
        self.context_tokens = 0
        self.is_up = False
        self._recipe = recipe
        self._layout = layout
        self._cpus = cpus
        self._warn = warn
        self._inboxes: dict[int, Inbox] = {}
        self._legs = itertools.count()
        remote: Any = ray.remote(EngineActor)
        self.actor = remote.options(
            num_cpus=cpus, num_gpus=gpus, max_restarts=-1, scheduling_strategy="SPREAD"
        ).remote()

    async def start(self) -> None:
        """Raises TtftError. Loading has no time limit, as it may begin with a download."""
        self.title = self.name
        try:
            self.title += f" on {await asyncio.wait_for(self.actor.place.remote(), PLACEMENT_S)}"
            self.context_tokens = await self.actor.start.remote(
                self._recipe, self._layout, self._cpus
            )
        except TimeoutError:
            raise InputError(
                f"Ray found no room for {self.title} in {PLACEMENT_S:g} s. See `ray status`."
            ) from None
        except RayError as error:
            kind = InputError if isinstance(error, InputError) else TtftError
            raise kind(f"{self.title} can't serve. {reason_of(error)}") from None
        self.is_up = True
        self.gauges = Gauges(engines_up=1)

    async def keep_running(self) -> None:
        while True:
            try:
                while True:
                    self._hear(await asyncio.wait_for(self.actor.poll.remote(), SILENCE_S))
            except (RayError, TimeoutError) as error:
                self._lose(error)
            await self._restart()

    async def stop(self) -> None:
        if self.is_up:
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(self.actor.stop.remote(), _STOP_S)

    @contextlib.contextmanager
    def new_leg(self) -> Iterator[tuple[int, Inbox]]:
        """Leaving early cancels the work."""
        leg = next(self._legs)
        self._inboxes[leg] = inbox = Inbox()
        try:
            yield leg, inbox
        finally:
            if self._inboxes.pop(leg, None):
                self.actor.cancel.remote(leg)

    def _hear(self, news: News) -> None:
        self.gauges = news.gauges
        for warning in news.warnings:
            self._warn(f"{self.name}: {warning}")
        for report in news.reports:
            is_text = isinstance(report.event, str)
            if inbox := self._inboxes.get(report.leg):
                inbox.put_nowait(report)
                if not is_text:
                    del self._inboxes[report.leg]
            elif is_text:  # Its cancellation overtook it.
                self.actor.cancel.remote(report.leg)

    def _lose(self, error: Exception) -> None:
        """Whatever the fault, a report may have been lost with it, so no leg here can go on."""
        is_silent = isinstance(error, TimeoutError)
        why = f"It was silent for {SILENCE_S:g} s." if is_silent else reason_of(error)
        self._warn(f"{self.name} is lost, and its requests are redone. {why}")
        self.is_up = False
        self.gauges = Gauges()
        self.forget_through()
        while self._inboxes:
            self._inboxes.popitem()[1].put_nowait(None)
        if is_silent or isinstance(error, TtftError):  # Ray takes it for alive.
            ray.kill(self.actor, no_restart=False)

    async def _restart(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while not self.is_up:
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            try:
                await self.start()
            except InputError as error:  # Other faults are those of a restart under way.
                self._warn(str(error))
            except TtftError:
                continue
        self._warn(f"{self.title} is back.")
