"""The proxy's live report, without a proxy."""

from ttft.diagnose.turns.recent import RecentTurns
from ttft.render.proxy import examined, proxy_report
from ttft.render.proxy_state import ProxyState


def recent_turns(records):
    recent = RecentTurns()
    for record in records:
        recent.add(record)
    return recent


def live_report(records, upstreams, **now):
    state = ProxyState("http://127.0.0.1:8100", upstreams, len(records), **now)
    return proxy_report(state, examined(recent_turns(records)))
