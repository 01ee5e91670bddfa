"""From a request that has passed through to its record, and to wherever records are kept."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from ttft.apis.api import Api
from ttft.apis.fingerprinting import Fingerprinter
from ttft.apis.request import Body
from ttft.mend.showing import BeforeAndAfter, before_and_after
from ttft.mend.totals import MendTotals
from ttft.proxy.asked import Asked, storable
from ttft.proxy.attempt import Attempt
from ttft.proxy.held_prompts import HeldPrompts
from ttft.proxy.mending import Mends, Rewrite
from ttft.proxy.messages import Incoming
from ttft.proxy.metrics import Metrics
from ttft.proxy.recent import RecentLines
from ttft.proxy.side_calls import is_known_side_path, side_call_of
from ttft.proxy.spare_time import SpareTime, Steps
from ttft.proxy.unread import UnreadPosts
from ttft.record.record import Failure, Line, Record, SideCall
from ttft.record.scrubbing import keepable_body
from ttft.servers.describing import add_traits


@dataclass(slots=True, eq=False)
class Passage:
    request: Incoming
    queue_depth: int
    arrived_ns: int = field(default_factory=time.monotonic_ns)
    asked: Asked | None = None  # As it was last sent on.
    client_asked: Asked | None = None
    rewrite: Rewrite | None = None
    attempts: list[Attempt] = field(default_factory=list)
    chosen: Attempt | None = None
    failure: Failure | None = None  # If the proxy answered in the upstream's place.
    is_hedged: bool = False
    is_held: bool = False  # Behind another request, until its relay is told to resume.
    keeps_answer: bool = False

    def since_ms(self, at_ns: int) -> float:
        return max(at_ns - self.arrived_ns, 1000) // 1000 / 1000

    @property
    def has_token(self) -> bool:
        taps = (each.tap for each in self.attempts if each.tap)
        return any(tap.parser.reading.token_times_ns for tap in taps)


class Recorder:
    def __init__(
        self,
        write: Callable[[Line], None],
        metrics: Metrics,
        keeps_prompts: bool,
        loaded_model: str | None,
        held_prompts: HeldPrompts | None,
        mends: Mends | None,
    ) -> None:
        self.recent = RecentLines()
        self.spare_time = SpareTime()  # Records may wait here for a moment.
        self.held_prompts = held_prompts
        self.mends = mends
        self.mend_totals = MendTotals.empty()
        self.under_way: dict[Passage, None] = {}  # Model calls, the oldest first.
        self.on_request: Callable[[int], None] = lambda serial: None
        self.on_mended_end: Callable[[Passage, Record], None] = lambda passage, record: None
        self.requests = self.failed = self.second_tries = self.duplicated_tokens = 0
        self.unread = UnreadPosts()
        self.runner_options: Body = {}  # As clients last gave them for the model kept loaded.
        self._write, self._metrics, self._keeps_prompts = write, metrics, keeps_prompts
        self._loaded_model = loaded_model and loaded_model.removesuffix(":latest")
        self._fingerprinter = Fingerprinter()

    def expect(self, passage: Passage) -> None:
        if passage.asked:
            self.under_way[passage] = None

    def keep_side_call(self, call: SideCall) -> None:
        self._write(call)
        self.recent.add(msgspec.json.encode(call))
        self._metrics.count_side_call(call)
        self.mend_totals.warming.add(call)

    def keep(self, passage: Passage) -> None:
        self.under_way.pop(passage, None)
        request, asked = passage.request, passage.asked
        if not (asked and request.api):
            if side_call := _side_call_of(passage):
                self.keep_side_call(side_call)
            if request.method == b"POST" and not is_known_side_path(request.path):
                self.unread.add(request.path)
            return
        record = _record_of(passage, asked)
        if self.mends:
            if passage.rewrite:
                was_refused = asked is not passage.rewrite.asked
                self.mends.settle(passage.rewrite, record, was_refused)
            self.on_mended_end(passage, record)
            record.mends_on = self.mends.names
            self.mend_totals.add(record)
        self.requests += 1
        self.failed += not record.ok or record.is_abandoned
        self.second_tries += len(passage.attempts) > 1
        self.duplicated_tokens += record.duplicated_tokens or 0
        self.spare_time.add(self._store(record, passage, request.api, asked))
        if asked.model and asked.model.removesuffix(":latest") == self._loaded_model:
            options = asked.body.get("options")
            self.runner_options = options if isinstance(options, dict) else {}

    def _store(self, record: Record, passage: Passage, api: Api, asked: Asked) -> Steps:
        """All that takes longer with a longer prompt."""
        headers, segments = passage.request.text_headers, asked.segments
        yield
        record.fingerprints = yield from self._fingerprinter.in_steps(segments)
        add_traits(record, api, asked.body, headers, self._fingerprinter, segments)
        yield
        upstreams_tried = len({each.upstream for each in passage.attempts})
        self._metrics.count(record, upstreams_tried, passage.is_hedged)
        serial = self.recent.add(msgspec.json.encode(record))
        yield
        if self.held_prompts:
            sides = _mended_sides(passage)
            yield from self.held_prompts.hold_in_steps(serial, segments, headers, sides)
            self.held_prompts.drop_before(self.recent.oldest_serial)
        self.on_request(serial)
        if self._keeps_prompts:
            record.body = keepable_body((passage.client_asked or asked).body)
        self._write(record)


def _mended_sides(passage: Passage) -> BeforeAndAfter | None:
    rewrite, own = passage.rewrite, passage.client_asked
    if not (rewrite and own and rewrite.mended.is_rewritten and passage.asked is rewrite.asked):
        return None
    return before_and_after(own.body, rewrite.mended.body, own.segments, rewrite.asked.segments)


def _side_call_of(passage: Passage) -> SideCall | None:
    last = passage.chosen or next(reversed(passage.attempts), None)
    was_taken = last and (last.status or last.sent_ns) and last.status < 400
    if not (last and was_taken and (named := side_call_of(passage.request))):
        return None
    kind, model = named
    e2e_ms = passage.since_ms(time.monotonic_ns())
    return SideCall(
        due_at=round(time.time() - e2e_ms / 1000, 6),
        e2e_ms=e2e_ms,
        kind=kind,
        host=last.upstream.name,
        model=model,
    )


def _record_of(passage: Passage, asked: Asked) -> Record:
    since_ms = passage.since_ms
    elapsed_ms = since_ms(time.monotonic_ns())
    given_id = passage.request.named.get(b"x-request-id", b"").decode(errors="replace")
    record = Record(
        id=storable(given_id) or os.urandom(8).hex(),
        due_at=round(time.time() - elapsed_ms / 1000, 6),
        model=asked.model,
        queue_depth=passage.queue_depth,
    )
    attempts = passage.attempts
    if (last := passage.chosen or (attempts[-1] if attempts else None)) and last.tap:
        last.tap.fill(record, since_ms, keeps_gaps=True)
        if not last.upstream.server:
            last.upstream.recognise(last.tap.server_kind(last.upstream.name))
        record.host = last.upstream.name
        record.server_kind = last.upstream.kind
        record.admission_ms = since_ms(attempts[0].started_ns)
        record.retries = len(attempts) - 1
        if last is not attempts[0]:
            record.retry_ms = round(since_ms(last.started_ns) - record.admission_ms, 3)
        if last.handshake:
            rounded = (ms and round(ms, 3) for ms in last.handshake)
            record.dns_ms, record.connect_ms, record.tls_ms = rounded
        if last.sent_ns:
            sending_ms = (last.sent_ns - last.started_ns) / 1e6 - record.handshake_ms
            record.send_ms = round(max(sending_ms, 0), 3)
    record.failure = passage.failure or record.failure
    record.hung_up = record.ok and (record.hung_up or last is None)
    if record.hung_up:
        record.waited_ms = elapsed_ms
    if record.input_tokens is None:
        record.planned_input_tokens = asked.estimated_tokens or None
    # An upstream that refused the request charged nothing for it.
    paid = sum(a is not last and bool(a.sent_ns) and a.status < 400 for a in attempts)
    record.duplicated_tokens = (
        paid * (record.input_tokens or record.planned_input_tokens or 0) or None
    )
    return record
