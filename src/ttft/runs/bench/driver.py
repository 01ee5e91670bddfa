"""Sending one level of load from one process."""

import asyncio
import gc
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ttft.apis.fingerprinting import Fingerprinter, new_key
from ttft.apis.known import output_limit
from ttft.apis.request import merged
from ttft.net.client import Client
from ttft.net.exchange import Overrun
from ttft.record.record import Failure, FailureKind, Record
from ttft.record.run import ClientHealth
from ttft.servers.describing import describe
from ttft.workload.compose import Composed, Composer, Conversation, Wording
from ttft.workload.load import Load
from ttft.workload.turns import Job, Turn

# The loop's timers are whole milliseconds. The last stretch before a request is due is slept out
# exactly instead; the kernel stamps whatever arrives meanwhile.
_EXACT_SLEEP_NS = 1_500_000
_PREPARED_AHEAD = 32
_SENT_BEFORE_YIELDING = 8
_AFTER_FAILURE_S = 0.05
_PULSE_S = 0.02
_KEPT_LAGS = 1 << 14
_ALLOCATIONS_A_COLLECTION = 50_000
# An open loop keeps enough connections spare for a tenth of a second's requests, within limits.
_LEAST_SPARE, _MOST_SPARE = 2, 64
_TRACE_RATE_PER_S = 100  # Assumed, as a trace states none.


@dataclass(frozen=True, slots=True)
class Assignment:
    """This process's part of a step: every `workers`-th job and user, from `worker` on."""

    load: Load
    wording: Wording
    label: str
    worker: int = 0
    workers: int = 1
    # One for all workers, so that their fingerprints can be compared.
    digest_key: bytes = field(default_factory=new_key, repr=False)

    @property
    def users(self) -> range:
        return range(self.worker, self.load.most_users, self.workers)


