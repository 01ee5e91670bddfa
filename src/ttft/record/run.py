"""What a file of records says about the run that made them."""

from enum import IntEnum, StrEnum

from msgspec import Struct
from msgspec.structs import replace

from ttft.record.record import Line, Record, SideCall

# What a run that searched for the highest rate says it swept.
SEARCHED = "rate search"
UNRECOGNISED = "unrecognised server"


class ServerFacts(Struct, omit_defaults=True):
    """What a server says of itself."""

    kind: str = UNRECOGNISED  # The name of one in `ttft.servers`.
    version: str | None = None
    server_header: str | None = None
    context_tokens: int | None = None
    slots: int | None = None
    was_loaded: bool | None = None
    gpu_share: float | None = None
    unloads_after_s: float | None = None
    stays_loaded: bool | None = None  # It is set never to unload the model.
    model_context_tokens: int | None = None  # The most that the model was trained for.
    architecture: str | None = None  # The model's, by GGUF's name for it.


class Reference(Struct, frozen=True):
    """The workload on which the doctor prices its findings."""

    input_tokens: int = 2000
    shared_tokens: int = 1500
    output_tokens: int = 200
    concurrency: int = 1
    target_ms: float = 300.0

    @property
    def unshared_tokens(self) -> int:
        return self.input_tokens - self.shared_tokens

    def within(self, limit_tokens: int | None) -> "Reference":
        """The same shape, shrunk if need be to the longest prompt that a server takes whole."""
        if limit_tokens is None or limit_tokens >= self.input_tokens:
            return self
        shared_tokens = self.shared_tokens * limit_tokens // self.input_tokens
        return replace(self, input_tokens=limit_tokens, shared_tokens=shared_tokens)


class Probe(StrEnum):
    COLD_START = "cold start"
    CONNECTION = "connection"
    ANSWER = "long answer"
    PROMPT_LENGTH = "prompt length"
    OWN_REQUESTS = "your requests"
    CACHE = "prefix cache"
    HOP = "next hop"
    CONCURRENCY = "concurrency"
    INTERFERENCE = "interference"


class Step(StrEnum):
    """The part that a request plays in a probe, as its record's `step` names it."""

    FIRST = "first"
    FLOOR = "floor"
    FRESH_CONNECTION = "fresh-connection"
    NO_SYSTEM_PROMPT = "no-system-prompt"
    ANSWER = "answer"
    ANSWER_UNCOMPRESSED = "answer-uncompressed"
    LADDER = "ladder"
    CACHE_PRIME = "cache-prime"
    CACHE_REPEAT = "cache-repeat"
    DEEP_ANSWER = "deep-answer"
    CACHE_NEXT_TURN = "cache-next-turn"
    CACHE_BURST = "cache-burst"
    CACHE_EARLY_CHANGE = "cache-early-change"
    DECODE_BURST = "decode-burst"
    PREFILL_BURST = "prefill-burst"
    LONG_AHEAD = "long-ahead"
    SHORT_BEHIND = "short-behind"
    RUNNING_STREAM = "running-stream"
    LONG_INTO_STREAM = "long-into-stream"
    WARM_UP = "warm-up"  # Sent only for the state that it leaves the server in.
    OWN = "own"  # Its group is its place among the examination's variants.
    # Sent to both hops. The group is a `Side`.
    HOP_TINY = "hop-tiny"
    HOP_LONG = "hop-long"
    HOP_ANSWER = "hop-answer"
    HOP_REPEAT = "hop-repeat"


class Side(IntEnum):
    FRONT = 0
    BEHIND = 1


class Detour(Struct):
    """A name's first addresses failed, before one answered."""

    failed: list[str]
    answered: str
    lost_ms: float


class Variant(Struct, omit_defaults=True):
    """One of the user's own requests, whole or with one trait removed. It holds no text."""

    kind: int  # Requests of one kind have the same traits.
    share: float  # Of the user's requests, those of this kind.
    without: str | None = None
    options: dict[str, str] = {}  # Those that the model is loaded with.


class NextHop(Struct, omit_defaults=True):
    """The server behind the one examined."""

    url: str
    model: str
    server: ServerFacts
    connect_ms: float | None = None


class Alternative(Struct, omit_defaults=True):
    """Another model or device, with its prefill as a share of the present one's, or as a time."""

    text: str
    share: float | None = None
    prefill_ms: float | None = None


class Examination(Struct, omit_defaults=True):
    """What the doctor learnt that belongs to no single request."""

    reference: Reference
    round_trips_ms: list[float] = []
    prompt_limit_tokens: int | None = None
    # Why a probe ran short, or not at all.
    cut_short: dict[Probe, str] = {}
    alternatives: list[Alternative] = []  # If the user named the hardware.
    detour: Detour | None = None
    # Requests that the server's metrics showed, at times when none was ours.
    others_in_flight: list[float] = []
    # A tiny prompt's mean time in the queue and in prefill, by the server's metrics.
    engine_ms: float | None = None
    variants: list[Variant] = []
    is_own_reference: bool = False  # No flag gave the reference other lengths than the user's.
    next_hop: NextHop | None = None


class ReplicaMetrics(Struct, omit_defaults=True):
    """What one server's Prometheus page showed during a step."""

    url: str
    mean_waiting: float | None = None
    max_waiting: float | None = None
    mean_running: float | None = None
    mean_queue_ms: float | None = None
    cache_hit_share: float | None = None
    requests: float | None = None
    mean_ttft_ms: float | None = None
    mean_prefill_ms: float | None = None
    mean_prompt_tokens: float | None = None
    prefill_tokens_per_s: float | None = None
    server: str = UNRECOGNISED


class ClientHealth(Struct):
    """How hard the load tester itself was working. Of several workers, the worst."""

    cpu_share: float = 0.0
    loop_lag_p99_ms: float = 0.0


class WorkerInfo(Struct, omit_defaults=True):
    """One sender of a step's load. Only one on a cluster has a region and an address."""

    name: str
    region: str | None = None
    address: str | None = None
    round_trip_ms: float | None = None  # Its quickest TCP handshake with the endpoint.
    clock_offset_ms: float = 0.0  # Its time of day less ours, already taken off each `due_at`.
    lost: str | None = None  # Why.

    @property
    def title(self) -> str:
        return f"{self.name} on {self.address}" if self.address else self.name


class LoadStep(Struct, omit_defaults=True):
    """One level of load. Its records carry its label as their `step`."""

    label: str
    value: float | None = None  # Of whatever the run sweeps.
    client: ClientHealth | None = None
    replicas: list[ReplicaMetrics] = []
    workers: list[WorkerInfo] = []


class RunInfo(Line, tag="run", kw_only=True):
    """Written first, and again whenever it changes: of the lines with one id, the last holds."""

    id: str
    started_at: float  # Unix seconds
    url: str
    api: str | None = None
    model: str | None = None
    server: ServerFacts
    workload: dict[str, str] = {}
    examination: Examination | None = None
    swept: str | None = None
    steps: list[LoadStep] = []
    slo: str | None = None
    interleaved_with: str | None = None  # The id of the other run.
    is_complete: bool = False
    warnings: list[str] = []


class Run(Struct):
    """A file of records, in memory."""

    info: RunInfo | None
    records: list[Record]
    warnings: list[str] = []
    painted_ms: dict[str, float] = {}  # By record id.
    side_calls: list[SideCall] = []
