"""The user's own requests, sent whole and with one trait removed at a time."""

import random
from dataclasses import dataclass, replace

from ttft.apis.adapting import adapted
from ttft.apis.api import Dialect
from ttft.apis.known import api_of_body, output_limit
from ttft.apis.request import Body, merged
from ttft.apis.segments import prompt_text, segments_of
from ttft.apis.traits import features_of, without_feature
from ttft.diagnose.probes.answer import read_buffering
from ttft.diagnose.probes.own import THINKING, read_own, visible_wait_ms
from ttft.diagnose.probes.samples import came_at_once
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.net.exchange import Until
from ttft.record.record import FailureKind, Record
from ttft.record.run import Step, Variant
from ttft.runs.doctor.budget import (
    OUT_OF_TIME,
    ProbeStoppedError,
)
from ttft.runs.doctor.lab import THINKING_TOKENS, Lab
from ttft.workload.own import (
    OPTIONS,
    Specimen,
    as_text,
    capped,
    freshened,
    load_options,
    with_lower_efforts,
)

_ANSWER_TOKENS = 16
_USUAL_ROUNDS = 3  # The fewest that can tell a cost from noise.
_MAX_ROUNDS = 8
_OTHER_API = (FailureKind.PATH, FailureKind.REJECTED, FailureKind.MALFORMED)


@dataclass(slots=True)
class _Trial:
    place: int  # Among the examination's variants.
    specimen: Specimen
    body: Body
    dialect: Dialect
    output_tokens: int = _ANSWER_TOKENS
    cost_s: float = 0.0
    is_tried: bool = False

    @property
    def state(self) -> tuple[str, dict[str, str]]:
        """What it needs the server to have cached and loaded."""
        shares_text = self.specimen.new_segment or self.specimen.shared_chars
        return prompt_text(self.body) if shares_text else "", load_options(self.body)


def traits_of(body: Body) -> list[str]:
    return [*features_of(body), *([OPTIONS] if load_options(body) else [])]


def _without(body: Body, trait: str) -> Body:
    if trait == OPTIONS:
        return merged(body, {OPTIONS: dict.fromkeys(load_options(body))})
    return without_feature(body, trait)


def load_fields(specimens: list[Specimen]) -> Body:
    """The options of the commonest kind, as a request states them."""
    body = specimens[0].body if specimens else {}
    options = {name: body[OPTIONS][name] for name in load_options(body)}
    return {OPTIONS: options} if options else {}


def describe_sending(specimens: list[Specimen], host: str) -> str:
    traits = dict.fromkeys(trait for each in specimens for trait in traits_of(each.body))
    with_traits = f", with and without its {', '.join(traits)}" if traits else ""
    return (
        f"This sends the text of {len(specimens)} of your requests to {host}: up to about "
        f"{max(each.tokens for each in specimens):,} tokens, several times each{with_traits}, "
        "with the output capped."
    )


async def probe_own_requests(lab: Lab, specimens: list[Specimen]) -> None:
    trials = _Trials(lab)
    try:
        for kind, specimen in enumerate(specimens):
            await trials.add_kind(kind, specimen)
        await trials.run_rounds()
    finally:
        lab.may_have_unloaded = any(load_options(each.body) for each in specimens)


