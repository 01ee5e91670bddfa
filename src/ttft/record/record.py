"""The record of one request, which every measurement produces and every report reads."""

from enum import StrEnum

from msgspec import Struct, field

FORMAT_VERSION = 1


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

    # Durations. The first three are None on a reused connection.
    dns_ms: float | None = None
    connect_ms: float | None = None
    tls_ms: float | None = None
    send_ms: float | None = None
    token_gaps_ms: list[float] = []
    server: ServerTimings | None = None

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
    def handshake_ms(self) -> float:
        return (self.dns_ms or 0.0) + (self.connect_ms or 0.0) + (self.tls_ms or 0.0)

    @property
    def hidden_reasoning_tokens(self) -> int:
        """Thinking that the usage counts but the stream did not show."""
        return 0 if self.reasoning_events else self.reasoning_tokens or 0

    @property
    def itl_ms(self) -> float | None:
        """Mean time per token after the first. An event may hold several, so usage counts them."""
        if not self.token_gaps_ms or self.buffered:
            return None
        streamed_tokens = (self.output_tokens or 0) - self.hidden_reasoning_tokens
        return sum(self.token_gaps_ms) / max(streamed_tokens - 1, len(self.token_gaps_ms))
