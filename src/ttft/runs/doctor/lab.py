"""What all probes share: the records so far, what they foretell, and sending more."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import Callable

from ttft.apis.adapting import adapted
from ttft.apis.api import Dialect
from ttft.apis.request import Body
from ttft.diagnose.fit import fit_prefill
from ttft.diagnose.probes.failures import CROWDED_STEPS, OVERLOAD
from ttft.diagnose.probes.samples import Samples, raw_wait_ms, was_truncated
from ttft.net.client import Client, Page
from ttft.net.detect import Detected
from ttft.net.dial import FailureError
from ttft.net.exchange import Until
from ttft.record.profile import PrefillFit
from ttft.record.record import Failure, FailureKind, Record
from ttft.record.run import Examination, Reference, Step
from ttft.runs.doctor.budget import (
    OUT_OF_TIME,
    Budget,
    Caps,
    ExaminationStoppedError,
    ProbeStoppedError,
)
from ttft.runs.doctor.prompts import TINY_WORDS, Ask, Prompts
from ttft.servers.known import UNKNOWN, server_named
from ttft.units import duration
from ttft.workload.text import TokenScale

LEAST_PROMPT_TOKENS = 32
ANSWER_TOKENS = 32
THINKING_TOKENS = 2048

# No server has this page, so none does any work for it. /health runs the model on some.
_NO_PAGE = "/ttft-round-trip"
_MAX_FAILURES_IN_A_ROW = 3
_MAX_PAUSE_SHARE = 1 / 3  # Of the time left. A server that asks for more is left alone.
_NO_LIMIT_TOKENS = 1 << 20
_USUAL_ITL_MS = 30.0  # Until one is measured.
# Short prompts can't show how attention grows. Where prefill is as slow as a CPU's, a prompt this
# much longer than any so far is taken to cost double.
_SLOW_PREFILL_MS = 1000
_DOUBLING_TOKENS = 6000
_CRAWLING_MS = 700  # For a tiny prompt.
_COUNT_ERROR = 0.02  # A prompt's count is a prediction.
_LEAST_ANSWER_TOKENS = 16  # Some APIs answer in no fewer.
_RUNS_ON_MS = 400  # Past its one token. Waiting that out on each request would waste the budget.
_SAFE_SHARE_OF_CUT = 0.95  # Of the length that a server cut a prompt to.
# A request that has waited this many times its cost, and this much more, is not merely slow.
_SILENT_COSTS = 5
_SILENT_EXTRA_S = 2.0
_TIMER_ERROR_S = 0.05


class Lab:
    def __init__(
        self,
        client: Client,
        detected: Detected,
        examination: Examination,
        caps: Caps,
        on_record: Callable[[Record], None],
        warn: Callable[[str], None],
    ) -> None:
        self.client = client
        self.detected = detected
        self.examination = examination
        self.max_in_flight = caps.in_flight
        self.records: list[Record] = []
        self.scale = TokenScale()
        self.prompts = Prompts(self.scale, client.id)
        self.budget = Budget(caps)
        self.warn = warn
        self.may_have_unloaded = False  # The last request may have had the model loaded otherwise.
        self._on_record = on_record
        self._failures_in_a_row = 0
        self._overloads = 0
        self._knowledge: tuple[Samples, PrefillFit] | None = None

    # What is known so far.

    @property
    def reference(self) -> Reference:
        return self.examination.reference.within(self.examination.prompt_limit_tokens)

    @property
    def longest_prompt_tokens(self) -> int:
        return self.examination.prompt_limit_tokens or _NO_LIMIT_TOKENS

    @property
    def samples(self) -> Samples:
        return self._known()[0]

    @property
    def fit(self) -> PrefillFit:
        return self._known()[1]

    def _known(self) -> tuple[Samples, PrefillFit]:
        if self._knowledge is None:
            samples = Samples(list(self.records))
            self._knowledge = samples, fit_prefill(samples.uncached())
        return self._knowledge

    @property
    def is_crawling(self) -> bool:
        """Whether a known engine is so slow that the budget will hold few requests."""
        server = server_named(self.detected.facts.kind)
        is_engine = server is not UNKNOWN and not server.is_hosted
        return is_engine and self.samples.tiny_wait_ms > _CRAWLING_MS

    def cost_s(
        self, input_tokens: int = 0, cached_tokens: int = 0, output_tokens: int = 1
    ) -> float:
        """How long a request on its own should take."""
        tiny = self.samples.tiny
        # Unlike the fit's floor, this counts thinking that is hidden or held back.
        floor_ms = statistics.median(map(raw_wait_ms, tiny)) + tiny[-1].handshake_ms
        prefill_ms = self.fit.prefill_ms(input_tokens, cached_tokens)
        if prefill_ms > _SLOW_PREFILL_MS:
            beyond_tokens = max(input_tokens - self.fit.longest_prompt_tokens, 0)
            prefill_ms *= 1 + beyond_tokens / _DOUBLING_TOKENS
        if input_tokens and cached_tokens:  # Such a request is heard out, for its counts.
            output_tokens = max(output_tokens, self.detected.dialect.least_output_tokens)
        decode_ms = (output_tokens - 1) * (self.samples.itl_ms or _USUAL_ITL_MS)
        return (floor_ms + prefill_ms + decode_ms) / 1000

    def tokens_costing(self, prefill_ms: float, at_most: int) -> int:
        """To within an eighth, the shortest prompt whose prefill takes this long."""
        tokens = LEAST_PROMPT_TOKENS
        while tokens < at_most and self.fit.prefill_ms(tokens) < prefill_ms:
            tokens += tokens // 8
        return min(tokens, at_most, self.longest_prompt_tokens)

    def affords_prompts(self, count: int, tokens: int) -> bool:
        return self.budget.affords(count * self.cost_s(tokens), count * tokens)

    # Sending.

    async def send(
        self,
        step: Step,
        ask: Ask,
        *,
        until: Until | None = None,
        within_s: float = float("inf"),
        accept_gzip: bool = True,
        answer: list[str] | None = None,
    ) -> Record:
        """Send one request on its own, on an open connection unless that is what the step tests."""
        if step is Step.FRESH_CONNECTION:
            self.client.idle.close()
        else:
            await self.connect(1)
        dialect = self.detected.dialect
        record = await self.start(
            step, ask, until=until, within_s=within_s, accept_gzip=accept_gzip, answer=answer
        )
        await self.recover_from([record])
        if self.detected.dialect is not dialect:
            return await self.send(
                step, ask, until=until, within_s=within_s, accept_gzip=accept_gzip, answer=answer
            )
        return record

    async def send_body(
        self,
        step: Step,
        dialect: Dialect,
        body: Body,
        *,
        tokens: int,
        group: int,
        until: Until,
        client: Client | None = None,
        planned: Ask | None = None,
    ) -> Record:
        """Send a request whose counts say nothing of our own text on this endpoint."""
        self.budget.spend(tokens)
        await self.connect(1, client)
        record = await (client or self.client).stream(
            dialect, body, until=until, hang_up_after_s=max(self.budget.total_left_s, 0.0)
        )
        record.group = int(group)
        if planned:
            record.planned_input_tokens = self.scale.tokens_of(planned.words)
            record.planned_cached_tokens = planned.cached_tokens
        self.keep_apart(step, record)
        return record

    async def connect(self, count: int, client: Client | None = None) -> None:
        """Have connections open and used once, as a first request on one may pay for it."""
        client = client or self.client
        if len(client.idle.still_open()) >= count:
            return
        await client.preconnect(count)
        trips_ms = self.examination.round_trips_ms
        if trips_ms and min(trips_ms) < self.samples.tiny_wait_ms:
            await asyncio.gather(*(self.empty_page(client) for _ in range(count)))
            await client.preconnect(count)

    async def empty_page(self, client: Client) -> Page | None:
        with contextlib.suppress(FailureError):
            return await client.get(client.endpoint.address.root_path(_NO_PAGE))
        return None

    async def burst(self, step: Step, asks: list[Ask]) -> list[Record]:
        self.budget.require(0, sum(map(self._tokens_of, asks)))
        await self.connect(len(asks))
        records = await asyncio.gather(*(self.start(step, ask) for ask in asks))
        await self.recover_from(records)
        return records

    async def start(
        self,
        step: Step,
        ask: Ask,
        *,
        until: Until | None = None,
        within_s: float = float("inf"),
        accept_gzip: bool = True,
        on_first_token: Callable[[], None] | None = None,
        answer: list[str] | None = None,
    ) -> Record:
        """Send one request of several; the caller passes their records to `recover_from`."""
        self.budget.spend(self._tokens_of(ask))
        dialect = self.detected.dialect
        body = dialect.body(ask.prompt)
        sent_s = time.monotonic()
        record = await self.client.stream(
            dialect,
            body,
            until=until or self.until(ask),
            hang_up_after_s=max(min(within_s, self.budget.total_left_s), 0.0),
            accept_gzip=accept_gzip,
            on_first_token=on_first_token,
            answer=answer,
        )
        if record.hung_up and record.ttft_ms is None:
            record.failure = self._silence(step, ask, waited_s=time.monotonic() - sent_s)
        # A later request may meet what the first did not: a cache key, or a longer thought.
        if suited := adapted(dialect, body, record.failure):
            self.detected.dialect = suited
            record.warmup = True
        self.keep(step, ask, record)
        return record

    def _silence(self, step: Step, ask: Ask, waited_s: float) -> Failure | None:
        """The budget may end on any request. That is a failure if its token was long overdue."""
        cost_s = self.cost_s(self.scale.tokens_of(ask.words), output_tokens=ask.prompt.max_tokens)
        if step in CROWDED_STEPS:
            cost_s *= self.max_in_flight
        is_overdue = waited_s > _SILENT_COSTS * cost_s + _SILENT_EXTRA_S
        if not is_overdue or self.budget.total_left_s > _TIMER_ERROR_S:
            return None
        message = f"No first token had come after {duration(1000 * waited_s)}, when time ran out."
        return Failure(FailureKind.FIRST_TOKEN_TIMEOUT, message)

    def _tokens_of(self, ask: Ask) -> int:
        input_tokens = round((1 + _COUNT_ERROR) * self.scale.tokens_of(ask.words))
        least_tokens = max(self.detected.dialect.least_output_tokens, _LEAST_ANSWER_TOKENS)
        return input_tokens + max(ask.prompt.max_tokens, least_tokens)

    def until(self, ask: Ask) -> Until:
        """Hang up on a server that goes on long after its one token, if counts can wait."""
        needs_counts = ask.cached_tokens or (
            ask.words > TINY_WORDS and not self.scale.is_calibrated
        )
        runs_on = sum(self.records[0].token_gaps_ms) > _RUNS_ON_MS
        is_enough = runs_on and ask.prompt.max_tokens == 1 and not needs_counts
        return Until.FIRST_TOKEN if is_enough else Until.END

    def keep(self, step: Step, ask: Ask, record: Record) -> None:
        record.group = ask.group
        record.planned_cached_tokens = ask.cached_tokens
        record.planned_output_tokens = ask.prompt.max_tokens
        record.planned_input_tokens = self.scale.tokens_of(ask.words)
        if self.scale.is_calibrated and was_truncated(record):
            self._limit_prompts(int(_SAFE_SHARE_OF_CUT * (record.input_tokens or 0)))
        elif record.input_tokens and not ask.cached_tokens:
            self.scale.observe(ask.words, record.input_tokens)
            record.planned_input_tokens = self.scale.tokens_of(ask.words)
            if not self.scale.is_calibrated and ask.words > TINY_WORDS:
                # The server does not count this text, so its count must not steer the fit.
                record.input_tokens = None
        if record.failure and record.failure.kind is FailureKind.TOO_LONG:
            self._on_too_long(record.planned_input_tokens)
        self.keep_apart(step, record)

    def keep_apart(self, step: Step, record: Record) -> None:
        """Without learning from its counts."""
        record.step = step.value
        self.records.append(record)
        self._knowledge = None
        self._on_record(record)

    def _on_too_long(self, refused_tokens: int) -> None:
        taken = [record.planned_input_tokens or 0 for record in self.records if record.ok]
        candidates = [*taken, refused_tokens // 2, self.examination.reference.input_tokens]
        self._limit_prompts(max(n for n in candidates if n < (1 - _COUNT_ERROR) * refused_tokens))

    def _limit_prompts(self, tokens: int) -> None:
        tokens = min(tokens, self.longest_prompt_tokens)
        self.examination.prompt_limit_tokens = max(tokens, LEAST_PROMPT_TOKENS)

    async def recover_from(self, records: list[Record]) -> None:
        """Back off when the server asks for it, and give up on one that keeps failing."""
        if time.monotonic() >= self.budget.deadline:
            raise ExaminationStoppedError(OUT_OF_TIME)
        failures = [
            r.failure for r in records if r.failure and r.failure.kind is not FailureKind.TOO_LONG
        ]
        self._failures_in_a_row = (
            self._failures_in_a_row + 1 if len(failures) == len(records) else 0
        )
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise ExaminationStoppedError("requests kept failing")
        if overloads := [failure for failure in failures if failure.kind in OVERLOAD]:
            reason = f"the server answered {overloads[0].status or 'that it is overloaded'}"
            pause_s = max(failure.retry_after_s or 1.0 for failure in overloads)
            self._overloads += 1
            longest_pause_s = _MAX_PAUSE_SHARE * self.budget.total_left_s
            if self._overloads >= _MAX_FAILURES_IN_A_ROW or pause_s > longest_pause_s:
                raise ExaminationStoppedError(reason)
            await asyncio.sleep(pause_s)
            self.max_in_flight = min(self.max_in_flight, max(len(records) // 2, 1))
            raise ProbeStoppedError(f"{reason} at {len(records)} in flight")
