"""Offering the proxy's mends for what a cause found, where the records say that they would work."""

import re

import numpy as np

from ttft.apis.anthropic import ANTHROPIC
from ttft.apis.known import APIS
from ttft.apis.ollama import OLLAMA
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.apis.segments import SYSTEM, TOOLS, USER
from ttft.diagnose.mended import mends_that_were_on
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.diagnose.traffic.books import Affected, Traffic
from ttft.mend.chat import EARLY_MESSAGES
from ttft.mend.names import Mend
from ttft.mend.steady_options import STEADIED_OPTION
from ttft.mend.stretches import MOST_MOVED_CHARS
from ttft.mend.warming import SETTLING_S
from ttft.record.edits import Edit
from ttft.record.fingerprints import CACHE_KEY
from ttft.record.table import Column, Mask, Table
from ttft.record.tool_digests import ToolEdit, edits_of
from ttft.servers.known import UNKNOWN, server_at
from ttft.servers.remedy import Remedy, ThroughProxy
from ttft.units import duration

_CURED_SHARE = 0.5  # Of the requests that a cause met. A mend that cures fewer is no remedy.
_SIDE_SIZE_SHARE = 0.5  # Of the prompt that it evicts. A larger lone request is someone's own.
_HOST = re.compile(r"[\w\[][\w.:\[\]-]*")  # A file's text goes into a command only if it is one.
_MESSAGE_NUMBER = re.compile(r"(?:messages|input|contents)\[(\d{1,9})\]")
_CHAT_APIS = [None, *(api.name for api in APIS if api.is_chat)]  # Older records name none.
MOVES_TEXT = "The model then reads the changing text late in the prompt."


def has_changing_system_too(met: Affected) -> bool:
    return _is_usual(met.table.flag("changed_system_too"))


def for_change(traffic: Traffic, met: Affected) -> list[Remedy]:
    """Where a prompt differs from the one before it."""
    table = met.table
    if _is_usual(is_shuffled := _is_only_shuffled(table)):
        if has_changing_system_too(met):
            return _offer(
                traffic, met, is_shuffled, Mend.ORDER, MOVES_TEXT, ally=Mend.CHANGING_TEXT
            )
        return _offer(traffic, met, is_shuffled, Mend.ORDER)
    note = f"{MOVES_TEXT} A change that is too large to move passes as it is."
    return _offer(traffic, met, _can_be_moved(table), Mend.CHANGING_TEXT, note)


def for_changed_option(traffic: Traffic, met: Affected) -> list[Remedy]:
    is_steadied = traffic.neighbours.changed_options.where(met.rows).among([STEADIED_OPTION])
    is_cured = is_steadied & met.table.labels("api").among([OLLAMA.name])
    return _offer(traffic, met, is_cured, Mend.STEADY_OPTIONS)


def for_no_breakpoint(traffic: Traffic, met: Affected) -> list[Remedy]:
    apis = [ANTHROPIC.name]
    model = met.table.labels("model").commonest() or ""
    if traffic.server.dialect(OPENAI_CHAT, model).takes_cache_control:
        apis.append(OPENAI_CHAT.name)
    return _offer(traffic, met, met.table.labels("api").among(apis), Mend.BREAKPOINTS)


def for_eviction(traffic: Traffic, met: Affected) -> list[Remedy]:
    """Two conversations that take turns would only evict each other's warming too."""
    table = traffic.table
    numbers, sizes = np.unique(table["conversation"], return_counts=True)
    is_lone = np.isin(table["conversation"], numbers[sizes == 1])
    before = np.maximum(np.flatnonzero(met.rows) - 1, 0)
    is_small = table["prompt_bytes"][before] < _SIDE_SIZE_SHARE * met.table["prompt_bytes"]
    is_aside = is_lone[before] & (is_small | table.flag("buffered")[before])
    return _offer_warming(traffic, met, is_aside & (met.table["turn"] > 1), Mend.SIDE_REQUESTS)


def for_dropped_thinking(traffic: Traffic, met: Affected) -> list[Remedy]:
    return _offer_warming(traffic, met, met.table.flag("extends"), Mend.WARM_AHEAD)


