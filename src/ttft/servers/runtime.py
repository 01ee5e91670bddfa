"""What the calculator, the simulator and the tuner need to know of a server that runs models."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from ttft.schedule.policy import Policy, Routing

_UNKNOWN_KV_TOKENS = 1 << 18
_BATCH_TOKENS = (128, 256, 512, 1024, 2048, 8192)
_FEW_SLOTS = 32
_DESKTOP_BATCH_TOKENS = (32, 64, 128, 512, 2048)
_DESKTOP_SLOTS = (1, 2, 4, 8, 16)


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    """How a simulated server is set up."""

    policy: Policy
    slots: int
    batch_tokens: int | None  # In a step. None: steps are bounded by time, as `ttft serve`'s are.
    kv_tokens: int = _UNKNOWN_KV_TOKENS
    chunk_tokens: int | None = None  # Of one prompt, in a step.
    itl_target_ms: float | None = None
    max_queue: int | None = None
    is_static: bool = False
    has_prefix_cache: bool = True
    shares_running: bool = True  # Otherwise only what has finished can be reused.
    shelf_tokens: int = 0  # Of prefixes kept outside the KV cache.
    replicas: int = 1  # With prefill workers, these only decode.
    prefill_workers: int = 0
    routing: Routing = Routing.FIRST_TOKEN
    transfer_token_ms: float = 0.0

    @property
    def workers(self) -> int:
        return self.replicas + self.prefill_workers


class Device(NamedTuple):
    """What a server's defaults may depend on."""

    name: str
    memory_gb: float  # 0 if unknown.
    kv_bytes_per_token: float


@dataclass(frozen=True, kw_only=True)
class Runtime:
    name: str  # As --engine takes it.
    kernels: str  # The family whose fitted constants apply.
    defaults: Callable[[Device], Setup]
    # What is worth trying, given a start and the limit on the gap between tokens in ms.
    variations: Callable[[Setup, float], Iterable[Setup]]
    flags: Callable[[Setup], str]
    # To start one replica. MODEL stands for the user's own name or path.
    commands: Callable[[Setup], list[str]]
    parallel_flag: str | None = None  # It takes the number of devices.
    # For a server that runs its own replicas and pools, so that it needs no proxy.
    cluster_flags: Callable[[Setup], str] | None = None
    fills_memory: bool = True  # With KV cache. Otherwise it takes no more than its default.

    @property
    def runs_gguf(self) -> bool:
        return self.kernels == "llama.cpp"


def datacentre_variations(
    start: Setup, more: Callable[[Setup], Iterable[Setup]] = lambda plain: ()
) -> Iterator[Setup]:
    """Each size of step: as it is, with few slots, and with whatever `more` makes of it."""
    for tokens in _BATCH_TOKENS:
        plain = replace(
            start, batch_tokens=tokens, chunk_tokens=None, slots=min(start.slots, tokens)
        )
        yield plain
        yield replace(plain, slots=min(plain.slots, _FEW_SLOTS))
        yield from more(plain)


def desktop_variations(start: Setup, itl_limit_ms: float) -> Iterator[Setup]:
    for slots, tokens in product(_DESKTOP_SLOTS, _DESKTOP_BATCH_TOKENS):
        yield replace(start, slots=slots, batch_tokens=tokens)
