"""Why a request's tokens were computed again: its prompt changed, or the cache lost them."""

import re

from ttft.diagnose.causes import (
    cache_eviction,
    cache_routing,
    cold_start,
    context_truncated,
    model_reload,
    no_prefix_cache,
    unexplained,
    unstable_prefix,
)
from ttft.diagnose.places import describe_place
from ttft.diagnose.traffic.misses import Miss
from ttft.diagnose.turns.booked import Booked
from ttft.diagnose.turns.reason import Reason, described
from ttft.diagnose.turns.requests import ListedRequest
from ttft.diagnose.turns.tokens import EDIT_BYTES
from ttft.record.edits import Edit
from ttft.record.fingerprints import CACHE_KEY
from ttft.record.tool_digests import UNNAMED, ToolEdit, edits_of
from ttft.units import counted, duration

_NAMED_TOOLS = 3
_MESSAGE_NUMBER = re.compile(r"(?:messages|input|contents)\[(\d+)\]")
_TOOL_WORDS = {
    ToolEdit.DESCRIPTION: "the description of {}",
    ToolEdit.PARAMETERS: "the parameters of {}",
    ToolEdit.ADDED: "{} added",
    ToolEdit.REMOVED: "{} removed",
    ToolEdit.ORDER: "their order",
}
_UNCACHED = {
    Miss.TURNED_OFF: "the request turned the cache off",
    Miss.NO_CACHE: "the prompt's start had not changed, but the server cached none of it",
    Miss.NO_REWIND: "it does not extend a cached prompt, and this model can't wind back",
    Miss.THINKING_DROPPED: "not cached, most likely as the template drops old thinking",
    Miss.NO_BREAKPOINT: "the request sets no cache breakpoint",
    Miss.UNDER_MINIMUM: "too short for this provider to cache",
}


def why_changed(request: ListedRequest) -> Reason:
    why = _change(request)
    if request.changed_system_too:
        why = f"the system prompt changed, and {why}"
    return Reason(unstable_prefix.CAUSE.name, why, where=request.broke_at)


def _change(request: ListedRequest) -> str:
    place, edit = request.broke_at or "", request.broke_how
    if place == CACHE_KEY:
        return f"{CACHE_KEY} changed"
    if request.broke_tools:
        return _tool_changes(request.broke_tools)
    if place == "tools" or (request.earlier and request.earlier.has_tools > request.has_tools):
        return "the tools came in another order" if edit == Edit.REORDERED else "tools changed"
    if edit == Edit.MOVED:
        return "text moved from the previous question to this one"
    number = _MESSAGE_NUMBER.match(place)
    is_opening = not number or number[1] == "0"
    if is_opening and (request.broke_role == "system" or place.startswith(("system", "instr"))):
        return "the system prompt changed"
    if edit == Edit.DROPPED:
        if request.earlier and request.earlier.prompt_bytes - request.old_bytes <= EDIT_BYTES:
            return f"text was taken out of an earlier message ({place})"
        return f"old messages were dropped, from {place} on" if number else "old text was dropped"
    if edit == Edit.REWRITTEN:
        return f"{describe_place(place, request.broke_role)} was rewritten"
    return (
        f"{describe_place(place, request.broke_role)} changed"
        if number
        else "the prompt changed near its start"
    )


def _tool_changes(label: str) -> str:
    edits = edits_of(label)
    if [edit for edit, _ in edits] == [ToolEdit.ORDER]:
        return "the tools came in another order"
    changes = []
    for kind, words in _TOOL_WORDS.items():
        if names := [name for edit, name in edits if edit is kind]:
            is_named = len(names) <= _NAMED_TOOLS and UNNAMED not in names
            named = ", ".join(f"`{name}`" for name in names)
            changes.append(words.format(named if is_named else counted(len(names), "tool")))
    return f"tools changed: {', '.join(changes)}"


def why_loaded(booked: Booked) -> Reason:
    if option := booked.changed_options:
        why = f"the model was loaded again, as {option} changed"
        return Reason(model_reload.CAUSE.name, why, where=option)
    if model := booked.other_model:
        why = f"the model was loaded again, after a call to {model}"
        return Reason(model_reload.CAUSE.name, why, where=model)
    return Reason(cold_start.CAUSE.name, "the model had to be loaded")


def why_lost(request: ListedRequest, booked: Booked, between: list[ListedRequest]) -> Reason:
    """`between` holds the others that its server took up since its prefix was last sent."""
    miss = booked.miss
    if miss is Miss.LOADED or booked.load_ms:
        return why_loaded(booked)
    if miss is Miss.TRUNCATED or booked.was_cut:
        return why_cut(request)
    if miss is Miss.NO_CACHE and between:
        why = f"the server's cache is off, or it was {_evicted_by(request, between)}"
        return Reason(no_prefix_cache.CAUSE.name, why)
    if miss in _UNCACHED:
        return Reason(no_prefix_cache.CAUSE.name, _UNCACHED[miss])
    if miss is Miss.ELSEWHERE:
        why = "its prefix was cached on another host"
        host = request.earlier.host if request.earlier else None
        return Reason(cache_routing.CAUSE.name, why, where=host)
    if miss is Miss.EXPIRED:
        why = f"the cache expired, {duration(1000 * request.shared_age_s)} after its last use"
        return Reason(cache_eviction.CAUSE.name, why)
    if miss is Miss.SCATTERED:
        why = "missed the cache where like requests hit it, as on another replica"
        return Reason(cache_routing.CAUSE.name, why)
    if between and (miss is Miss.EVICTED or not booked.is_shared):
        why = _evicted_by(request, between)
        return Reason(cache_eviction.CAUSE.name, why, evicted_by=between[0].turn.id)
    why = "the prompt's start had not changed, and nothing shows why the cache lost it"
    return Reason(unexplained.CAUSE.name, why)


def why_cut(request: ListedRequest) -> Reason:
    why = f"the server cut the prompt to {request.tokens:,.0f} tokens, and gave no error"
    return Reason(context_truncated.CAUSE.name, why)


def _evicted_by(request: ListedRequest, between: list[ListedRequest]) -> str:
    first = between[0]
    before_ms = 1000 * (request.due_at - first.due_at)
    when = f"{duration(before_ms)} before" if before_ms > 0 else "that overtook it"
    more = f", and {len(between) - 1:,} more" if between[1:] else ""
    return f"evicted by {described(first, request)} {when}{more}"
