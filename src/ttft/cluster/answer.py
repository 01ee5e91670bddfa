"""One answer, generated in legs by whichever engines it takes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

import msgspec
from ray.exceptions import RayError

from ttft.cluster.engine_actor import LegReport, Parcel
from ttft.cluster.engine_link import EngineLink, Inbox
from ttft.engine.generation import STOPPING, Failed, Finished, Generation, Order
from ttft.schedule.pools import Pools
from ttft.schedule.replica import Outline, Ticket

# A request that itself kills engines must not be taken to every one for ever.
MAX_LOSSES = 3
WAIT_FOR_ENGINE_S = 60.0
_POLL_S = 0.05
_BLOCK_TOKENS = 16


class Answer:
    """Text and the tokens behind it arrive together, so a new leg starts where the client is."""

    def __init__(self, generation: Generation, pools: Pools, any_is_up: Callable[[], bool]) -> None:
        self._generation = generation
        self._pools = pools
        self._any_is_up = any_is_up
        self._outline = _outline_of(generation.order)
        self._answered: list[int] = []
        self._workers: list[str] = []
        self._opening: Finished | None = None
        self._first_s = 0.0
        self._transfer_ms: float | None = None

    async def run(self) -> None:
        end: Finished | Failed | Parcel | None = None
        losses = 0
        while not isinstance(end, Finished | Failed):
            if losses >= MAX_LOSSES:
                end = Failed(f"{losses} workers were lost while they had this request.", 503)
            elif not await self._find_engine():
                end = Failed(f"No worker came back within {WAIT_FOR_ENGINE_S:g} s.", 503)
            else:
                end = await self._run_leg(end)
                if end is None:
                    losses += 1
        self._generation.emit(self._summed_up(end) if isinstance(end, Finished) else end)

    async def _find_engine(self) -> bool:
        deadline_s = time.monotonic() + WAIT_FOR_ENGINE_S
        while not self._any_is_up() and time.monotonic() < deadline_s:
            await asyncio.sleep(_POLL_S)
        return self._any_is_up()

    async def _run_leg(self, parcel: Parcel | None) -> Finished | Failed | Parcel | None:
        """None if the engine was lost."""
        pools = self._pools
        sent_s = time.monotonic()
        ticket = Ticket(self._outline, sent_s)
        link = pools.take_over(ticket, sent_s) if parcel else pools.begin(ticket, sent_s)
        assert isinstance(link, EngineLink)
        self._workers.append(link.name)
        cached_share = None
        is_lost = False
        with link.new_leg() as (leg, inbox):
            call = link.actor.begin.remote(
                leg, self._generation.order, self._answered, pools.hands_over(link), parcel
            )
            if parcel:  # Or the store would hold the state until the answer ends.
                parcel.reference = None
            beginning = asyncio.create_task(self._await_beginning(call, inbox))
            try:
                while (report := await inbox.get()) and report.event != STOPPING:
                    if report.opening and not parcel:
                        pools.on_first_token(ticket, time.monotonic())
                        cached_share = report.opening.cached_tokens / ticket.outline.tokens
                    self._note(report, sent_s)
                    if not isinstance(report.event, str):
                        return report.event
                    self._generation.emit(report.event)
                is_lost = True
                return None
            finally:
                beginning.cancel()
                # What a client hung up on stays cached, if it had been computed.
                is_cached = not is_lost and ticket.prefilled_s <= time.monotonic()
                pools.end(ticket, time.monotonic(), is_cached, cached_share)

    async def _await_beginning(self, call: "asyncio.Future[bool]", inbox: Inbox) -> None:
        try:
            if await call:
                self._transfer_ms = round((time.monotonic() - self._first_s) * 1000, 3)
        except RayError:
            # The engine's link finds out a moment later, and must before we choose again.
            await asyncio.sleep(1)
            inbox.put_nowait(None)

    def _note(self, report: LegReport, sent_s: float) -> None:
        self._answered += report.tokens
        if report.opening and not self._opening:
            self._opening = report.opening
            self._first_s = time.monotonic()
            timings = report.opening.timings
            here_s = sent_s - self._generation.request.arrival_s
            timings.queue_ms = round((timings.queue_ms or 0) + here_s * 1000, 3)

    def _summed_up(self, end: Finished) -> Finished:
        """Each duration comes from one clock: the first leg's own, or this machine's."""
        opening = self._opening or end
        timings = msgspec.structs.replace(
            opening.timings,
            tokenize_ms=round(self._generation.tokenize_ms, 3),
            decode_ms=round((time.monotonic() - self._first_s) * 1000, 3),
            transfer_ms=self._transfer_ms,
        )
        workers = tuple(self._workers)
        return replace(end, cached_tokens=opening.cached_tokens, timings=timings, workers=workers)


def _outline_of(order: Order) -> Outline:
    prompt = order.prompt
    starts = range(0, len(order.prompt), _BLOCK_TOKENS)
    return Outline(
        [hash((order.salt, *prompt[at : at + _BLOCK_TOKENS])) for at in starts],
        [float(min(at + _BLOCK_TOKENS, len(prompt))) for at in starts],
    )