class _Trials:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._trials: list[_Trial] = []
        self._last: _Trial | None = None

    async def add_kind(self, kind: int, specimen: Specimen) -> None:
        """Send it whole, first to learn how the server takes it."""
        lab, spoken = self._lab, self._lab.detected.dialect
        cost_s = lab.cost_s(specimen.tokens)
        if kind and not lab.budget.affords(2 * cost_s, 2 * specimen.tokens):
            lab.warn(f"{specimen.share:.0%} of your requests were not tried: {OUT_OF_TIME}.")
            return
        lab.budget.require(cost_s, 2 * specimen.tokens)
        dialect = replace(spoken, api=specimen.api or api_of_body(specimen.body, spoken.api))
        whole = _Trial(len(lab.examination.variants), specimen, specimen.body, dialect)
        if not await self._settle(whole):
            return
        variant = Variant(kind, round(specimen.share, 3), options=load_options(whole.body))
        lab.examination.variants.append(variant)
        self._trials.append(whole)
        await self._measure(whole)
        for trait in traits_of(whole.body):
            body = _without(whole.body, trait)
            # A model that is told no effort takes its default, which may be a higher one.
            if trait == THINKING and (lower := with_lower_efforts(whole.body)) is not None:
                if (taken := await self._first_taken(whole, lower)) is None:
                    continue
                body = taken
            lost_segments = len(segments_of(whole.body)) - len(segments_of(body))
            shorter = replace(specimen, new_segment=max(specimen.new_segment - lost_segments, 0))
            place = len(lab.examination.variants)
            self._trials.append(
                replace(whole, place=place, specimen=shorter, body=body, is_tried=False)
            )
            lab.examination.variants.append(Variant(kind, variant.share, without=trait))

    async def _first_taken(self, whole: _Trial, bodies: list[Body]) -> Body | None:
        place = len(self._lab.examination.variants)
        for body in bodies:
            record, _ = await self._send(Step.WARM_UP, replace(whole, place=place, body=body))
            if record.ok:
                return body
        return None

    async def run_rounds(self) -> None:
        lab = self._lab
        for rounds in range(1, _MAX_ROUNDS + 1):
            for trial in random.sample(self._trials, len(self._trials)):
                tokens = trial.specimen.tokens
                if rounds <= 2:  # One sample of each would show nothing.
                    lab.budget.require(trial.cost_s, tokens)
                elif not lab.budget.affords(trial.cost_s, tokens):
                    return
                await self._measure(trial)
            own = read_own(lab.samples, lab.examination.variants)
            costs = [trait.cost for trait in own.traits] if own else []
            is_settled = all(cost.is_decided or cost.ms < MIN_GAIN_MS for cost in costs)
            if rounds >= _USUAL_ROUNDS and is_settled:
                return

    async def _settle(self, trial: _Trial) -> bool:
        """Change the request until the server takes it and shows a token. False if it won't."""
        lab, spoken = self._lab, self._lab.detected.dialect
        while True:
            record, sent = await self._send(Step.WARM_UP, trial)
            if record.ok:
                break
            assert record.failure
            if dialect := adapted(trial.dialect, sent, record.failure):
                for name in set(dialect.refused_fields) - set(trial.dialect.refused_fields):
                    lab.warn(f'The server refuses "{name}", so your request went without it.')
                    trial.body = merged(trial.body, {name: None})
                trial.dialect = dialect
            elif trial.dialect.api is not spoken.api and record.failure.kind in _OTHER_API:
                lab.warn(
                    f"The server does not take your request as {trial.dialect.api}, so only its "
                    "text was sent."
                )
                trial.body, trial.dialect = as_text(trial.body, spoken), spoken
                last = len(segments_of(trial.body)) - 1
                trial.specimen = replace(
                    trial.specimen, new_segment=min(trial.specimen.new_segment, last)
                )
            else:
                lab.warn(f"Your request could not be timed. {record.failure.message}")
                return False
        if record.ttfv_ms is None and (record.reasoning_events or record.reasoning_tokens):
            trial.output_tokens = THINKING_TOKENS
        elif record.ttfv_ms is None or self._is_held(record):
            # A stream that is held shows its true wait only on an answer of the true length.
            trial.output_tokens = min(
                max(lab.reference.output_tokens, _ANSWER_TOKENS), THINKING_TOKENS
            )
        return True

    def _is_held(self, record: Record) -> bool:
        """Any answer may be, or only one such as this, whose tool call is parsed whole."""
        lab = self._lab
        return came_at_once(record) or read_buffering(lab.samples, lab.reference).held.is_decided

    async def _measure(self, trial: _Trial) -> None:
        """First restore what a request in between displaced, and pay what only a first one pays."""
        if not trial.is_tried or self._last is None or self._last.state != trial.state:
            await self._send(Step.WARM_UP, trial)
        record, _ = await self._send(Step.OWN, trial)
        if record.failure and trial in self._trials:
            self._trials.remove(trial)
        await self._lab.recover_from([record])

    async def _send(self, step: Step, trial: _Trial) -> tuple[Record, Body]:
        lab = self._lab
        is_long = step is Step.OWN and trial.output_tokens > _ANSWER_TOKENS
        output_tokens = trial.output_tokens if is_long else _ANSWER_TOKENS
        fresh = freshened(trial.body, trial.specimen, lab.prompts.fresh_words())
        body = capped(fresh, trial.dialect, output_tokens)
        until = Until.FIRST_VISIBLE if (output_limit(body) or 0) > _ANSWER_TOKENS else Until.END
        record = await lab.send_body(
            step,
            trial.dialect,
            body,
            tokens=trial.specimen.tokens + output_tokens,
            group=trial.place,
            until=until,
        )
        if record.ok and record.ttft_ms is None and record.e2e_ms is None:
            raise ProbeStoppedError(OUT_OF_TIME)
        trial.cost_s = (record.e2e_ms or visible_wait_ms(record)) / 1000
        trial.is_tried, self._last = True, trial
        return record, body
