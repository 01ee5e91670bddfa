"""Something early in the prompt changes, so all that follows it is computed again."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes import long_prompt
from ttft.diagnose.causes.cause import Cause
from ttft.diagnose.finding import Claim
from ttft.diagnose.fleet import Fleet
from ttft.diagnose.places import describe_place, name_place
from ttft.diagnose.prompts.changes import Why
from ttft.diagnose.prompts.replay import Fault, Replay
from ttft.diagnose.traffic import mend_offers
from ttft.diagnose.traffic.books import Affected, Traffic
from ttft.record.edits import Edit
from ttft.record.table import Table
from ttft.servers.clients import client_named
from ttft.servers.remedy import Advice, in_words

KEEP_STABLE = Advice(
    "Put timestamps, ids and retrieved text at the end of the prompt, after the text that repeats."
)
_HOLD_STILL = (
    "If you write the prompt, keep that part the same, or move what changes into the last message."
)
_PRUNE_RARELY = (
    "Prune or summarise less often and in larger steps, or turn the client's pruning off: until "
    "the context is full, old text that is cached costs far less than a rewrite."
)
_KEEP_IN_PLACE = (
    "Put text that comes with every question in the system prompt, or leave it in the message "
    "that first had it."
)
_ONE_PLACE_SHARE = 0.8
_MOVE = "Move it into the last message"
# Each new tenant or conversation misses once, and that is no fault.
_FAULTS = {
    Why.TIMESTAMP: Fault(
        "A timestamp changes early in the prompt and defeats the cache",
        f"{_MOVE}, or give only the date.",
        least_share=0.02,
    ),
    Why.RANDOM_ID: Fault(
        "An id changes early in the prompt and defeats the cache",
        f"{_MOVE}, or into the request's metadata.",
        least_share=0.02,
        least_requests=2,
    ),
    Why.USER_NAME: Fault(
        "A user's name comes before text that all users share, so they can't share its cache",
        "Put what is particular to a user after the shared instructions.",
        least_share=0.01,
        least_requests=2,
    ),
    Why.VALUE: Fault(
        "A value changes early in the prompt and defeats the cache",
        f"{_MOVE}.",
        least_share=0.3,
        least_requests=2,
    ),
    Why.TOOL_ORDER: Fault("The same tools come in a changing order", "Sort the tools by name."),
    Why.KEY_ORDER: Fault(
        "The same JSON comes with its keys in a changing order", "Serialise it with sorted keys."
    ),
    Why.TOOL_SET: Fault(
        "The set of tools changes, and tools come first in a prompt",
        "Send one set throughout, or a few fixed ones, and steer with tool_choice.",
        least_share=0.3,
        least_requests=2,
    ),
    Why.EVIDENCE_FIRST: Fault(
        "Retrieved or other changing text comes early in the prompt and defeats the cache",
        "Put instructions and history first, and the evidence in the last message.",
        least_share=0.3,
        least_requests=2,
    ),
    Why.SLIDING: Fault(
        "The oldest turn is dropped at every turn, so the history never matches the cache",
        long_prompt.FOLD_HISTORY,
        least_share=0.05,
        least_requests=2,
    ),
    Why.REWRITTEN: Fault(
        "History or its summary is rewritten at every turn",
        long_prompt.FOLD_HISTORY,
        least_share=0.05,
        least_requests=2,
    ),
}
_RESULTS_REWRITTEN = Fault("Old tool results are rewritten", _PRUNE_RARELY, 0.02, least_requests=2)


def _why(edit: str | None, place: str) -> Why:
    if edit == Edit.REORDERED:
        return Why.TOOL_ORDER
    if edit == Edit.DROPPED:
        return Why.SLIDING
    if edit == Edit.MOVED:
        return Why.EVIDENCE_FIRST
    if edit == Edit.REWRITTEN:
        return Why.REWRITTEN
    return Why.TOOL_SET if place == "tools" else Why.VALUE


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    """One claim for each kind of change, wherever in the prompts it falls."""
    costs_ms = traffic.gathered(lambda at: at.prompts.stranded * at.prompts.token_ms)
    edits, places = traffic.table.labels("broke_how"), traffic.table.labels("broke_at")
    is_tools = places.among(["tools"])
    met = traffic.affected_by(np.where(is_tools, 0, costs_ms))
    if met and _comes_and_goes(met.table):
        yield _claim(traffic, met, Edit.CHANGED)
        costs_ms = np.where(is_tools, costs_ms, 0)
    for edit in filter(None, edits.names):
        for rows in (is_tools, ~is_tools):
            if met := traffic.affected_by(np.where(edits.among([edit]) & rows, costs_ms, 0)):
                yield _claim(traffic, met, edit)
    if traffic.idle_cache_tokens:
        yield Claim(traffic.describe_idle_cache(), [KEEP_STABLE], needs=long_prompt.CAUSE.name)


def _comes_and_goes(broken: Table) -> bool:
    """A message that is there at times looks dropped, rewritten and changed by turns."""
    places, edits = broken.labels("broke_at"), broken.labels("broke_how")
    is_one_place = places.among([places.commonest()]).mean() >= _ONE_PLACE_SHARE
    return bool(is_one_place and edits.among([edits.commonest()]).mean() < _ONE_PLACE_SHARE)


def _as_subject(name: str, place: str) -> str:
    """A bare path keeps its spelling, so it can't open a sentence."""
    return f"The value of {name}" if name == place else name[0].upper() + name[1:]


