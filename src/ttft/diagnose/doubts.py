"""Doubting a load run out loud: what was seen, its likely cause, and what to try."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.figures import Figures, showed_nothing
from ttft.diagnose.thresholds import is_cache_hit
from ttft.record.percentiles import PERCENTILES, Series, samples_needed
from ttft.record.run import ClientHealth
from ttft.record.table import Table
from ttft.units import counted, duration

_LAG_MS = 5.0
_BUSY_CPU_SHARE = 0.9
_IMPLAUSIBLE_TOKENS_PER_S = 150_000  # Three times what an H100 does for a model of 8B.
_CLIENT_REMEDY = "Add --workers, give ttft a core of its own, or lower the load."


def doubts(table: Table, figures: Figures, clients: list[ClientHealth]) -> list[str]:
    done = table.where(table.ok)
    found = list(_failures(table, figures))
    if len(done):
        found += filter(
            None,
            [
                client_limit(done, clients),
                *_sample(done, figures),
                *_workload(done),
                warm_cache_doubt(done),
            ],
        )
    return found


def describe_untimed(count: int, requests: int) -> str:
    """For the opening of a verdict."""
    return f"The times leave out {counted(count, 'request')} with no first token, of {requests:,}."


def _failures(table: Table, figures: Figures) -> Iterator[str]:
    for kind, count in figures.failures.items():
        yield (
            f"{count:,} of {counted(len(table), 'request')} failed ({kind}). "
            f"{table.failure_message(kind)}"
        )
    if 0 < figures.failed < len(table):
        median_ms = Series(table["ttft_ms"][table.ok]).quantile(0.5)
        yield (
            "A failed request counts as infinitely slow, so a percentile among them has no value. "
            f"The others' median TTFT is {duration(median_ms)}."
        )


def client_limit(done: Table, clients: list[ClientHealth]) -> str | None:
    """Says so if the load tester, not the server, set some figure."""
    if not len(done):
        return None
    lag_ms = float(np.quantile(np.nan_to_num(done["send_lag_ms"]) - done.handshake_ms, 0.99))
    cpu_share = max((client.cpu_share for client in clients), default=0.0)
    loop_lag_ms = max((client.loop_lag_p99_ms for client in clients), default=0.0)
    read_late = int((done.flag("ttft_is_upper_bound") & ~done.flag("buffered")).sum())
    seen = []
    if lag_ms > max(_LAG_MS, 0.01 * float(np.median(np.nan_to_num(done["ttft_ms"])))):
        seen.append(f"it sent requests {duration(lag_ms)} late at p99, which TTFT includes")
    if read_late > len(done) / 100 and loop_lag_ms > _LAG_MS:
        seen.append(
            f"it read {counted(read_late, 'first token')} late, so their TTFT is an upper bound"
        )
    if cpu_share > _BUSY_CPU_SHARE:
        seen.append(f"it used {cpu_share:.0%} of a core")
    return f"The client was the limit: {'; '.join(seen)}. {_CLIENT_REMEDY}" if seen else None


def _sample(done: Table, figures: Figures) -> Iterator[str]:
    if cold := int(done.flag("cold").sum()):
        slowest_ms = float(np.nanmax(done["ttft_ms"][done.flag("cold")], initial=0))
        yield (
            f"{counted(cold, 'request')} met a cold server and took up to {duration(slowest_ms)}; "
            "percentiles leave such requests out. Use --warmup, or keep the model loaded."
        )
    unsupported = [
        name for name, value in figures.percentiles["ttft"].items() if not value.is_supported
    ]
    if unsupported:
        needs = ", ".join(
            f"{name} needs {samples_needed(PERCENTILES[name])}" for name in unsupported
        )
        yield f"Too few requests to support every percentile: {needs}. Measure more."
    if silent := figures.without_first_token:
        yield (
            f"{counted(silent, 'answer')} held no token, and so had no TTFT. Raise --output-tokens."
        )
    if unseen := int(showed_nothing(done).sum()):
        yield f"{counted(unseen, 'answer')} ended before any visible token. Raise --output-tokens."
    if buffered := int(done.flag("buffered").sum()):
        yield (
            f"{counted(buffered, 'answer')} arrived in one piece: something buffers the stream, "
            "and TTFT includes the decoding. `ttft doctor` can find it."
        )
    elif (clumped := int(done.flag("ttft_is_upper_bound").sum())) > len(done) / 100:
        yield (
            f"For {counted(clumped, 'request')} the first read held several tokens, "
            "so TTFT is an upper bound."
        )


def warm_cache_doubt(done: Table) -> str | None:
    """Where nothing tells what was cached, a prefill that no hardware could manage does."""
    is_untold = np.isnan(np.fmax(done["cached_tokens"], done["shared_share"]))
    is_untold &= ~done.flag("planned_cached_tokens") & done.flag("input_tokens")
    if 2 * is_untold.sum() <= len(done):
        return None
    done = done.where(is_untold)
    tokens_per_s = float(np.median(1000 * done["input_tokens"] / done["ttft_ms"]))
    if not tokens_per_s > _IMPLAUSIBLE_TOKENS_PER_S:
        return None
    return (
        f"That is a prefill of {float(f'{tokens_per_s:.2g}'):,.0f} tokens a second, which suggests "
        "a warm prefix cache: were these prompts sent before? Fresh ones may be far slower."
    )


def _workload(done: Table) -> Iterator[str]:
    """Whether the server did the work that was asked of it."""
    input_tokens, planned_tokens = done["input_tokens"], done["planned_input_tokens"]
    unasked_tokens = done["cached_tokens"] - done["planned_cached_tokens"]
    if unasked := int(is_cache_hit(unasked_tokens, input_tokens).sum()):
        yield (
            f"The server reported cached tokens that the workload did not ask for in "
            f"{counted(unasked, 'request')}, which flatters TTFT. "
            "A gateway may add or cache a prefix."
        )
    if short := int((input_tokens < 0.7 * planned_tokens - 16).sum()):
        yield (
            f"The server counted far fewer tokens than were sent in {counted(short, 'prompt')}. "
            "It may be truncating them."
        )
    ended_early = done["output_tokens"] < 0.5 * done["planned_output_tokens"]
    if ended_early.mean() > 0.5:
        yield (
            "Most answers stopped before half of --output-tokens, "
            "so the load is lighter than asked."
        )
