"""One endpoint under load: detection, warm-up, then any number of steps into one file."""

import asyncio
import secrets
import time
from dataclasses import replace
from typing import Self

from ttft.apis.api import Dialect
from ttft.apis.request import TextPrompt
from ttft.errors import InputError, TtftError
from ttft.net.client import Client
from ttft.net.contact import first_contact
from ttft.net.detect import Detected, detect
from ttft.net.endpoint import Endpoint
from ttft.record.file import RecordWriter
from ttft.record.record import FailureKind, Record
from ttft.record.run import LoadStep, RunInfo, ServerFacts
from ttft.runs.bench.audit import Audit
from ttft.runs.bench.driver import Assignment, Driver
from ttft.runs.bench.sending import LoadPlan
from ttft.runs.bench.workers import hire_here, run_in_workers
from ttft.runs.observer import Observer
from ttft.runs.replicas import MetricsPage, watching
from ttft.workload.compose import Wording
from ttft.workload.load import Load
from ttft.workload.text import FreshText

_WARM_UP_TOKENS = (24, 256)  # Two lengths tell a template's overhead from the cost of a word.
_LEAST_LONG_WARM_UP_TOKENS = 64
_WARM_UP_OUTPUT_TOKENS = 2
_DEAD_AFTER_S = 5.0
_UNREACHABLE = (FailureKind.DNS, FailureKind.CONNECT, FailureKind.TLS, FailureKind.PROXY)
_START_IN_NS = 20_000_000


class RunStoppedError(Exception):
    """No further load is to be sent. The message says why."""


class Session:
    def __init__(
        self, endpoint: Endpoint, plan: LoadPlan, writer: RecordWriter, observer: Observer
    ) -> None:
        self._client = Client(endpoint)
        self._plan = plan
        self._writer = writer
        self._observer = observer
        self._replicas = [MetricsPage(url, endpoint) for url in plan.metrics_urls]
        self._audit = Audit(plan.is_verbatim)
        self._tokens = 0
        self._unreachable_since_s: float | None = None
        self.info = RunInfo(
            id=self._client.id,
            started_at=time.time(),
            url=endpoint.address.public_url,
            server=ServerFacts(),
            workload=plan.description,
        )

    async def __aenter__(self) -> Self:
        await self._client.__aenter__()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Notes in the file how the run ended."""
        await self._client.__aexit__()
        if isinstance(error, asyncio.CancelledError):
            self.info.warnings.append(
                "Interrupted. Requests still in flight, often the slowest, are missing."
            )
        elif isinstance(error, RunStoppedError | TtftError):
            self.info.warnings.append(str(error))
        if self.info.steps:
            is_calibrated = bool(self._plan.calibration) or self._wording.scale.is_calibrated
            self._audit.amend(self.info, is_calibrated)
        has_lost = any(each.lost for step in self.info.steps for each in step.workers)
        self.info.is_complete = error is None and not has_lost
        self._writer.write(self.info)

    async def begin(self, load: Load) -> None:
        self._observer.on_start()
        await asyncio.gather(*(replica.check() for replica in self._replicas))
        detected = await detect(self._client)
        _check_bodies(load, detected.dialect)
        self._wording = Wording(detected.dialect, is_verbatim=self._plan.is_verbatim)
        if self._plan.calibration:
            self._wording.vocabulary, self._wording.scale = self._plan.calibration
        short_tokens, long_tokens = _WARM_UP_TOKENS
        first = next(load.jobs()).turns[0]
        long_tokens = min(long_tokens, max(first.input_tokens, _LEAST_LONG_WARM_UP_TOKENS))
        for number in range(self._plan.warmup):
            is_short = number == 0 and self._plan.warmup > 1
            tokens = short_tokens if is_short else long_tokens
            record = await self._warm_up(detected, tokens, has_system=bool(first.blocks))
            record.warmup = True
            record.cold = number == 0 and detected.facts.was_loaded is False
            self._writer.write(record)
            if record.hung_up:
                break  # It ran on, and gave no counts. So would the next.
            if not record.ok:
                self._audit.was_warm_up_refused = True
                break  # The run itself will show whether that lasts.
        self._wording.dialect = detected.dialect
        self.info.api, self.info.model = detected.dialect.api.name, detected.dialect.model
        self.info.server = detected.facts

    async def _warm_up(self, detected: Detected, tokens: int, has_system: bool) -> Record:
        """Synthetic text whatever the workload, so that it shares nothing with the run.

        It has the run's shape, as a template adds a system prompt of its own where there is none.
        """
        scale, text = self._wording.scale, FreshText(self._wording.vocabulary)
        words = max(scale.words_for(tokens), 2)
        system_words = words // 2 if has_system else 0
        prompt = TextPrompt(
            text.words(words - system_words), _WARM_UP_OUTPUT_TOKENS, text.words(system_words)
        )
        record = await first_contact(self._client, detected, prompt)
        if record.input_tokens and not self._plan.calibration:
            scale.observe(words, record.input_tokens)
        return record

    async def step(self, load: Load, label: str, value: float | None = None) -> LoadStep:
        self._observer.on_level(label, load)
        self._audit.on_step(load)
        step = LoadStep(label, value)
        self.info.steps.append(step)
        self._writer.write(self.info)
        assignment = Assignment(load, replace(self._wording, seed=secrets.randbits(63) + 1), label)
        async with watching(self._replicas, step.replicas):
            if self._plan.workers > 1 or self._plan.hire:
                await self._step_in_workers(step, assignment)
            else:
                driver = Driver(self._client, assignment, self._keep)
                await driver.prepare()
                step.client = await driver.run(time.monotonic_ns() + _START_IN_NS)
        return step

    async def _step_in_workers(self, step: LoadStep, assignment: Assignment) -> None:
        count, endpoint = self._plan.workers, self._client.endpoint
        hire = self._plan.hire or hire_here
        workers = hire(endpoint, min(count, assignment.load.most_users or count))
        step.workers = [worker.info for worker in workers]
        try:
            step.client = await run_in_workers(workers, endpoint, assignment, self._keep)
        finally:
            self.info.warnings += (
                f"{each.title} was lost during {step.label}. {each.lost} Its records so far are "
                "kept; the rest of its load was not sent."
                for each in step.workers
                if each.lost
            )

    def _keep(self, record: Record) -> None:
        self._writer.write(record)
        self._observer.on_record(record)
        self._audit.on_record(record)
        if record.ok:
            self._tokens += record.input_tokens or record.planned_input_tokens or 0
            self._tokens += record.output_tokens or len(record.token_gaps_ms)
        if (cap := self._plan.stop_after_tokens) and self._tokens >= cap:
            raise RunStoppedError(
                f"Stopped at {cap:,} tokens, as the endpoint is remote. --yes lifts that."
            )
        if record.failure is None or record.failure.kind not in _UNREACHABLE:
            self._unreachable_since_s = None
        elif self._unreachable_since_s is None:
            self._unreachable_since_s = time.monotonic()
        elif time.monotonic() - self._unreachable_since_s > _DEAD_AFTER_S:
            raise RunStoppedError(
                f"Stopped early: the server was unreachable for {_DEAD_AFTER_S:g} s."
            )


def _check_bodies(load: Load, dialect: Dialect) -> None:
    field = dialect.api.prompt_field
    for number, job in enumerate(load.given, 1):
        if any(turn.body is not None and field not in turn.body for turn in job.turns):
            raise InputError(
                f"Request body {number} has no {field!r}, which the {dialect.api} API needs. "
                "Name the bodies' own API with --api."
            )
