"""Running the probes in turn, each within its share of the budget."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from ttft.errors import EndpointError
from ttft.inputs.reference import OwnRequests
from ttft.net.client import Client
from ttft.net.contact import first_contact
from ttft.net.detect import detect, read_settings
from ttft.net.endpoint import Endpoint
from ttft.record.file import RecordWriter
from ttft.record.record import Failure, FailureKind, Record
from ttft.record.run import Examination, Probe, Reference, Run, RunInfo, ServerFacts, Step
from ttft.runs.doctor import cache, hop, load, own, single
from ttft.runs.doctor.budget import (
    OUT_OF_TIME,
    Caps,
    ExaminationStoppedError,
    ProbeStoppedError,
)
from ttft.runs.doctor.lab import LEAST_PROMPT_TOKENS, Lab
from ttft.runs.observer import Observer
from ttft.workload.own import OPTIONS, Specimen

_REMOTE_IN_FLIGHT = 4
_REMOTE_TOTAL_TOKENS = 100_000
_LOCAL_IN_FLIGHT = 16
# Room for the answer, and for a count that is a little off.
_CONTEXT_MARGIN_TOKENS = 24
_WIND_UP_S = 1.0  # Past the budget, for requests that were hung up on to be recorded.


@dataclass(frozen=True, slots=True)
class _Planned:
    probe: Probe
    run: Callable[[Lab], Awaitable[None]]
    # Of the two budgets, as shares among the probes that remain.
    time_weight: float
    token_weight: float


def choose_caps(
    endpoint: Endpoint, concurrency: int, in_flight: int | None, total_tokens: int | None
) -> Caps:
    """Asking for a reference of N at once is leave to send N at once."""
    if endpoint.is_loopback:
        return Caps(in_flight or max(_LOCAL_IN_FLIGHT, concurrency), total_tokens)
    return Caps(
        in_flight or max(_REMOTE_IN_FLIGHT, concurrency), total_tokens or _REMOTE_TOTAL_TOKENS
    )


def _plan(
    reference: Reference, specimens: list[Specimen], behind: hop.Behind | None
) -> list[_Planned]:
    """Ordered so that each probe is sized by what the earlier ones found."""
    is_shared = reference.concurrency > 1
    plan = [
        _Planned(Probe.CONNECTION, single.probe_connection, 8, 1),
        _Planned(Probe.ANSWER, single.probe_answer, 10, 3),
        _Planned(Probe.PROMPT_LENGTH, single.probe_prompt_length, 24, 22),
    ]
    if specimens:
        run = partial(own.probe_own_requests, specimens=specimens)
        plan.append(_Planned(Probe.OWN_REQUESTS, run, 90, 150))
    if behind:
        plan.append(_Planned(Probe.HOP, partial(hop.probe_hop, behind=behind), 70, 40))
    probe_cache = partial(hop.probe_cache_of_both, behind=behind) if behind else cache.probe_cache
    plan.append(_Planned(Probe.CACHE, probe_cache, 36, 50))
    return [
        *plan,
        _Planned(Probe.CONCURRENCY, load.probe_concurrency, 28 if is_shared else 15, 14),
        _Planned(Probe.INTERFERENCE, load.probe_interference, 10 if is_shared else 7, 10),
    ]


async def examine(
    endpoint: Endpoint,
    reference: Reference,
    budget_s: float,
    caps: Caps,
    writer: RecordWriter,
    observer: Observer,
    like: OwnRequests | None = None,
    next_hop: Endpoint | None = None,
) -> Run:
    """Examine an endpoint. If cancelled, returns what had been measured."""
    specimens = like.specimens if like else []
    examination = Examination(reference)
    examination.is_own_reference = like is not None and (
        (reference.input_tokens, reference.shared_tokens)
        == (like.reference.input_tokens, like.reference.shared_tokens)
    )
    started = time.monotonic()

    def on_record(record: Record) -> None:
        run.records.append(record)
        writer.write(record)
        observer.on_record(record)

    async with Client(endpoint) as client, contextlib.AsyncExitStack() as stack:
        url = endpoint.address.public_url
        info = RunInfo(
            id=client.id,
            started_at=time.time(),
            url=url,
            server=ServerFacts(),
            examination=examination,
            warnings=list(like.warnings) if like else [],
        )
        run = Run(info, [])
        try:
            async with _answered_within(budget_s, "The server"):
                detected = await detect(client)
            info.model, info.server = detected.dialect.model, detected.facts
            info.api = detected.dialect.api.name
            writer.write(info)
            behind = None
            if next_hop:
                client_behind = await stack.enter_async_context(Client(next_hop))
                async with _answered_within(budget_s, "--behind: The server"):
                    behind = await hop.meet(client_behind, detected.dialect.model)
            if detected.dialect.api.limit_holder == OPTIONS:
                detected.dialect = replace(detected.dialect, load_fields=own.load_fields(specimens))
            lab = Lab(client, detected, examination, caps, on_record, info.warnings.append)
            observer.on_probe(Probe.COLD_START)
            await _probe_cold_start(lab, max(started + budget_s - time.monotonic(), budget_s / 2))
            info.api = detected.dialect.api.name
            # However long the model took to load, half the budget is left for the rest.
            lab.budget.deadline = max(started + budget_s, time.monotonic() + budget_s / 2)
            plan = _plan(reference, specimens, behind)
            await _run_probes(lab, plan, observer, lambda: writer.write(info))
            info.is_complete = True
        except asyncio.CancelledError:
            info.warnings.append("Interrupted: this report covers what had been measured.")
        finally:
            writer.write(info)
    run.records.sort(key=lambda record: record.due_at)
    return run


@contextlib.asynccontextmanager
async def _answered_within(budget_s: float, who: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(budget_s):
            yield
    except TimeoutError:
        raise EndpointError(f"{who} did not answer within {budget_s:g} s (--budget).") from None


async def _probe_cold_start(lab: Lab, within_s: float) -> None:
    """A model that the server says is not loaded gets all of the first-token time-out."""
    ask = lab.prompts.tiny()
    is_loading = lab.detected.facts.was_loaded is False
    record = await first_contact(
        lab.client, lab.detected, ask.prompt, hang_up_after_s=None if is_loading else within_s
    )
    record.cold = is_loading
    if record.hung_up and record.ttft_ms is None:
        record.failure = Failure(
            FailureKind.FIRST_TOKEN_TIMEOUT,
            "No first token came within the budget. If the model is loading, raise --budget.",
        )
    elif record.hung_up and len(record.token_gaps_ms) > lab.detected.dialect.least_output_tokens:
        lab.warn(
            "The first answer ran on past its limit of tokens, so ttft hung up. "
            "The server ignores the limit, or never ends its stream."
        )
    lab.keep(Step.FIRST, ask, record)
    lab.budget.tokens_left -= (record.input_tokens or 0) + (record.output_tokens or 0)
    if record.failure:
        raise EndpointError(record.failure.message)
    await read_settings(lab.client, lab.detected)
    if context_tokens := lab.detected.facts.context_tokens:
        limit_tokens = max(context_tokens - _CONTEXT_MARGIN_TOKENS, LEAST_PROMPT_TOKENS)
        lab.examination.prompt_limit_tokens = limit_tokens


async def _run_probes(
    lab: Lab, plan: list[_Planned], observer: Observer, save: Callable[[], None]
) -> None:
    """What a probe leaves of its share goes to the later ones."""
    cut_short = lab.examination.cut_short
    remaining = list(plan)
    while remaining:
        order = [each.probe for each in remaining]
        # The probes of the user's requests and of the next hop build on that of the answer.
        can_wait = order[:3] == [Probe.ANSWER, Probe.PROMPT_LENGTH, Probe.CACHE]
        if can_wait and lab.is_crawling:
            # The headline needs the prefill's rate and the cache more than the pace of answers.
            remaining.insert(order.index(Probe.CACHE), remaining.pop(0))
        planned, now = remaining[0], time.monotonic()
        save()
        observer.on_probe(planned.probe)
        time_share = planned.time_weight / sum(each.time_weight for each in remaining)
        token_share = planned.token_weight / sum(each.token_weight for each in remaining)
        lab.budget.probe_deadline = now + (lab.budget.deadline - now) * time_share
        lab.budget.probe_tokens_left = lab.budget.tokens_left * token_share
        try:
            await _run_probe(lab, planned)
        except ExaminationStoppedError as stop:
            cut_short.update((each.probe, str(stop)) for each in remaining)
            return
        except ProbeStoppedError as stop:
            cut_short[planned.probe] = str(stop)
        except asyncio.CancelledError:
            cut_short.update((each.probe, "interrupted") for each in remaining)
            raise
        remaining.pop(0)


async def _run_probe(lab: Lab, planned: _Planned) -> None:
    """Prompts are hung up on at the deadline. This ends any other wait, such as to connect."""
    try:
        async with asyncio.timeout(lab.budget.total_left_s + _WIND_UP_S):
            if lab.may_have_unloaded:
                lab.may_have_unloaded = False
                await lab.send(Step.WARM_UP, lab.prompts.tiny())
            await planned.run(lab)
    except TimeoutError:
        raise ExaminationStoppedError(OUT_OF_TIME) from None
