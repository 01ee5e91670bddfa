"""Which changes are worth a trial, and in what order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from ttft.apis.api import Api
from ttft.diagnose.causes import (
    context_truncated,
    long_prompt,
    reasoning,
    request_feature,
    unexplained,
)
from ttft.diagnose.change import Alteration, Arrangement, HalvedPrompts
from ttft.diagnose.finding import Finding
from ttft.diagnose.traffic.mend_offers import MOVES_TEXT
from ttft.mend.mender import Mender
from ttft.mend.names import Mend
from ttft.servers.launch import Demand, Knob
from ttft.servers.launches import LAUNCHES
from ttft.servers.remedy import Flags, Lever, RequestField, ThroughProxy, Variable
from ttft.servers.server import Server
from ttft.workload.script import Script, halved

_CHANGE_ANSWERS = {each.CAUSE.name for each in (reasoning, request_feature, context_truncated)}
_MEND_REASONS = {
    Mend.ORDER: "the tools come in another order on each turn",
    Mend.CHANGING_TEXT: "text changes early in the prompt",
    Mend.STEADY_OPTIONS: "num_ctx changes, which reloads the model",
    Mend.BREAKPOINTS: "the requests do not ask for caching",
    Mend.SIDE_REQUESTS: "side requests may evict the conversation",
}
_LEAST_WARMING_PAUSE_S = 0.5
_MENDED_REQUESTS = 24


@dataclass(frozen=True)
class Grounds:
    """All that is known before any trial."""

    server: Server
    api: Api
    model: str
    script: Script
    demand: Demand
    findings: Sequence[Finding]
    thinks: bool
    smaller_weights: str | None  # Another quantisation of the model, which the user has already.


class Candidates:
    def __init__(self, grounds: Grounds) -> None:
        self._grounds = grounds
        self._launch = LAUNCHES.get(grounds.server)
        # What is unexplained has remedies that would tell more, and none that would be quicker.
        findings = (each for each in grounds.findings if each.cause != unexplained.CAUSE.name)
        found = [each for finding in findings for each in self._of_finding(finding)]
        self._found = sorted(found, key=lambda each: -(each.predicted_ms or 0))
        self._mends = list(self._foreseen_mends())

    def remaining(self, arrangement: Arrangement) -> list[Alteration]:
        """The findings' remedies, largest first, then what is plainly amiss, then hunches.

        Warming comes after the server's own settings, which may leave nothing to warm. What
        changes the answers comes last, as it is only offered.
        """
        knobs = list(map(_of_knob, self._knobs(arrangement)))
        every = [*self._found, *self._mends, *knobs, *self._offers()]
        every.sort(key=lambda a: (a.changes_answers, a.is_hunch, Mend.SIDE_REQUESTS in a.edits))
        chosen: list[Alteration] = []
        made = [arrangement]
        for each in every:
            if (after := each.made_of(arrangement)) not in made and self._touches_requests(each):
                chosen.append(each)
                made.append(after)
        return chosen

    def _touches_requests(self, alteration: Alteration) -> bool:
        """Or is no request field."""
        fields = tuple(each for each in alteration.edits if isinstance(each, RequestField))
        bodies = (line.body for line in self._grounds.script.lines)
        return not fields or any(Arrangement(None, fields).applied_to(b) != b for b in bodies)

    def _of_finding(self, finding: Finding) -> Iterator[Alteration]:
        why = finding.summary[0].lower() + finding.summary[1:]
        is_thinking = finding.cause == reasoning.CAUSE.name
        variables = [e for e in finding.remedies if isinstance(e, Variable) and self._is_ours(e)]
        for remedy in finding.remedies:
            if isinstance(remedy, ThroughProxy):
                is_triable = Mend(remedy.mend) in _MEND_REASONS and self._grounds.script.is_own_text
                # Mends that need each other are among the foreseen ones, in the likelier order.
                if is_triable and not remedy.other_mends:
                    yield replace(self._mend(Mend(remedy.mend)), predicted_ms=remedy.gain_ms)
            elif isinstance(remedy, Flags | Variable | RequestField) and self._is_ours(remedy):
                # A finding's variables go together, where its flags and fields are alternatives.
                edits = variables if isinstance(remedy, Variable) else [remedy]
                yield Alteration(
                    tuple(map(_without_advice, edits)),
                    why,
                    finding.gain_ms,
                    is_about_cache=True,
                    changes_answers=finding.cause in _CHANGE_ANSWERS,
                    shows_in_thinking=is_thinking,
                )

    def _is_ours(self, remedy: Flags | Variable | RequestField) -> bool:
        """Not for a client or a gateway, and with no amount left for a person to fill in."""
        if isinstance(remedy, RequestField):
            return True
        values = remedy.add if isinstance(remedy, Flags) else (remedy.value,)
        return remedy.program == self._grounds.server.name and "N" not in values

    def _mend(self, mend: Mend) -> Alteration:
        return Alteration(
            (mend,),
            _MEND_REASONS[mend],
            is_about_cache=mend is not Mend.SIDE_REQUESTS,
            needs_pause_s=_LEAST_WARMING_PAUSE_S if mend is Mend.SIDE_REQUESTS else 0.0,
            notes=(MOVES_TEXT,) if mend is Mend.CHANGING_TEXT else (),
        )

    def _foreseen_mends(self) -> Iterator[Alteration]:
        """Those that would rewrite the requests, whether or not a finding asks for them."""
        grounds = self._grounds
        if not grounds.script.is_own_text:
            return
        lines, mender = grounds.script.lines, Mender(list(Mend))
        acting: set[Mend] = set()
        start = max(len(lines) - _MENDED_REQUESTS, 0) // 2
        for line in lines[start : start + _MENDED_REQUESTS]:
            api = line.api or grounds.api
            mended = mender.mend(api, line.body, grounds.model, None, grounds.server)
            acting.update(mended.steps if mended else ())
        is_warmable = grounds.demand.cores and not grounds.server.shares_in_flight
        if is_warmable and any(line.is_side for line in lines):
            acting.add(Mend.SIDE_REQUESTS)
        # Most templates put the instructions before the tools.
        order = (Mend.STEADY_OPTIONS, Mend.CHANGING_TEXT, Mend.ORDER, Mend.BREAKPOINTS)
        yield from (self._mend(each) for each in (*order, Mend.SIDE_REQUESTS) if each in acting)

    def _knobs(self, arrangement: Arrangement) -> Iterable[Knob]:
        grounds, launch = self._grounds, self._launch
        demand = replace(grounds.demand, body=arrangement.applied_to(grounds.demand.body))
        if demand.body.get("cache_prompt") is False:
            asked = RequestField("cache_prompt", None)
            yield Knob(asked, "the requests turn the cache off", is_about_cache=True)
        if launch and arrangement.command:
            yield from launch.knobs(arrangement.command, demand)
        if launch and grounds.api == grounds.server.own_api:
            yield from launch.request_knobs(demand)

    def _offers(self) -> Iterator[Alteration]:
        grounds = self._grounds
        if grounds.thinks:
            for remedy in grounds.server.remedies(Lever.THINKING_OFF, model=grounds.model):
                if isinstance(remedy, Flags | Variable | RequestField):
                    why = "the model thinks before it answers"
                    yield Alteration((remedy,), why, changes_answers=True, shows_in_thinking=True)
        if grounds.smaller_weights and self._launch and self._launch.weights_flag:
            smaller = Flags(
                grounds.server.name, (self._launch.weights_flag, grounds.smaller_weights)
            )
            yield Alteration((smaller,), "a smaller quantisation is at hand", changes_answers=True)
        is_long = any(each.cause == long_prompt.CAUSE.name for each in grounds.findings)
        if is_long and halved(grounds.script.typical.body) != grounds.script.typical.body:
            yield Alteration((HalvedPrompts(),), "the prompts are long", changes_answers=True)


def together(alterations: Sequence[Alteration]) -> Alteration:
    return Alteration(
        tuple(edit for each in alterations for edit in each.edits),
        "each may need the others",
        needs_pause_s=max(each.needs_pause_s for each in alterations),
        notes=tuple(note for each in alterations for note in each.notes),
    )


def _of_knob(knob: Knob) -> Alteration:
    return Alteration(
        (knob.remedy, *knob.along_with),
        knob.why,
        is_hunch=knob.is_hunch,
        is_about_cache=knob.is_about_cache,
        needs_pause_s=knob.needs_pause_s,
    )


def _without_advice(remedy: Flags | Variable | RequestField) -> Flags | Variable | RequestField:
    """A finding's note says what to try if this fails, which a trial makes needless."""
    return structs.replace(remedy, note="")