def _claim(traffic: Traffic, met: Affected, edit: str) -> Claim:
    place = met.table.labels("broke_at").commonest() or ""
    is_there = met.table.labels("broke_at").among([place])
    role = met.table.labels("broke_role").where(is_there).commonest()
    why, is_result = _why(edit, place), met.table.labels("broke_role").commonest() == "result"
    what, advice = {
        Why.TOOL_ORDER: ("The order of the tools changes", _FAULTS[Why.TOOL_ORDER].advice),
        Why.TOOL_SET: ("The tools change", _FAULTS[Why.TOOL_SET].advice),
        Why.SLIDING: ("The oldest turns are dropped", long_prompt.FOLD_HISTORY),
        Why.REWRITTEN: (
            f"Old {'tool results' if is_result else 'turns'} are rewritten",
            _PRUNE_RARELY,
        ),
        Why.EVIDENCE_FIRST: ("The same passages move to the last message", _KEEP_IN_PLACE),
        Why.VALUE: (f"{_as_subject(describe_place(place, role), place)} changes", _HOLD_STILL),
    }[why]
    tokens = met.median_of(traffic.gathered(lambda at: at.prompts.stranded))
    bound = "" if traffic.busiest.prompts.is_priced else "at most "
    text = (
        f"{what} in {met.who.lower()}, so the server reads about {tokens:,.0f} tokens again "
        f"that it had already seen. That typically takes {bound}{met.usual}."
    )
    if mend_offers.has_changing_system_too(met):
        text += " The system prompt changes too, so the gain needs both to stay the same."
    switches = traffic.client.prefix_remedies(place) if traffic.client else []
    if why is Why.VALUE:
        what = f"{_as_subject(name_place(place, role), place)} keeps changing"
    summary = f"{what}, so the cache misses"
    remedies = [*switches, Advice(advice), *mend_offers.for_change(traffic, met)]
    return met.claim(text, remedies, why=why, where=place, summary=summary)


def _in_metrics(fleet: Fleet) -> Iterator[Claim]:
    if fleet.misses_cache and fleet.usual.hit_share and fleet.usual.replicas == 1:
        yield Claim(fleet.describe_cache(), [KEEP_STABLE])


def _in_prompts(replay: Replay) -> Iterator[Claim]:
    faults = _FAULTS
    if (rewrites := replay.faults.get(Why.REWRITTEN)) and rewrites.is_in_results:
        faults = _FAULTS | {Why.REWRITTEN: _RESULTS_REWRITTEN}
    client = client_named(max(replay.clients, key=replay.clients.__getitem__, default=None))
    for claim in replay.claims(faults):
        if client and (switches := client.prefix_remedies(claim.where or "")):
            general = Advice(f"If you write the prompt yourself: {in_words(claim.remedies)}")
            claim.remedies = [*switches, general]
        yield claim


CAUSE = Cause(
    "unstable-prefix",
    in_traffic=_in_traffic,
    in_metrics=_in_metrics,
    in_prompts=_in_prompts,
    is_waste=True,
    summary="The start of the prompt keeps changing and defeats the cache",
)
