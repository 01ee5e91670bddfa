"""This project's own server."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ttft.schedule.context import AGENT_CONTEXT_TOKENS, DEFAULT_CONTEXT_TOKENS
from ttft.schedule.policy import Policy
from ttft.servers.remedy import Advice, Flags, Lever
from ttft.servers.runtime import Device, Runtime, Setup
from ttft.servers.server import Levers, LeverUse, Server
from ttft.servers.thinking import less_thinking, template_switch

_NAME = "ttft serve"
_SHELF_BYTES = 1 << 30
_SHARES_OF_THE_ITL_LIMIT = (0.4, 0.7, 0.85, 3.0, 12.0)


def _levers(use: LeverUse) -> Levers:
    return {
        Lever.THINKING_OFF: less_thinking(use.model, template_switch(use.model)),
        Lever.SLOTS: [Flags(_NAME, add=("--slots", use.amount))],
        Lever.FASTER_PREFILL: [
            Advice(
                "Use a smaller model. If the machine has a GPU, use it with --gpu-layers; if not, "
                "see that --threads has every physical core."
            )
        ],
        Lever.CONTEXT: [Flags(_NAME, add=("--context", use.amount))],
        Lever.CACHE_CAPACITY: [
            Advice("Raise ttft serve's --cache-ram, or give it a --cache-dir to spill to.")
        ],
    }


def _defaults(device: Device) -> Setup:
    return Setup(
        policy=Policy.FIRST_TOKEN,
        slots=16,
        batch_tokens=None,
        kv_tokens=AGENT_CONTEXT_TOKENS if device.memory_gb else DEFAULT_CONTEXT_TOKENS,
        max_queue=128,
        shelf_tokens=int(_SHELF_BYTES / device.kv_bytes_per_token),
    )


def _variations(start: Setup, itl_limit_ms: float) -> Iterator[Setup]:
    policies = (Policy.FIRST_TOKEN, Policy.DECODE_FIRST, Policy.PREFILL_FIRST)
    steps_ms = [max(round(share * itl_limit_ms), 1) for share in _SHARES_OF_THE_ITL_LIMIT]
    for policy, step_ms in product(policies, [None, *steps_ms]):
        yield replace(start, policy=policy, itl_target_ms=step_ms, batch_tokens=None)


def _flags(setup: Setup) -> str:
    target = f" --itl-target {setup.itl_target_ms:g}" if setup.itl_target_ms else ""
    return f"--policy {setup.policy}{target} --slots {setup.slots}"


def _cluster_flags(setup: Setup) -> str:
    if setup.prefill_workers:
        pools = f"--prefill-workers {setup.prefill_workers} --decode-workers {setup.replicas}"
        return f"{pools} --ray ADDRESS"
    return f"--replicas {setup.replicas} --ray ADDRESS"


TTFT_SERVE = Server(
    name=_NAME,
    provider_name="ttft",
    owned_by="ttft",
    telltale_timing="tokenize_ms",
    takes_ignore_eos=True,
    health_page="/health",
    series={
        "waiting": "ttft_requests_waiting",
        "running": "ttft_requests_running",
        "cached_tokens": "ttft_cached_tokens_total",
        "prompt_tokens": "ttft_prompt_tokens_total",
    },
    histograms={
        "ttft": "ttft_time_to_first_token_seconds",
        "queue": "ttft_queue_seconds",
        "prefill": "ttft_prefill_seconds",
    },
    shares_in_flight=True,
    levers=_levers,
    runtime=Runtime(
        name="ttft",
        kernels="llama.cpp",  # On a GPU. A CPU is predicted from its profile.
        defaults=_defaults,
        variations=_variations,
        flags=_flags,
        commands=lambda setup: [f"ttft serve MODEL {_flags(setup)}"],
        cluster_flags=_cluster_flags,
        fills_memory=False,
    ),
)