class Driver:
    def __init__(
        self, client: Client, assignment: Assignment, on_record: Callable[[Record], None]
    ) -> None:
        self._client = client
        self._assignment = assignment
        self._load = load = assignment.load
        self._on_record = on_record
        self._composer = Composer(assignment.wording)
        self._fingerprinter = Fingerprinter(assignment.digest_key)
        jobs = enumerate(load.jobs())
        if load.most_users:  # In proportion to this process's users, so that all finish together.
            self._jobs = (pair for pair in jobs if pair[0] % load.most_users in assignment.users)
        else:
            self._jobs = (
                pair for pair in jobs if pair[0] % assignment.workers == assignment.worker
            )
        own_rate_per_s = (load.rate_per_s or _TRACE_RATE_PER_S) / assignment.workers
        self._spare_connections = min(_LEAST_SPARE + round(own_rate_per_s / 10), _MOST_SPARE)
        self._start_ns = 0
        self._end_ns: int | None = None
        self._extra_limit_tokens = output_limit(client.endpoint.options.extra_body)
        self._started_jobs = 0
        self._has_jobs = True

    async def prepare(self) -> None:
        """Connect beforehand, as a client under steady load would have."""
        await self._client.preconnect(len(self._assignment.users) or self._spare_connections)

    async def run(self, start_ns: int) -> ClientHealth:
        self._start_ns = start_ns
        if self._load.duration_s:
            self._end_ns = start_ns + round(self._load.duration_s * 1e9)
        lags_ms: deque[float] = deque(maxlen=_KEPT_LAGS)
        # Requests leave no cycles behind, and a full collection would stall every stream.
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
        cpu_s = time.process_time()
        try:
            async with asyncio.TaskGroup() as tasks:
                helpers = [tasks.create_task(_watch_loop(lags_ms))]
                if self._load.most_users:
                    await asyncio.sleep((start_ns - time.monotonic_ns()) / 1e9)
                    await self._closed_loop()
                else:
                    helpers.append(tasks.create_task(self._keep_spare_connections()))
                    await self._open_loop()
                for helper in helpers:
                    helper.cancel()
        except ExceptionGroup as group:
            raise _first_of(group) from None
        finally:
            gc.unfreeze()
        cpu_share = (time.process_time() - cpu_s) / max((time.monotonic_ns() - start_ns) / 1e9, 1.0)
        lag_ms = sorted(lags_ms)[len(lags_ms) * 99 // 100] if lags_ms else 0.0
        return ClientHealth(round(cpu_share, 3), round(lag_ms, 3))

    async def _closed_loop(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for count, number in enumerate(self._assignment.users, 1):
                tasks.create_task(self._user(number))
                if count % _SENT_BEFORE_YIELDING == 0:  # The first users' tokens may be in already.
                    await asyncio.sleep(0)

    async def _user(self, number: int) -> None:
        while self._has_jobs and self._progress() < 1:
            if number >= self._load.users_at(self._progress()):
                await asyncio.sleep(_PULSE_S)
                continue
            if (numbered := next(self._jobs, None)) is None:
                self._has_jobs = False
                return
            self._started_jobs = numbered[0]
            conversation = Conversation(numbered[1])
            composed = self._composer.compose(conversation, conversation.job.turns[0])
            if not await self._converse(conversation, composed, None):
                await asyncio.sleep(_AFTER_FAILURE_S)  # Or a dead server would be hammered.

    def _progress(self) -> float:
        return self._load.progress((time.monotonic_ns() - self._start_ns) / 1e9, self._started_jobs)

    async def _open_loop(self) -> None:
        upcoming = self._prepared(job for _, job in self._jobs)
        ready = deque(itertools.islice(upcoming, _PREPARED_AHEAD))
        async with asyncio.TaskGroup() as tasks:
            while ready:
                conversation, composed = ready.popleft()
                due_ns = self._start_ns + round((conversation.job.due_s or 0.0) * 1e9)
                # Write prompts in the pauses, so that a clump of arrivals finds its own ready.
                while len(ready) < _PREPARED_AHEAD and (
                    not ready or due_ns - time.monotonic_ns() > _EXACT_SLEEP_NS
                ):
                    if (prepared := next(upcoming, None)) is None:
                        break
                    ready.append(prepared)
                await sleep_until(due_ns)
                tasks.create_task(self._converse(conversation, composed, due_ns))
                # Let it go out, unless the next is due as well. Far behind, still read at times.
                next_due_s = (ready[0][0].job.due_s or 0.0) if ready else 0.0
                if len(ready) <= 1 or self._start_ns + next_due_s * 1e9 > time.monotonic_ns():
                    await asyncio.sleep(0)

    def _prepared(self, jobs: Iterator[Job]) -> Iterator[tuple[Conversation, Composed]]:
        for job in jobs:
            conversation = Conversation(job)
            yield conversation, self._composer.compose(conversation, job.turns[0])

    async def _keep_spare_connections(self) -> None:
        while True:
            await asyncio.sleep(_PULSE_S)
            if len(self._client.idle) < self._spare_connections:
                await self._client.preconnect(self._spare_connections)

    async def _converse(
        self, conversation: Conversation, composed: Composed, due_ns: int | None
    ) -> bool:
        """Returns whether the last request succeeded."""
        turns = conversation.job.turns
        for turn, following in itertools.zip_longest(turns, turns[1:]):
            answer: list[str] | None = [] if following else None
            record = await self._send(turn, composed, due_ns, answer)
            # What a lone synthetic prompt shares with others is in its planned counts.
            if len(turns) > 1 or turn.text is not None or turn.body is not None:
                self._describe(record, composed)
            self._keep(record, turn, composed)
            due_ns = time.monotonic_ns() + round(self._load.think_time_s * 1e9)
            is_over = self._end_ns is not None and due_ns > self._end_ns
            if following is None or is_over:
                break
            said = turn.scripted_answer or "".join(answer or ()).encode(errors="replace").decode()
            conversation.history += (composed.user, said if said.strip() else "OK")
            conversation.tokens = (
                record.input_tokens or conversation.tokens + turn.input_tokens
            ) + turn.output_tokens
            composed = self._composer.compose(conversation, following)
            await sleep_until(due_ns)
        return record.ok

    async def _send(
        self, turn: Turn, composed: Composed, due_ns: int | None, answer: list[str] | None
    ) -> Record:
        limit_tokens = self._extra_limit_tokens or output_limit(composed.body) or turn.output_tokens
        record = await self._client.stream(
            self._composer.wording.dialect,
            composed.body,
            due_ns=due_ns,
            overrun=Overrun(limit_tokens, self._end_ns),
            answer=answer,
        )
        if record.hung_up:
            record.failure = Failure(
                FailureKind.CUT,
                f"The answer ran on past its limit of {limit_tokens:,} tokens, so ttft hung up. "
                "The server ignores the limit, or never ends its stream.",
            )
        return record

    def _describe(self, record: Record, composed: Composed) -> None:
        """After its answer has ended, and before the user's next request falls due."""
        body = merged(composed.body, self._client.endpoint.options.extra_body)
        describe(record, self._composer.wording.dialect.api, body, {}, self._fingerprinter)

    def _keep(self, record: Record, turn: Turn, composed: Composed) -> None:
        record.step = self._assignment.label
        record.group = turn.blocks[0][0] if len(turn.blocks) == 1 else None
        record.planned_input_tokens = composed.input_tokens
        record.planned_cached_tokens = composed.cached_tokens
        record.planned_output_tokens = None if turn.keeps_own_limit else turn.output_tokens
        self._on_record(record)


async def sleep_until(due_ns: int) -> None:
    while (left_ns := due_ns - time.monotonic_ns()) > _EXACT_SLEEP_NS:
        await asyncio.sleep(max(left_ns - _EXACT_SLEEP_NS, 1e6) / 1e9)
    if left_ns > 0:
        time.sleep(left_ns / 1e9)


async def _watch_loop(lags_ms: deque[float]) -> None:
    """How late a timer fires is how long a token may have lain unread."""
    while True:
        started_s = time.monotonic()
        await asyncio.sleep(_PULSE_S)
        lags_ms.append((time.monotonic() - started_s - _PULSE_S) * 1000)


def _first_of(error: Exception) -> Exception:
    return _first_of(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
