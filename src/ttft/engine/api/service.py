"""From a request's body to the events of its answer, whichever protocol carries them."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise

from ttft.engine.api.metrics import EngineMetrics
from ttft.engine.api.replies import ReplyBuilder
from ttft.engine.chat.requests import ApiError, Json
from ttft.engine.generation import Answerer, Event, Failed, Finished
from ttft.engine.prepare import Prepared, Preparer
from ttft.record.record import Failure, FailureKind, Record

# Below this, handing over to a thread costs more than the work.
_INLINE_BODY_BYTES = 1 << 13
_MAX_RETRY_AFTER_S = 30
_AVERAGED_REQUESTS = 8  # About so many of the latest make the usual wait.
_FAILURE_KINDS = {429: FailureKind.RATE_LIMIT, 503: FailureKind.OVERLOADED}


@dataclass(slots=True)
class Accepted:
    prepared: Prepared
    reply: ReplyBuilder
    record: Record
    arrival_s: float
    token_times_s: list[float] = field(default_factory=list)

    def since_arrival_ms(self, at_s: float) -> float:
        return round((at_s - self.arrival_s) * 1000, 3)


class Service:
    def __init__(
        self, engine: Answerer, model_name: str, max_queue: int, on_record: Callable[[Record], None]
    ) -> None:
        self.engine = engine
        self.model_name = model_name
        self.in_flight = 0
        self.is_draining = False
        self.metrics = EngineMetrics(engine.gauges, lambda: self.in_flight)
        self.preparer = Preparer(engine.model, engine.context_tokens)
        self._most_in_flight = engine.slots + max_queue
        self._on_record = on_record
        self._usual_queue_s = 0.0

    @asynccontextmanager
    async def accept(
        self, raw: bytes, is_chat: bool, request_id: str | None
    ) -> AsyncIterator[Accepted]:
        """Holds a place for the request, and records how it ended. Raises ApiError."""
        arrival_s = time.monotonic()
        reply = ReplyBuilder(self.model_name, is_chat)
        record = Record(id=request_id or reply.id, due_at=time.time(), model=self.model_name)
        record.queue_depth = max(self.in_flight - self.engine.gauges().running, 0)
        record.hung_up = True  # Unless it gets to its end.
        self.in_flight += 1
        try:
            self._check_room()
            if len(raw) <= _INLINE_BODY_BYTES and b'"response_format"' not in raw:
                prepared = self.preparer.prepare(raw, is_chat)
            else:
                prepared = await asyncio.to_thread(self.preparer.prepare, raw, is_chat)
            yield Accepted(prepared, reply, record, arrival_s)
        except ApiError as error:
            _note_failure(record, error)
            raise
        finally:
            self.in_flight -= 1
            if record.hung_up:
                record.waited_ms = round((time.monotonic() - arrival_s) * 1000, 3)
            self.metrics.count(record)
            self._on_record(record)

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
        options = job.prepared.body.stream_options
        try:
            async with aclosing(self._events(job)) as events:
                async for event in events:
                    if isinstance(event, dict):
                        yield job.reply.chunk(event)
                        continue
                    with_usage = bool(options and options.include_usage)
                    for chunk in job.reply.closing_chunks(event, with_usage):
                        yield chunk
        except ApiError as error:
            _note_failure(job.record, error)
            yield error.body

    async def whole(self, job: Accepted) -> Json:
        async with aclosing(self._events(job)) as events:
            *deltas, end = [event async for event in events]
        assert isinstance(end, Finished)
        return job.reply.whole([delta for delta in deltas if isinstance(delta, dict)], end)

    async def _events(self, job: Accepted) -> AsyncGenerator[Json | Finished]:
        loop = asyncio.get_running_loop()
        events = asyncio.Queue[Event]()
        generation = job.prepared.generation
        parser = job.prepared.parser

        def emit(event: Event) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        generation.emit = emit
        self.engine.submit(generation)
        try:
            while isinstance(event := await events.get(), str):
                for delta in parser.feed(event) if parser else [{"content": event}]:
                    yield _timed(job, delta)
            if isinstance(event, Failed):
                raise ApiError(event.message, status=event.status)
            if parser:
                last_deltas = parser.feed(event.last_text, is_last=True)
            else:
                last_deltas = [{"content": event.last_text}] if event.last_text else []
            for delta in last_deltas:
                yield _timed(job, delta)
            if parser and parser.calls and event.reason == "stop":
                event = replace(event, reason="tool_calls")
            self._note_end(job, event)
            yield event
        finally:
            self.engine.cancel(generation)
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


def _timed(job: Accepted, delta: Json) -> Json:
    record = job.record
    job.token_times_s.append(now_s := time.monotonic())
    if record.ttft_ms is None:
        record.ttft_ms = job.since_arrival_ms(now_s)
    if "reasoning_content" in delta:
        record.reasoning_events += 1
    elif record.ttfv_ms is None and ("content" not in delta or delta["content"].strip()):
        record.ttfv_ms = job.since_arrival_ms(now_s)
    return delta


def _note_failure(record: Record, error: ApiError) -> None:
    """Without the message, which may quote the prompt."""
    kind = _FAILURE_KINDS.get(error.status, FailureKind.REJECTED)
    if error.body["error"]["code"] == "context_length_exceeded":
        kind = FailureKind.TOO_LONG
    record.hung_up = False
    record.failure = Failure(kind, f"Refused with HTTP {error.status}.", error.status)