def upstream_of(table: Table) -> str | None:
    """The busiest host alone: another may be a fallback, which gets no credentials."""
    hosts = table.labels("host")
    if not ((host := hosts.commonest()) and _HOST.fullmatch(host)):
        return None
    own = table.where(hosts.among([host]))
    if server_at(host) or own.flag("tls_ms").any():
        return f"https://{host}"
    return f"http://{host}" if own.flag("connect_ms").any() else host


def _is_usual(rows: Mask) -> bool:
    return bool(rows.mean() >= _CURED_SHARE)


def _is_only_shuffled(table: Table) -> Mask:
    """A schema whose keys were shuffled has another digest, but the same size."""
    changes = table.labels("broke_tools")
    harmless = {ToolEdit.ORDER, ToolEdit.PARAMETERS}

    def is_shuffle(label: str | None) -> bool:
        return {edit for edit, _ in edits_of(label or "")} <= harmless

    is_reordered = table.labels("broke_how").among([Edit.REORDERED])
    return is_reordered & changes.among(filter(is_shuffle, changes.names))


def _can_be_moved(table: Table) -> Mask:
    """Only instructions move, and what a conversation's user sent early in it."""

    def is_early_text(place: str | None) -> bool:
        number = _MESSAGE_NUMBER.match(place or "")
        is_early = not number or int(number[1]) + 1 < EARLY_MESSAGES
        return is_early and place not in (None, TOOLS, CACHE_KEY)

    places, roles = table.labels("broke_at"), table.labels("broke_role")
    is_movable = roles.among([SYSTEM]) | (roles.among([USER, None]) & (table["turn"] > 1))
    new_share = 1 - table["shared_share"] - table["stranded_share"]
    return (
        is_movable
        & places.among(filter(is_early_text, places.names))
        & table.labels("broke_how").among([Edit.CHANGED])
        & table.labels("api").among(_CHAT_APIS)
        & (new_share < table["stranded_share"])
        & (new_share * table["prompt_bytes"] <= MOST_MOVED_CHARS)
    )


def _offer_warming(traffic: Traffic, met: Affected, is_cured: Mask, mend: Mend) -> list[Remedy]:
    """Warming can use only the time in which the server is idle, and a provider bills for it."""
    table = traffic.table
    if traffic.server.is_hosted or np.isnan(table.due_at).any():
        return []
    busy_until = np.append(np.inf, np.maximum.accumulate(table.ended_at)[:-1])
    pauses_ms = np.maximum(1000 * (table.due_at - busy_until), 0).astype(np.float32)
    note = "It warms the cache between turns."
    if (pause_ms := met.median_of(pauses_ms)) < met.usual_ms:
        note = (
            f"It warms the cache between turns, where these pause for {duration(pause_ms)}. "
            f"A longer pause saves up to {met.usual}."
        )
    is_behind_gateway = traffic.server.is_gateway or not table.labels("gateway").among([None]).all()
    if traffic.server is UNKNOWN or is_behind_gateway:
        note += " A server that may charge is warmed only with `--warm-paid`."
    usable_ms = np.maximum(pauses_ms - 1000 * SETTLING_S, 0)
    return _offer(traffic, met, is_cured, mend, note, np.minimum(met.costs_ms, usable_ms))


def _offer(
    traffic: Traffic,
    met: Affected,
    is_cured: Mask,
    mend: Mend,
    note: str = "",
    saved_ms: Column | None = None,
    ally: Mend | None = None,
) -> list[Remedy]:
    """`is_cured` has a value for each request that was met, and `saved_ms` one for all.

    The gain needs the `ally` too.
    """
    were_on = mends_that_were_on(traffic.table)
    if mend in were_on or not _is_usual(is_cured):
        return []
    gain_ms = float(np.median((met.costs_ms if saved_ms is None else saved_ms)[met.rows][is_cured]))
    if gain_ms < MIN_GAIN_MS:
        return []
    offer = ThroughProxy(
        mend=mend.value,
        upstream=upstream_of(traffic.table),
        other_mends=tuple(each.value for each in Mend if each in were_on or each is ally),
        gain_ms=round(gain_ms, 1),
        note=note,
    )
    return [offer]
