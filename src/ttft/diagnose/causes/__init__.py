"""One file for each cause: its evidence, its price and its remedies."""

from importlib import import_module

from ttft.diagnose.causes.cause import Cause

# Of two findings with the same gain, the earlier here comes first.
_MODULES = [
    "client",
    "model_reload",
    "cold_start",
    "context_truncated",
    "network",
    "connection",
    "gateway",
    "server_overhead",
    "request_feature",
    "buffering",
    "reasoning",
    "retries",
    "orchestration",
    "retrieval",
    "queueing",
    "head_of_line",
    "batch_wait",
    "contention",
    "no_prefix_cache",
    "cache_routing",
    "cache_eviction",
    "unstable_prefix",
    "long_prompt",
    "cpu_offload",
    "slow_prefill",
    "unexplained",
]
CAUSES: list[Cause] = [import_module(f"{__name__}.{name}").CAUSE for name in _MODULES]
