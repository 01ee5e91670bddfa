"""The mends within the server, where side requests and warming are just less urgent work."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ttft.apis.segments import segments_of
from ttft.apis.serving import ApiError, PieceKind, Serving
from ttft.engine.api.submitting import submitted
from ttft.engine.chat.requests import Json
from ttft.engine.generation import Answerer, Finished, Generation
from ttft.engine.prepare import Prepared, Preparer
from ttft.mend.mender import Mended, Mender
from ttft.mend.names import Mend
from ttft.mend.probation import IS_REFUSED, SPARES_NOTHING, rest_notice
from ttft.mend.recent import recalled
from ttft.mend.side_requests import Habits, Outward
from ttft.mend.warming import LEAST_ANSWER_TOKENS, NEXT_QUESTION, SETTLING_S
from ttft.record.record import Mending, Record
from ttft.schedule.prefix_index import common_length
from ttft.servers.ttft_serve import TTFT_SERVE

_SIDE_PRIORITY, _WARMING_PRIORITY = 1, 1 << 30


@dataclass(slots=True)
class MendedTurn:
    neutral: Json
    generation: Generation
    mended: Mended | None
    is_side: bool


class EngineMends:
    def __init__(
        self,
        chosen: Collection[Mend],
        engine: Answerer,
        preparer: Preparer,
        say: Callable[[str], None],
    ) -> None:
        self._chosen, self._engine, self._preparer, self._say = chosen, engine, preparer, say
        self._mender, self._habits = Mender(chosen), dict[bytes, Habits]()
        self._lock = threading.Lock()  # Long requests are prepared on other threads.
        self._next_prompt: Json | None = None
        self._warming: asyncio.Task[None] | None = None
        self._warmed: tuple[Generation, Finished] | None = None

    def prepare(self, serving: Serving, caller: bytes) -> tuple[Prepared, MendedTurn]:
        """Raises ApiError, but only for what is wrong with the client's own request."""
        own = serving.neutral()
        with self._lock:
            mended = self._mender.mend(serving.api, serving.body, "", caller, TTFT_SERVE)
            is_side = self._is_side(serving, caller)
        if is_side and own.get("priority") is None:
            own = own | {"priority": _SIDE_PRIORITY}
        if mended and mended.is_rewritten:
            with contextlib.suppress(ApiError):
                neutral = type(serving)(mended.body, "", "", 0).neutral()
                neutral = neutral | {"priority": own.get("priority")}
                prepared = self._preparer.prepare(neutral, is_chat=True)
                return prepared, MendedTurn(neutral, prepared.generation, mended, is_side)
        prepared = self._preparer.prepare(own, is_chat=True)
        if mended and mended.is_rewritten:
            with self._lock:
                self._tell(self._mender.on_refusal(mended), IS_REFUSED)
            mended = None
        return prepared, MendedTurn(own, prepared.generation, mended, is_side)

    def on_end(self, turn: MendedTurn, serving: Serving, record: Record) -> None:
        record.mends_on = ",".join(each for each in Mend if each in self._chosen)
        if not record.ok:
            return
        if turn.mended:
            with self._lock:
                mendings, stopped = self._mender.settle(
                    turn.mended, record.input_tokens, record.cached_tokens
                )
            record.mends = mendings
            self._tell(stopped, SPARES_NOTHING)
        if turn.is_side:
            record.mends = [*record.mends, Mending(Mend.SIDE_REQUESTS.value, 0)]
            return
        if spared_tokens := self._spared_by_warming(turn, record.cached_tokens or 0):
            record.mends = [*record.mends, Mending(Mend.WARM_AHEAD.value, spared_tokens)]
        self._next_prompt = self._prompt_after(turn, serving, record)

    def warm_soon(self) -> None:
        """Whenever the server falls idle."""
        self.stop_warming()
        if self._next_prompt:
            self._warming = asyncio.create_task(self._warm(self._next_prompt))

    def stop_warming(self) -> None:
        if self._warming:
            self._warming.cancel()

    def _is_side(self, serving: Serving, caller: bytes) -> bool:
        if Mend.SIDE_REQUESTS not in self._chosen:
            return False
        outward = Outward.of(segments_of(serving.body), serving.is_stream)
        habits, now_s = recalled(self._habits, caller, Habits), time.monotonic()
        if not (is_side := habits.is_side(outward, now_s)):
            habits.on_turn(outward, now_s)
        return is_side

    def _prompt_after(self, turn: MendedTurn, serving: Serving, record: Record) -> Json | None:
        """If the cache holds the answer as the template gives it, this costs a few tokens."""
        is_long = (record.output_tokens or 0) >= LEAST_ANSWER_TOKENS
        is_cached = turn.neutral.get("cache_prompt") is not False
        if Mend.WARM_AHEAD not in self._chosen or serving.calls or not (is_long and is_cached):
            return None
        sequel = [
            {"role": "assistant", "content": serving.text_of(PieceKind.TEXT)},
            {"role": "user", "content": NEXT_QUESTION},
        ]
        return turn.neutral | {
            "messages": [*turn.neutral["messages"], *sequel],
            "max_completion_tokens": 0,
            "priority": _WARMING_PRIORITY,
        }

    async def _warm(self, prompt: Json) -> None:
        await asyncio.sleep(SETTLING_S)
        try:
            generation = (await asyncio.to_thread(self._preparer.prepare, prompt, True)).generation
        except ApiError:  # The context is full.
            return
        self._preparer.keep_state_before_question(generation.request)
        with submitted(generation, self._engine) as events:
            end = await events.get()
        self._next_prompt = None
        self._warmed = (generation, end) if isinstance(end, Finished) else None

    def _spared_by_warming(self, turn: MendedTurn, cached_tokens: int) -> int:
        if not self._warmed or self._warmed[0].order.salt != turn.generation.order.salt:
            return 0
        (warming, end), self._warmed = self._warmed, None
        shared_tokens = common_length(warming.order.prompt, turn.generation.order.prompt)
        return max(min(shared_tokens, cached_tokens) - end.cached_tokens, 0)

    def _tell(self, stopped: list[Mend], why: str) -> None:
        for mend in stopped:
            self._say(rest_notice(mend, why))
