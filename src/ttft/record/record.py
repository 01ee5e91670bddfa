"""The record of one request, which every measurement produces and every report reads."""

import re
from enum import StrEnum
from functools import lru_cache
from typing import Any

from msgspec import Struct, field

FORMAT_VERSION = 1
MAX_LINE_CHARS = 1 << 24
DIGEST_CHARS = 8
# Speculative decoding yields a few tokens a step. So many at once were held back.
CLUMP_TOKENS = 8
_TOGETHER_MS = 0.5
# For Prometheus histograms of a record's times.
LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 1, 2, 4, 8, 15, 30, 60, 120)


class Line(Struct, tag_field="type", kw_only=True, omit_defaults=True):
    """One line of a records file. Each carries the version, so that files can be concatenated."""

    # A factory, because a plain default would be left out of the file.
    version: int = field(default_factory=lambda: FORMAT_VERSION)


class FailureKind(StrEnum):
    DNS = "dns"
    CONNECT = "connect"
    TLS = "tls"
    PROXY = "proxy"
    AUTH = "auth"
    MODEL = "model"
    PATH = "path"
    RATE_LIMIT = "rate-limit"
    OVERLOADED = "overloaded"
    TOO_LONG = "prompt-too-long"
    REJECTED = "rejected"
    SERVER_ERROR = "server-error"
    NOT_STREAMING = "not-streaming"
    MALFORMED = "malformed"
    STREAM_ERROR = "stream-error"
    CUT = "cut"
    FIRST_TOKEN_TIMEOUT = "first-token-timeout"
    STALL = "stall"
    CLIENT_LIMIT = "client-limit"
    ABANDONED = "abandoned"  # The client hung up before any visible token.
    ERROR = "error"  # In an application, or of a kind that another tool did not tell.


class Failure(Struct, omit_defaults=True, gc=False):
    kind: FailureKind
    message: str
    status: int | None = None
    retry_after_s: float | None = None


class ServerTimings(Struct, omit_defaults=True, gc=False):
    """Durations that the server reported about this request."""

    load_ms: float | None = None
    tokenize_ms: float | None = None
    queue_ms: float | None = None
    prefill_ms: float | None = None
    decode_ms: float | None = None
    total_ms: float | None = None
    before_headers_ms: float | None = None
    transfer_ms: float | None = None  # Of the KV state to a decode worker, after the first token.


class Marks(Struct, omit_defaults=True, gc=False):
    """Unix seconds, in the order in which they happen."""

    request_received_at: float | None = None
    retrieval_started_at: float | None = None
    retrieval_completed_at: float | None = None
    prompt_ready_at: float | None = None
    inference_queued_at: float | None = None
    inference_started_at: float | None = None
    first_token_sent_at: float | None = None
    first_token_received_at: float | None = None
    response_completed_at: float | None = None


MARKS = Marks.__struct_fields__


class Stage(Struct, omit_defaults=True, gc=False):
    """A named part of an application's work. One inside another is named `outer/inner`."""

    name: str
    start_ms: float
    end_ms: float
    charged_ms: float = 0.0  # Its time on the critical path, without that of stages inside it.
    # Of that, what would remain without it, as work of the other kind ran beside it.
    shadowed_ms: float = 0.0


class Fingerprint(Struct, array_like=True, gc=False):
    """One part of a prompt, as keyed digests of its pieces, which are of about one length."""

    where: str
    size_bytes: int
    digests: str
    role: str = ""  # tools, system, user, assistant or result. Older records don't tell.


class Traits(Struct, omit_defaults=True, gc=False):
    """What a request was, with none of its text."""

    api: str | None = None
    client: str | None = None
    gateway: str | None = None
    features: list[str] = []  # Such as tools, schema, images or thinking.
    options: dict[str, str] = {}  # Those whose change makes a server reload its model.
    attempt: int | None = None  # Earlier tries at this call, by the client's own header.
    gateway_retries: int | None = None  # The gateway's own, inside `gateway_ms`.
    marks_cache: bool = False  # It sets a cache breakpoint.
    cache_scope: str | None = None  # A digest of whatever keeps its cache apart from others'.
    tool_digests: str | None = None  # `name:description:parameters` for each tool, as digests.


class Mending(Struct, omit_defaults=True, gc=False):
    """What one mend did for a request."""

    name: str
    spared_tokens: int


@lru_cache(1024)
def is_retrieval(stage_name: str) -> bool:
    return bool(re.search(r"(?i)retriev|search|rerank|embed|vector|bm25", stage_name))


class Paint(Line, tag="paint", kw_only=True):
    """A front end's report. It has a line of its own, as it may reach another process."""

    id: str
    ms: float  # From sending the request to showing its first token, by the front end's clock.


WARMING = "warming"  # The kind of side call that a mend sends.


class SideCall(Line, tag="side", kw_only=True):
    """A call that has no first token, such as for embeddings, but that occupies the server."""

    due_at: float
    e2e_ms: float
    kind: str
    host: str | None = None
    model: str | None = None
    # Of the proxy's own warming requests, as far as the server told.
    input_tokens: int | None = None
    cached_tokens: int | None = None
    was_cancelled: bool = False

    @property
    def computed_tokens(self) -> int:
        return max((self.input_tokens or 0) - (self.cached_tokens or 0), 0)


