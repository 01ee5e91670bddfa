"""What a table's columns mean, going by their names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from ttft.errors import InputError
from ttft.inputs.scales import DAYS
from ttft.record.record import MARKS
from ttft.record.table import STAGE, TAG


class Kind(Enum):
    MOMENT = auto()
    DURATION = auto()
    COUNT = auto()
    FLAG = auto()
    TEXT = auto()


class Meaning(NamedTuple):
    name: str
    kind: Kind
    unit_ms: float | None = None  # Where the heading tells.
    is_day_first: bool | None = None  # Likewise, of dates.


# Files time different things by this name, so it only helps to tell another column's unit.
ENDED_AT = "ended_at"


# Our name, and others that files use. An ending such as _at, _ms or (s) is optional in all of them.
_ALIASES: dict[Kind, dict[str, str]] = {
    Kind.MOMENT: {
        **dict.fromkeys(MARKS, ""),
        "due_at": "timestamp time start started requeststart sent date datetime created",
        "first_token_received_at": "completionstart",
        ENDED_AT: "end finished",
    },
    Kind.DURATION: {
        "ttft_ms": "timetofirsttoken firsttokenlatency",
        "ttfv_ms": "timetofirstvisibletoken timetofirstoutputtoken",
        "e2e_ms": "latency e2elatency requestlatency totallatency",
        "itl_ms": "tpot intertokenlatency timeperoutputtoken",
        "queue_ms": "serverqueue queuetime queueing",
        "prefill_ms": "serverprefill prefilltime",
        "load_ms": "serverload",
        "tokenize_ms": "servertokenize",
        "decode_ms": "serverdecode",
        "network_ms": "transport",
        STAGE + "retrieval": "retrieval retrievaltime",
        **dict.fromkeys(("send_lag_ms", "dns_ms", "connect_ms", "tls_ms", "send_ms"), ""),
        **dict.fromkeys(("application_ms", "retry_ms", "held_ms", "paint_ms", "headers_ms"), ""),
    },
    Kind.COUNT: {
        "input_tokens": "prompttokens inputlength inputlen inputtoks inputtokencount",
        "output_tokens": "completiontokens outputlength outputlen outputtoks outputtokencount",
        "cached_tokens": "cachereadinputtokens cachedinputtokens cachedtokencount",
        "retrieved_tokens": "retrievedtokencount retrievedcontexttokens",
        "concurrency": "concurrent concurrentrequests concurrentusers numconcurrentrequests "
        "maxconcurrency concurrencylevel inflight inflightrequests users numusers virtualusers vus "
        "clients numclients parallel parallelism",
        **dict.fromkeys(("reasoning_tokens", "reasoning_events", "queue_depth", "retries"), ""),
    },
    Kind.FLAG: dict.fromkeys(("buffered", "cold", "warmup", "ttft_is_upper_bound"), ""),
    Kind.TEXT: {
        "id": "requestid traceid",
        "ok": "success succeeded",
        "status": "outcome requeststatus",
        "status_code": "httpstatus httpstatuscode httpcode responsecode responsestatus",
        "failure": "error errortype errorcode failed iserror",
        "error_message": "errormsg exception",
        "cache_hit": "cache cached iscached iscachehit cachemode cachestate cachestatus "
        "cacheresult prefixcache prefixcachehit promptcache promptcachehit kvcachehit",
        "model": "modelname modelid",
        "tools": "selectedtools tool toolsselected",
        "server_kind": "provider",
        **dict.fromkeys(("region", "request_type", "host", "step", "failure_message"), ""),
    },
}
_UNITS_MS = {
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1.0),
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1e3),
    **dict.fromkeys(("us", "micros", "microseconds"), 1e-3),
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), 1e-6),
}


def plain_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower().replace("µ", "u"))


def first_of(fields: Mapping[str, Any], names: Iterable[str]) -> Any:
    """The value under the first of several names that a file may use."""
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _meanings() -> dict[str, Meaning]:
    found: dict[str, Meaning] = {}
    for kind, names in _ALIASES.items():
        for name, aliases in names.items():
            for stem in (plain_name(re.sub("_(ms|at)$", "", name)), *aliases.split()):
                stems = [stem]
                if kind is Kind.MOMENT:
                    stems += [stem + ending for ending in ("at", "time", "ts")]
                if kind in (Kind.MOMENT, Kind.DURATION):
                    for each in stems:
                        found |= {each + u: Meaning(name, kind, ms) for u, ms in _UNITS_MS.items()}
                if kind is Kind.MOMENT:
                    for each in stems:
                        found[each + DAYS.ending] = Meaning(name, kind, DAYS.ms)
                        found[each + "dmy"] = Meaning(name, kind, is_day_first=True)
                        found[each + "mdy"] = Meaning(name, kind, is_day_first=False)
                found |= dict.fromkeys(stems, Meaning(name, kind))
    return found


_MEANINGS = _meanings()
OUR_NAMES = [name for names in _ALIASES.values() for name in names if not name.startswith(STAGE)]


def meaning_of(heading: str) -> Meaning | None:
    """A nested field such as `marks.prompt_ready_at` goes by its last part."""
    if heading.startswith(STAGE):
        return Meaning(heading, Kind.DURATION, 1.0)
    if heading.startswith((TAG, "tags.")):
        return Meaning(TAG + re.split("[:.]", heading, maxsplit=1)[1], Kind.TEXT)
    return _MEANINGS.get(plain_name(heading)) or _MEANINGS.get(
        plain_name(heading.rpartition(".")[2])
    )


def meanings_of(headings: Sequence[str], renames: Mapping[str, str]) -> dict[str, Meaning]:
    """By heading. Of two columns with one meaning, a renamed one holds, and then the first."""
    found: dict[str, Meaning] = {}
    plain = [plain_name(heading) for heading in headings]
    for ours, theirs in renames.items():
        if (meaning := meaning_of(ours)) is None:
            raise InputError(f"--column knows no {ours!r}. Choose from: {', '.join(OUR_NAMES)}.")
        if plain_name(theirs) in plain:
            found[headings[plain.index(plain_name(theirs))]] = meaning
    for heading in headings:
        meaning = meaning_of(heading)
        if meaning and heading not in found and all(m.name != meaning.name for m in found.values()):
            found[heading] = meaning
    return found


def tells_ttft(meanings: Mapping[str, Meaning]) -> bool:
    names = {meaning.name for meaning in meanings.values()}
    has_start = bool(names & {"due_at", *MARKS[: MARKS.index("inference_started_at")]})
    has_token = bool(names & {"first_token_received_at", "first_token_sent_at"})
    return "ttft_ms" in names or (has_start and has_token)
