"""From a request's body to the events of its answer, whichever protocol carries them."""

import asyncio
import math
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from ttft.apis.serving import TOO_LONG, AnswerPiece, ApiError, PieceKind, Serving
from ttft.engine.api.mending import EngineMends, MendedTurn
from ttft.engine.api.metrics import EngineMetrics
from ttft.engine.api.progress import PrefillProgress
from ttft.engine.api.submitting import submitted
from ttft.engine.chat.requests import Json, decoded
from ttft.engine.generation import Answerer, Failed, Finished
from ttft.engine.prepare import Prepared, Preparer
from ttft.mend.names import Mend
from ttft.record.record import Failure, FailureKind, Record

# Below this, handing over to a thread costs more than the work.
_INLINE_BODY_BYTES = 1 << 13
_SCHEMA_WORDS = re.compile(rb'format"|"tool_choice"')  # A grammar may be slow to compile.
_MAX_RETRY_AFTER_S = 30
_AVERAGED_REQUESTS = 8  # About so many of the latest make the usual wait.
_FAILURE_KINDS = {429: FailureKind.RATE_LIMIT, 503: FailureKind.OVERLOADED}


class Arrival(NamedTuple):
    route: type[Serving]
    raw: bytes
    request_id: str | None = None
    caller: bytes = b""  # Mends pass nothing from one to another.


@dataclass(slots=True)
class Accepted:
    serving: Serving
    prepared: Prepared | None  # None if the answer is ready without the model.
    mended: MendedTurn | None
    record: Record
    arrival_s: float
    token_times_s: list[float] = field(default_factory=list)

    def since_arrival_ms(self, at_s: float) -> float:
        return round((at_s - self.arrival_s) * 1000, 3)

    def note_failure(self, error: ApiError) -> None:
        _note_failure(self.record, error)


