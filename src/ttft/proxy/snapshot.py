"""What the proxy is doing at this moment, as plain values that another process can draw."""

import copy
import time

from ttft.proxy.dispatch import Dispatch
from ttft.proxy.recording import Passage, Recorder
from ttft.proxy.upstream import Upstream
from ttft.render.proxy_state import ProxyState, UpstreamState, WaitingRequest

_SHOWN_WAITING = 5


def state_of(dispatch: Dispatch, recorder: Recorder, url: str) -> ProxyState:
    without_token = [each for each in recorder.under_way if not each.has_token]
    return ProxyState(
        url=url,
        upstreams=[_upstream_state(each, without_token) for each in dispatch.upstreams],
        requests=recorder.requests,
        unanswered_s=time.monotonic() - max(each.answered_s for each in dispatch.upstreams),
        queued=dispatch.waiting,
        under_way=len(recorder.under_way),
        without_token=len(without_token),
        longest_waiting=list(map(_waiting_request, without_token[:_SHOWN_WAITING])),
        second_tries=recorder.second_tries,
        duplicated_tokens=recorder.duplicated_tokens,
        unread_notice=recorder.unread.notice(),
        # Another thread sends the state on, while requests are still being counted.
        mend_totals=copy.deepcopy(recorder.mend_totals) if recorder.mends else None,
    )


def _upstream_state(upstream: Upstream, without_token: list[Passage]) -> UpstreamState:
    now_s = time.monotonic()
    attempts = (attempt for each in without_token for attempt in each.attempts)
    return UpstreamState(
        name=upstream.name,
        kind=upstream.kind,
        is_fallback=upstream.is_fallback,
        why_down=None if upstream.replica.is_up else upstream.why_down,
        unheard_s=now_s - upstream.heard_s,
        in_flight=upstream.in_flight,
        prefilling=sum(each.upstream is upstream and not each.is_closed for each in attempts),
    )


def _waiting_request(passage: Passage) -> WaitingRequest:
    assert passage.asked
    tried = [each.upstream.name for each in passage.attempts if not each.is_closed]
    return WaitingRequest(
        waited_ms=passage.since_ms(time.monotonic_ns()),
        model=passage.asked.model,
        tokens=round(passage.asked.outline.tokens),
        upstream=tried[-1] if tried else None,
        is_stream=passage.asked.is_stream,
    )