class Record(Line, tag="request", kw_only=True, gc=False):
    """Unknown is None, never 0. `docs/records.md` defines each field."""

    id: str
    due_at: float  # Unix seconds
    model: str | None = None
    failure: Failure | None = None

    # Instants, counted from when the request was due.
    send_lag_ms: float | None = None
    headers_ms: float | None = None
    ttft_ms: float | None = None
    ttfv_ms: float | None = None
    e2e_ms: float | None = None
    waited_ms: float | None = None  # Until the client hung up.
    last_token_ms: float | None = None  # If it did so midway.

    # Durations. The first three are None on a reused connection.
    dns_ms: float | None = None
    connect_ms: float | None = None
    tls_ms: float | None = None
    send_ms: float | None = None
    token_gaps_ms: list[float] = []
    mean_gap_ms: float | None = None  # In place of the gaps.
    tokens_with_first: int | None = None  # That arrived together with the first, if several did.
    server: ServerTimings | None = None
    gateway_ms: float | None = None  # What a gateway says that it added.

    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    reasoning_events: int = 0
    queue_depth: int | None = None  # Requests waiting when this one arrived.

    buffered: bool = False
    compressed: bool = False
    cold: bool = False
    ttft_is_upper_bound: bool = False
    hung_up: bool = False
    simulated: bool = False

    # An application's own part.
    marks: Marks | None = None
    stages: list[Stage] = []
    application_ms: float | None = None  # Before the model call, and in no stage.
    retries: int = 0
    retry_ms: float | None = None
    network_ms: float | None = None
    held_ms: float | None = None  # From getting the first visible token to passing it on.

    # A proxy's own part.
    admission_ms: float | None = None  # In its queue.
    duplicated_tokens: int | None = None  # Also sent to upstreams whose answers were not used.
    mends: list[Mending] = []
    mends_on: str | None = None  # All that were chosen, with commas between them.

    traits: Traits | None = None
    fingerprints: list[Fingerprint] = []

    host: str | None = None
    server_kind: str | None = None
    region: str | None = None
    request_type: str | None = None
    tools: list[str] = []
    retrieved_tokens: int | None = None
    tags: dict[str, str] = {}
    trace_parent: str | None = None
    body: dict[str, Any] | None = None  # Only if prompts are kept.

    # What the sender intended.
    warmup: bool = False
    step: str | None = None
    group: int | None = None
    planned_input_tokens: int | None = None
    planned_cached_tokens: int | None = None
    planned_output_tokens: int | None = None

    @property
    def ok(self) -> bool:
        return self.failure is None

    @property
    def is_abandoned(self) -> bool:
        """The client left before any token, or while the model was still thinking."""
        saw_nothing = self.ttft_ms is None or (self.reasoning_events > 0 and self.ttfv_ms is None)
        return self.ok and self.hung_up and saw_nothing

    @property
    def outcome(self) -> str:
        """As a metric's label."""
        if self.failure:
            return self.failure.kind.value
        return "hung-up" if self.hung_up else "ok"

    @property
    def least_ttft_ms(self) -> float | None:
        """For a histogram, in which a wait that was given up counts as long as it lasted."""
        return self.waited_ms if self.ttft_ms is None else self.ttft_ms

    @property
    def silence_ms(self) -> float | None:
        """From the last token until the client hung up."""
        last_ms = self.last_token_ms
        if last_ms is None and self.ttft_ms is not None and self.token_gaps_ms:
            last_ms = self.ttft_ms + sum(self.token_gaps_ms)
        if last_ms is None or self.waited_ms is None:
            return None
        return max(self.waited_ms - last_ms, 0.0)

    @property
    def handshake_ms(self) -> float:
        return (self.dns_ms or 0.0) + (self.connect_ms or 0.0) + (self.tls_ms or 0.0)

    @property
    def hidden_reasoning_tokens(self) -> int:
        """Thinking that the usage counts but the stream did not show."""
        return 0 if self.reasoning_events else self.reasoning_tokens or 0

    def first_clump(self) -> tuple[float, float | None] | None:
        """The tokens that came with the first, if many did, and the mean gap of the others."""
        gaps_ms = self.token_gaps_ms
        if not gaps_ms and self.mean_gap_ms is not None and not self.tokens_with_first:
            return None
        tokens = max((self.output_tokens or 0) - self.hidden_reasoning_tokens, len(gaps_ms) + 1)
        events = 1 + next((n for n, ms in enumerate(gaps_ms) if ms > _TOGETHER_MS), len(gaps_ms))
        together = self.tokens_with_first or events * tokens / (len(gaps_ms) + 1)
        if together < CLUMP_TOKENS or self.ttft_ms is None:
            return None
        if not (gaps_ms or self.tokens_with_first or self.headers_ms):  # Another tool's figures.
            return None
        span_ms = sum(gaps_ms) or (self.mean_gap_ms or 0) * (tokens - 1)
        return together, span_ms / (tokens - together) if tokens >= together + 1 else None

    @property
    def itl_ms(self) -> float | None:
        """Mean time per token after the first. An event may hold several, so usage counts them."""
        if self.buffered:
            return None
        if not self.token_gaps_ms:
            return self.mean_gap_ms
        streamed_tokens = (self.output_tokens or 0) - self.hidden_reasoning_tokens
        return sum(self.token_gaps_ms) / max(streamed_tokens - 1, len(self.token_gaps_ms))