class Service:
    def __init__(
        self,
        engine: Answerer,
        model_name: str,
        max_queue: int,
        mends: Collection[Mend],
        on_record: Callable[[Record], None],
        say: Callable[[str], None],
    ) -> None:
        self.engine = engine
        self.model_name = model_name
        self.in_flight = 0
        self.is_draining = False
        self.metrics = EngineMetrics(engine.gauges, lambda: self.in_flight)
        self.preparer = Preparer(engine.model, engine.context_tokens)
        self.progress = PrefillProgress(say)
        self._mends = EngineMends(mends, engine, self.preparer, say) if mends else None
        self._most_in_flight = engine.slots + max_queue
        self._on_record = on_record
        self._usual_queue_s = 0.0
        self._say, self._has_told_of_long_prompt = say, False

    @asynccontextmanager
    async def accept(self, arrival: Arrival) -> AsyncIterator[Accepted]:
        """Holds a place for the request, and records how it ended. Raises ApiError."""
        arrival_s, unique = time.monotonic(), secrets.token_hex(12)
        record_id = arrival.request_id or arrival.route.id_prefix + unique
        record = Record(id=record_id, due_at=time.time(), model=self.model_name)
        record.queue_depth = max(self.in_flight - self.engine.gauges().running, 0)
        record.hung_up = True  # Unless it gets to its end.
        self.in_flight += 1
        job = None
        try:
            self._check_room()
            if self._mends:
                self._mends.stop_warming()
            read = partial(self._read, arrival, unique, record, arrival_s)
            is_quick = len(arrival.raw) <= _INLINE_BODY_BYTES and not _SCHEMA_WORDS.search(
                arrival.raw
            )
            yield (job := read() if is_quick else await asyncio.to_thread(read))
        except ApiError as error:
            _note_failure(record, error)
            if error.code == TOO_LONG:
                self._tell_of_long_prompt(error)
            raise arrival.route.in_own_terms(error) from None
        finally:
            self.in_flight -= 1
            if record.hung_up:
                record.waited_ms = round((time.monotonic() - arrival_s) * 1000, 3)
            if self._mends and job and job.mended:
                self._mends.on_end(job.mended, job.serving, record)
            if self._mends and not (self.in_flight or self.is_draining):
                self._mends.warm_soon()
            if not job or job.prepared:
                self.metrics.count(record)
                self._on_record(record)

    def count_tokens(self, route: type[Serving], raw: bytes) -> int:
        return self.preparer.count_tokens(route(decoded(raw), "", "", 0).neutral())

    def _read(self, arrival: Arrival, unique: str, record: Record, arrival_s: float) -> Accepted:
        began_s = time.monotonic()
        serving = arrival.route(decoded(arrival.raw), self.model_name, unique, record.due_at)
        if serving.ready_answer():
            return Accepted(serving, None, None, record, arrival_s)
        mended = None
        if self._mends and serving.is_chat:
            prepared, mended = self._mends.prepare(serving, arrival.caller)
        else:
            prepared = self.preparer.prepare(serving.neutral(), serving.is_chat)
        prepared.generation.tokenize_ms = (prepared.generation.request.arrival_s - began_s) * 1000
        return Accepted(serving, prepared, mended, record, arrival_s)

    def _tell_of_long_prompt(self, error: ApiError) -> None:
        """Once. Agents put it in words of their own, which don't name the cure."""
        if not self._has_told_of_long_prompt:
            self._has_told_of_long_prompt = True
            self._say(f"A request was refused. {error} For longer prompts, raise --context.")

    def _check_room(self) -> None:
        wait_s = min(max(math.ceil(self._usual_queue_s / 2), 1), _MAX_RETRY_AFTER_S)
        retry = {"retry-after": str(wait_s)}
        if self.is_draining:
            raise ApiError("The server is stopping.", status=503, headers=retry)
        if self.in_flight > self._most_in_flight:
            message = f"The queue is full: {self._most_in_flight} requests are in flight."
            raise ApiError(message, status=429, code="rate_limit_exceeded", headers=retry)

    async def chunks(self, job: Accepted) -> AsyncGenerator[Json]:
        """Closing this early stops the work. An error is the last chunk."""
        serving = job.serving
        assert job.prepared
        for chunk in serving.opening(job.prepared.generation.request.prompt_tokens):
            yield chunk
        try:
            async with aclosing(self._events(job, job.prepared)) as events:
                async for event in events:
                    if isinstance(event, AnswerPiece):
                        chunks = serving.take(event)
                    else:
                        chunks = serving.closing(event)
                    for chunk in chunks:
                        yield chunk
        except ApiError as error:
            job.note_failure(error)
            for chunk in serving.failure(error):
                yield chunk

    async def whole(self, job: Accepted) -> Json:
        if job.prepared:
            async with aclosing(self._events(job, job.prepared)) as events:
                async for event in events:
                    if isinstance(event, Finished):
                        return job.serving.whole(event)
                    job.serving.take(event)
        return job.serving.ready_answer() or {}

    async def _events(
        self, job: Accepted, prepared: Prepared
    ) -> AsyncGenerator[AnswerPiece | Finished]:
        generation, parser = prepared.generation, prepared.parser

        def pieces_of(text: str, is_last: bool = False) -> list[AnswerPiece]:
            if parser:
                return parser.feed(text, is_last)
            return [AnswerPiece(PieceKind.TEXT, text)] if text else []

        try:
            with submitted(generation, self.engine) as events:
                with self.progress.watching(generation.request):
                    event = await events.get()
                while isinstance(event, str):
                    for piece in pieces_of(event):
                        yield _timed(job, piece)
                    event = await events.get()
            if isinstance(event, Failed):
                raise ApiError(event.message, status=event.status)
            for piece in pieces_of(event.last_text, is_last=True):
                yield _timed(job, piece)
            if parser and parser.calls and event.reason == "stop":
                event = replace(event, reason="tool_calls")
            self._note_end(job, event)
            yield event
        finally:
            gaps_s = (later - at for at, later in pairwise(job.token_times_s))
            job.record.token_gaps_ms = [round(gap_s * 1000, 3) for gap_s in gaps_s]

    def _note_end(self, job: Accepted, end: Finished) -> None:
        record = job.record
        record.hung_up = False
        record.server = end.timings
        record.e2e_ms = job.since_arrival_ms(time.monotonic())
        record.input_tokens = end.prompt_tokens
        record.cached_tokens = end.cached_tokens
        record.output_tokens = end.output_tokens
        record.host = ",".join(end.workers) or None
        queue_s = (end.timings.queue_ms or 0) / 1000
        self._usual_queue_s += (queue_s - self._usual_queue_s) / _AVERAGED_REQUESTS


def _timed(job: Accepted, piece: AnswerPiece) -> AnswerPiece:
    record = job.record
    job.token_times_s.append(now_s := time.monotonic())
    if record.ttft_ms is None:
        record.ttft_ms = job.since_arrival_ms(now_s)
    if piece.kind is PieceKind.THOUGHT:
        record.reasoning_events += 1
    elif record.ttfv_ms is None and (piece.kind is PieceKind.CALL or piece.text.strip()):
        record.ttfv_ms = job.since_arrival_ms(now_s)
    return piece


def _note_failure(record: Record, error: ApiError) -> None:
    """Without the message, which may quote the prompt."""
    kind = _FAILURE_KINDS.get(error.status, FailureKind.REJECTED)
    if error.code == TOO_LONG:
        kind = FailureKind.TOO_LONG
    record.hung_up = False
    record.failure = Failure(kind, f"Refused with HTTP {error.status}.", error.status)
