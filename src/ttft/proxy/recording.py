"""From a request that has passed through to its record, and to wherever records are kept."""

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from ttft.apis.fingerprinting import Fingerprinter
from ttft.apis.request import Body
from ttft.proxy.asked import Asked, storable
from ttft.proxy.attempt import Attempt
from ttft.proxy.messages import Incoming
from ttft.proxy.metrics import Metrics
from ttft.proxy.side_calls import is_known_side_path, side_call_of
from ttft.proxy.unread import UnreadPosts
from ttft.record.record import Failure, Line, Record, SideCall
from ttft.record.scrubbing import keepable_body
from ttft.servers.describing import describe

RECENT_RECORDS = 2000
_MAX_RECENT_BYTES = 1 << 25  # A long answer's gaps make a long record.


@dataclass(slots=True)
class Passage:
    request: Incoming
    queue_depth: int
    arrived_ns: int = field(default_factory=time.monotonic_ns)
    asked: Asked | None = None
    attempts: list[Attempt] = field(default_factory=list)
    chosen: Attempt | None = None
    failure: Failure | None = None  # If the proxy answered in the upstream's place.
    is_hedged: bool = False

    def since_ms(self, at_ns: int) -> float:
        return max(at_ns - self.arrived_ns, 1000) // 1000 / 1000


class Recorder:
    def __init__(
        self,
        write: Callable[[Line], None],
        metrics: Metrics,
        keeps_prompts: bool,
        loaded_model: str | None,
    ) -> None:
        self.recent: deque[bytes] = deque()
        self._recent_bytes = 0
        self.requests = self.failed = self.second_tries = self.duplicated_tokens = 0
        self.unread = UnreadPosts()
        self.runner_options: Body = {}  # As clients last gave them for the model kept loaded.
        self._write, self._metrics, self._keeps_prompts = write, metrics, keeps_prompts
        self._loaded_model = loaded_model and loaded_model.removesuffix(":latest")
        self._fingerprinter = Fingerprinter()

    def keep(self, passage: Passage) -> None:
        request, asked = passage.request, passage.asked
        if not (asked and request.api):
            if side_call := _side_call_of(passage):
                self._write(side_call)
            if request.method == b"POST" and not is_known_side_path(request.path):
                self.unread.add(request.path)
            return
        record = _record_of(passage, asked)
        headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in request.named.items()
        }
        describe(record, request.api, asked.body, headers, self._fingerprinter, asked.segments)
        self.requests += 1
        self.failed += not record.ok or record.is_abandoned
        self.second_tries += len(passage.attempts) > 1
        self.duplicated_tokens += record.duplicated_tokens or 0
        upstreams_tried = len({each.upstream for each in passage.attempts})
        self._metrics.count(record, upstreams_tried, passage.is_hedged)
        self._remember(msgspec.json.encode(record))
        if self._keeps_prompts:
            record.body = keepable_body(asked.body)
        self._write(record)
        if asked.model and asked.model.removesuffix(":latest") == self._loaded_model:
            options = asked.body.get("options")
            self.runner_options = options if isinstance(options, dict) else {}

    def _remember(self, line: bytes) -> None:
        self.recent.append(line)
        self._recent_bytes += len(line)
        while len(self.recent) > RECENT_RECORDS or self._recent_bytes > _MAX_RECENT_BYTES:
            self._recent_bytes -= len(self.recent.popleft())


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
        record.planned_input_tokens = round(asked.outline.tokens) or None
    # An upstream that refused the request charged nothing for it.
    paid = sum(a is not last and bool(a.sent_ns) and a.status < 400 for a in attempts)
    record.duplicated_tokens = (
        paid * (record.input_tokens or record.planned_input_tokens or 0) or None
    )
    return record
