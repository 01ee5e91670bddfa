"""One request's way through the proxy: which attempts are made, and whose answer the client gets.

Until an attempt is chosen the client has been sent nothing, so another can take its place.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from ttft.errors import InputError
from ttft.proxy.asked import Asked, priority_of
from ttft.proxy.attempt import Attempt
from ttft.proxy.delivery import Delivery
from ttft.proxy.dispatch import Dispatch
from ttft.proxy.front import Front
from ttft.proxy.messages import Incoming, error_reply
from ttft.proxy.onward import OnwardRequest
from ttft.proxy.recording import Passage
from ttft.proxy.upstream import Upstream
from ttft.record.record import Failure, FailureKind
from ttft.schedule.replica import Ticket

_WORTH_ANOTHER_TRY = (408, 429, 500, 502, 503, 504, 529)
_MAX_REFUSALS = 3  # A request that every server refuses is not taken round them all.
_MAX_HELD_BYTES = 1 << 16
_MAX_HOLD_S = 30.0  # Without a deadline. Any longer, and clients would miss their keep-alives.
_AFTER_END_S = 1.0
_STALLED_CLIENT_S = 5.0


class Relay:
    def __init__(
        self, request: Incoming, front: Front, dispatch: Dispatch, keep: Callable[[Passage], None]
    ) -> None:
        self._front, self._dispatch, self._keep = front, dispatch, keep
        self._passage = Passage(request, dispatch.waiting)
        self._attempts = self._passage.attempts
        if request.api:
            self._passage.asked = self._passage.client_asked = Asked.of(request, request.api)
        self._onward = OnwardRequest(self._passage, dispatch)
        self._priority = 0
        self._queued: Ticket | None = None
        self._delivery: Delivery | None = None
        self._refusals: list[Attempt] = []  # The first is passed on if no other does better.
        self._late: Attempt | None = None  # To be dropped once its successor has been accepted.
        self._timer: asyncio.TimerHandle | None = None
        self._may_hold, self._is_over = True, False
        self._has_judged_silence = False

    @property
    def passage(self) -> Passage:
        return self._passage

    def start(self) -> None:
        self._onward.apply_mends()
        try:
            self._priority = priority_of(self._request)
        except InputError as error:
            return self._give_up(400, Failure(FailureKind.REJECTED, str(error), 400))
        if self._asked:
            self._dispatch.save_for_hedges()
        if not self._passage.is_held:
            self._try_next()
        self.on_room_to_send()

    def step_aside(self) -> bool:
        """Takes the request back, unless the client has had some of its answer."""
        if self._delivery is None:
            self._cancel()
        return self._delivery is None

    def resume(self) -> None:
        self._passage.is_held = False
        if self._attempts and self._asked:
            self._queued = self._new_ticket(self._asked, avoids_tried=False)
            self._dispatch.submit(self._queued, self)
        else:
            self._try_next()

    @property
    def _request(self) -> Incoming:
        return self._onward.request

    @property
    def _asked(self) -> Asked | None:
        return self._passage.asked

    # Choosing where to try.

    def _untried(self) -> tuple[list[Upstream], Upstream | None]:
        if self._attempts and not (self._request.is_kept and self._may_repeat()):
            return [], None
        tried, fallback = {each.upstream for each in self._attempts}, self._dispatch.fallback
        replicas = [each for each in self._dispatch.replicas if each not in tried]
        return replicas, fallback if self._asked and fallback not in tried else None

    def _may_repeat(self) -> bool:
        if self._asked:
            return len(self._refusals) < _MAX_REFUSALS
        return self._request.only_reads or not self._attempts[-1].sent_ns

    def _new_ticket(self, asked: Asked, avoids_tried: bool = True) -> Ticket:
        tried = frozenset(each.upstream.replica for each in self._attempts if avoids_tried)
        arrival_s = self._passage.arrived_ns / 1e9
        return Ticket(asked.outline, arrival_s, self._priority, asked.is_stream, tried)

    def _try_next(self) -> bool:
        replicas, fallback = self._untried()
        up = [each for each in replicas if each.replica.is_up]
        if fallback and not up:
            self._launch(fallback, None)
        elif replicas and self._asked and self._dispatch.has_choices:
            self._queued = self._new_ticket(self._asked)
            self._dispatch.submit(self._queued, self)
        elif replicas:  # Always the same one, as other routes may keep state there.
            self._launch((up or replicas)[0], None)
        return bool(replicas or fallback)

    def on_admitted(self, ticket: Ticket, upstream: Upstream) -> None:
        self._queued = None
        self._launch(upstream, ticket)

    def on_turned_away(self) -> None:
        self._queued = None
        message = f"The proxy's queue of {self._dispatch.settings.max_queue} requests is full."
        self._give_up(429, Failure(FailureKind.RATE_LIMIT, message, 429, 1))

    def _launch(
        self, upstream: Upstream, ticket: Ticket | None, needs_new_connection: bool = False
    ) -> None:
        self._attempts.append(attempt := self._onward.attempt_at(upstream, owner=self))
        asked, settings = self._asked, self._dispatch.settings
        attempt.ticket = ticket
        attempt.start(needs_new_connection)
        if asked and asked.is_stream and settings.deadline_ms:
            self._set_timer(settings.deadline_ms / 1000, partial(self._on_deadline, asked, attempt))
        elif asked and not self._dispatch.is_alone:
            self._set_timer(_MAX_HOLD_S, self._stop_holding)

    def _repeat(self, attempt: Attempt) -> None:
        """At the same upstream, which was not at fault. The new attempt inherits the ticket."""
        attempt.close()
        if attempt is self._late:
            self._late = None
        self._launch(attempt.upstream, attempt.ticket, needs_new_connection=attempt.was_stale)

    def _on_deadline(self, asked: Asked, late: Attempt) -> None:
        """The last upstream is always waited for: a late answer is better than none."""
        dispatch = self._dispatch
        replicas, fallback = self._untried()
        is_hedge = dispatch.settings.hedge_share > 0
        if late.is_closed or not self._request.is_kept:
            return None
        if is_hedge and (self._passage.is_hedged or not dispatch.can_hedge):
            return self._set_timer(_MAX_HOLD_S, self._stop_holding)
        ticket = self._new_ticket(asked, avoids_tried=not dispatch.is_alone)
        if (replicas or dispatch.is_alone) and (upstream := dispatch.place_at_once(ticket)):
            self._launch(upstream, ticket)
        elif fallback:
            self._launch(fallback, None)
        else:
            return self._set_timer(_MAX_HOLD_S, self._stop_holding)
        if is_hedge:
            dispatch.spend_hedge()
            self._passage.is_hedged = True
        else:
            self._drop_the_late()
            self._late = late

    def _drop_the_late(self) -> None:
        if self._late:
            self._close(self._late)
            self._late = None

    def _stop_holding(self) -> None:
        self._may_hold = False
        self._judge_silence()
        if len(live := self._live()) == 1:
            self.on_progress(live[0])

    def _set_timer(self, delay_s: float, action: Callable[[], None]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay_s, action)

    # Choosing the answer.

    def _live(self) -> list[Attempt]:
        return [a for a in self._attempts if not a.is_closed and a not in self._refusals]

    def on_progress(self, attempt: Attempt) -> None:
        if self._delivery:
            return self._deliver(self._delivery)
        if self._onward.withdraw_a_change(attempt) or attempt.was_stale:
            return self._repeat(attempt)
        self._read(attempt)
        held_bytes = sum(map(len, attempt.parts))
        if attempt in self._refusals:
            attempt.set_reading(held_bytes < _MAX_HELD_BYTES)
            return self._close(attempt) if attempt.is_over else None
        if self._has_failed(attempt):
            return self._on_failure(attempt)
        if attempt.status and attempt is not self._late and self._late:
            self._drop_the_late()
        if attempt.status and not (held_bytes < _MAX_HELD_BYTES and self._is_held(attempt)):
            self._choose(attempt)

    def _has_failed(self, attempt: Attempt) -> bool:
        """So that another upstream might do better."""
        if (tap := attempt.tap) is None:
            return attempt.failure is not None
        reading = tap.parser.reading
        if reading.token_times_ns or (reading.ended and not reading.error):
            return False
        is_second_best = attempt.upstream.is_fallback or len(self._live()) > 1
        is_refusal = attempt.status in _WORTH_ANOTHER_TRY or (tap.has_failed and is_second_best)
        is_cut = attempt.is_complete and tap.parser.event_count > 0 and not tap.parser.malformed
        return bool(attempt.failure or reading.error or is_refusal or is_cut)

    def _is_held(self, attempt: Attempt) -> bool:
        tap, kind = attempt.tap, attempt.named.get("content-type", "")
        if not (tap and tap.is_readable and ("event-stream" in kind or "ndjson" in kind)):
            return False
        if tap.parser.reading.token_times_ns or tap.parser.malformed or attempt.is_over:
            return False
        has_deadline = self._dispatch.settings.deadline_ms is not None
        return len(self._live()) > 1 or (self._may_hold and (has_deadline or any(self._untried())))

    def _on_failure(self, attempt: Attempt) -> None:
        if attempt.status:
            self._refusals.append(attempt)
        if attempt.is_over:
            self._close(attempt)
        if attempt is not self._late:
            self._late = None  # It is all that is left to wait for.
        if self._live() or self._queued or self._try_next():
            return
        if self._refusals:
            return self._choose(self._refusals[0])
        assert attempt.failure
        self._give_up(502, attempt.failure)

    def _choose(self, attempt: Attempt) -> None:
        self._cancel(but=attempt)
        if attempt not in self._refusals:
            self._judge_upstreams(attempt)
        self._onward.on_chosen(attempt)
        self._passage.chosen = attempt
        self._delivery = Delivery(attempt, self._request, self._front)
        if attempt.is_tunnel:
            self._front.tunnel = partial(self._tunnel, attempt)
        attempt.set_reading(not self._front.is_behind)
        self._deliver(self._delivery)

    def _judge_upstreams(self, chosen: Attempt) -> None:
        """Only an answer from elsewhere shows that the request itself was not at fault."""
        deadline_ms = self._dispatch.settings.deadline_ms or 0.0
        was_in_time = chosen.at_ns - chosen.started_ns < deadline_ms * 1e6
        for other in self._attempts[: self._attempts.index(chosen)]:
            # A 429 is a healthy server's answer.
            is_at_fault = other.status != 429 if other in self._refusals else was_in_time
            was_repeated = other.was_stale or other.upstream is chosen.upstream
            if (other.failure or is_at_fault) and not was_repeated:
                other.upstream.on_strike()
        chosen.upstream.readmit()

    def _judge_silence(self) -> None:
        """Once a request: when the client leaves, or when the proxy stops holding the answer."""
        if self._has_judged_silence:
            return
        self._has_judged_silence = True
        for attempt in self._live():
            if attempt.is_silent:
                self._dispatch.on_silence(attempt.upstream, attempt.started_ns / 1e9)

    def _deliver(self, delivery: Delivery) -> None:
        attempt = delivery.attempt
        if not self._is_over:
            delivery.pass_on()  # Before reading it, which the client need not wait for.
        self._read(attempt)
        attempt.parts.clear()
        attempt.tapped_parts = 0
        if attempt.is_over:
            self._close(attempt)
            if not self._is_over:
                self._end()
                delivery.end()
        else:
            delivery.try_shortcut()

    def _read(self, attempt: Attempt) -> None:
        if tap := attempt.tap:
            times_ns = tap.parser.reading.token_times_ns
            had_token = bool(times_ns)
            for part in attempt.parts[attempt.tapped_parts :]:
                tap.feed(part, attempt.at_ns)
            attempt.tapped_parts = len(attempt.parts)
            tap.is_complete, tap.end_ns = attempt.is_complete, attempt.at_ns
            if times_ns and not had_token:
                attempt.upstream.on_answer((times_ns[0] - attempt.started_ns) / 1e9)
                if attempt.ticket:
                    self._dispatch.on_first_token(attempt.ticket, times_ns[0] / 1e9)
            elif attempt.is_complete and not (
                times_ns or tap.has_failed or self._has_failed(attempt)
            ):
                attempt.upstream.on_answer((attempt.at_ns - attempt.started_ns) / 1e9)

    # The client's side.

    def on_request_data(self) -> None:
        for attempt in self._live():
            attempt.send_more()
        self.on_room_to_send()

    def on_room_to_send(self) -> None:
        if not self._is_over and (self._front.tunnel or not self._request.is_kept):
            is_arriving = bool(self._front.tunnel) or not self._request.is_complete
            self._front.hold_reading(is_arriving and not any(a.can_send for a in self._live()))

    def _tunnel(self, attempt: Attempt, data: bytes) -> None:
        attempt.send_raw(data)
        self.on_room_to_send()

    def on_client_pressure(self, is_behind: bool) -> None:
        if self._delivery:
            self._delivery.attempt.set_reading(not is_behind)
            if is_behind and self._delivery.attempt.ticket:
                self._set_timer(_STALLED_CLIENT_S, self._on_stalled_client)
            elif self._timer:
                self._timer.cancel()

    def _on_stalled_client(self) -> None:
        """A client may take its time, but not in a place that others are waiting for."""
        if self._is_over:
            return
        if self._dispatch.waiting:
            self._front.abort()
        else:
            self._set_timer(_STALLED_CLIENT_S, self._on_stalled_client)

    def on_hang_up(self) -> None:
        if self._delivery:
            self._delivery.leave_shortcut()
        self._judge_silence()
        chosen = self._passage.chosen
        # Clients leave at the API's own ending. The few bytes after it save the connection.
        is_ending = chosen and chosen.tap and chosen.tap.parser.reading.ended
        self._cancel(but=chosen if is_ending else None)
        if is_ending:
            self._set_timer(_AFTER_END_S, self._cancel)
        self._end()

    # Ending.

    def _give_up(self, status: int, failure: Failure) -> None:
        self._passage.failure = failure
        self._cancel()
        self._end()
        headers = [(b"retry-after", b"1")] if status == 429 else []
        self._front.reply(error_reply(status, f"ttft proxy: {failure.message}", *headers))

    def _cancel(self, but: Attempt | None = None) -> None:
        if self._timer:
            self._timer.cancel()
        if self._queued:
            self._dispatch.end(self._queued, False, None)
            self._queued = None
        for attempt in self._attempts:
            if attempt is not but:
                self._close(attempt)

    def _close(self, attempt: Attempt) -> None:
        if attempt.is_closed:
            return
        attempt.close()
        if (tap := attempt.tap) and attempt.ticket:
            reading, share = tap.parser.reading, None
            if reading.input_tokens and reading.cached_tokens is not None:
                share = min(reading.cached_tokens / reading.input_tokens, 1.0)
            was_answered = bool(reading.token_times_ns) or (tap.is_complete and not tap.has_failed)
            self._dispatch.end(attempt.ticket, was_answered, share)

    def _end(self) -> None:
        self._is_over = True
        self._keep(self._passage)
