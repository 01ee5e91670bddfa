"""Whether the upstreams work now, which no figure over all recent requests can tell."""

import math

import numpy as np

from ttft.record.record import FailureKind
from ttft.record.table import Table
from ttft.render.blocks import Text, Tone
from ttft.render.proxy_state import ProxyState, UpstreamState
from ttft.units import counted, duration

_UP_FOR_S = 10.0  # After its last answer. The proxy may have no other way to know.
_IN_SECONDS_UNTIL_S = 120.0
_LONG_SILENCE_MS = 30_000
_SILENCE_RATIO = 2  # Times the longest recent wait, as a slow server is not a dead one.
_FAILURES_OF_ANY_KIND = 3  # Fewer in a row may be the requests' own fault.
_SERVERS_FAULTS = frozenset(
    {
        FailureKind.DNS,
        FailureKind.CONNECT,
        FailureKind.TLS,
        FailureKind.PROXY,
        FailureKind.OVERLOADED,
        FailureKind.SERVER_ERROR,
        FailureKind.MALFORMED,
        FailureKind.STREAM_ERROR,
        FailureKind.CUT,
    }
)


def outage_of(state: ProxyState, requests: Table) -> str | None:
    sentences = [
        f"{each.name} is down. {each.why_down}"
        for each in state.upstreams
        if each.why_down is not None
    ]
    if len(failed := _latest_failures(requests)):
        which = "request" if len(failed) == 1 else counted(len(failed), "request")
        message = "" if sentences else failed.labels("failure_message").tolist()[-1]
        sentences.append(f"The last {which} failed. {message or ''}".strip())
    elif waited_ms := _silence_ms(state, requests):
        sentences.append(f"No first token has come for {duration(waited_ms)}.")
    return " ".join(sentences) or None


def health_of(upstream: UpstreamState, requests: Table) -> Text:
    """`requests` are those that went to it."""
    if upstream.why_down is not None:
        return Text("down", Tone.BAD)
    if len(_latest_failures(requests)):
        return Text("failing", Tone.BAD)
    if upstream.unheard_s < _UP_FOR_S:
        return Text("up", Tone.GOOD)
    if math.isinf(upstream.unheard_s):
        return Text("no answer yet" if upstream.in_flight or len(requests) else "not tried yet")
    if upstream.unheard_s < _IN_SECONDS_UNTIL_S:
        return Text(f"answered {upstream.unheard_s:.0f} s ago")
    return Text(f"answered {upstream.unheard_s / 60:,.0f} min ago")


def _latest_failures(requests: Table) -> Table:
    """Those since the last answer, if they point at the upstream."""
    by_end = requests.where(np.argsort(requests.ended_at, kind="stable"))
    was_given_up = by_end.flag("hung_up") & np.isnan(by_end["ttft_ms"])
    answered = np.flatnonzero(by_end.ok & ~was_given_up)
    failed = by_end.where(np.arange(answered[-1] + 1 if len(answered) else 0, len(by_end)))
    if len(failed) >= _FAILURES_OF_ANY_KIND or _SERVERS_FAULTS & failed.failures().keys():
        return failed
    return failed.where(np.arange(0))


def _silence_ms(state: ProxyState, requests: Table) -> float | None:
    """How long a stream has waited while nothing else was answered, if that is out of the usual."""
    streams = [each for each in state.longest_waiting if each.is_stream]
    usual_ms = float(requests.known("ttft_ms").max(initial=0))
    if not streams or streams[0].waited_ms < max(_LONG_SILENCE_MS, _SILENCE_RATIO * usual_ms):
        return None
    return streams[0].waited_ms if streams[0].waited_ms / 1000 <= state.unanswered_s else None
