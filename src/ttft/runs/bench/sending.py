"""What a run is to send and how, and the checks made before any of it goes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ttft.errors import InputError
from ttft.net.endpoint import Endpoint
from ttft.net.open_files import raise_open_file_limit
from ttft.runs.bench.workers import Hire
from ttft.runs.observer import Observer
from ttft.workload.load import Load
from ttft.workload.text import TokenScale

_CONSENT_TOKENS = 1_000_000  # Off loopback, where tokens may cost money.


@dataclass(frozen=True, slots=True)
class LoadPlan:
    load: Load
    description: dict[str, str] = field(default_factory=dict)  # Of the load, for its reports.
    warmup: int = 2
    workers: int = 1
    hire: Hire | None = None  # Finds workers on other machines.
    is_verbatim: bool = False
    calibration: tuple[list[str], TokenScale] | None = None
    metrics_urls: Sequence[str] = ()
    has_consent: bool = False  # To more than a million tokens off loopback.
    stop_after_tokens: int | None = None


def clear_to_send(
    plan: LoadPlan,
    endpoints: Sequence[Endpoint],
    loads: Sequence[Load],
    observer: Observer,
    is_open_ended: bool = False,
) -> LoadPlan:
    """Say what is about to be sent, and refuse what lacks consent or can't be held open.

    If the size can't be known beforehand, the plan that is returned stops where consent would end.
    """
    _check_streams(plan, max(load.most_users for load in loads), len(endpoints))
    guarded = 0 if plan.has_consent else sum(not endpoint.is_loopback for endpoint in endpoints)
    estimates = [load.estimate() for load in loads]
    if is_open_ended or any(requests is None for requests, _ in estimates):
        cap_tokens = _CONSENT_TOKENS // guarded if guarded else plan.stop_after_tokens
        limit = f", and stopping at {cap_tokens:,}" if cap_tokens else ""
        observer.on_notice(
            f"Sending about {estimates[0][1]:,.0f} tokens a request, in and out, "
            f"for as long as the run lasts{limit}."
        )
        return replace(plan, stop_after_tokens=cap_tokens)
    requests = sum(requests or 0 for requests, _ in estimates)
    tokens = sum((requests or 0) * each for requests, each in estimates)
    to_each = " to each" if len(endpoints) > 1 else ""
    if tokens * guarded > _CONSENT_TOKENS:
        raise InputError(
            f"This would send about {tokens:,.0f} tokens{to_each}, off loopback. "
            "Add --yes to go ahead."
        )
    observer.on_notice(
        f"Sending about {tokens:,.0f} tokens, in and out, in {requests:,} requests{to_each}."
    )
    return plan


def _check_streams(plan: LoadPlan, users: int, endpoints: int) -> None:
    streams = math.ceil(users / plan.workers) * endpoints
    most = raise_open_file_limit()
    if most is not None and streams > most and not plan.hire:
        raise InputError(
            f"The limit on open files lets a process hold {max(most, 0):,} streams, "
            f"not {streams:,}. Raise `ulimit -n`, or add --workers."
        )
