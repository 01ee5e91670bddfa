"""Who has the slow requests, and since when. Each test allows for the many things that it tries."""

import math
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np
from msgspec import Struct

from ttft.diagnose.ledger import Ledger, Phase
from ttft.diagnose.thresholds import MIN_GAIN_MS
from ttft.diagnose.traffic.books import Traffic
from ttft.record.stats import Floats
from ttft.record.table import TAG, Mask, Table

_DIMENSIONS = ("region", "model", "request_type", "tool", "host")
_FALSE_ALARM = 0.002
_MAX_VALUES = 2000
_MAX_SLICES = 3
_TRIED_SLICES = 4 * _MAX_SLICES
_LEAST_TAIL_SHARE = 0.3
_SLOWER_BY = 1.4
_SLOWEST_LISTED = 10
_SPELL_PENALTY = 1.15  # A step is the simpler story, so a spell must fit this much better.
# A short series understates its own correlation by about this over its length (Kendall, 1954).
_CORRELATION_BIAS, _MAX_CORRELATION = 4, 0.95
_MAX_BLOCKS, _BLOCK_REQUESTS, _LEAST_BLOCKS = 100, 10, 3
_CRITICAL_T = 6.0


class Slice(Struct):
    dimension: str
    value: str
    share_of_requests: float
    share_of_tail: float
    p95_ms: float
    others_p95_ms: float
    phase: str  # The one in which its slowest differ most from the others'.


class Shift(Struct):
    at: float  # Unix seconds
    until: float | None  # If it changed back.
    percentile: str
    before_ms: float
    after_ms: float
    phase: str


class SlowRequest(Struct):
    id: str
    due_at: float | None
    wait_ms: float
    phases: list[Phase]
    dimensions: dict[str, str]
    # Where the records have conversations.
    turn: str | None = None
    why: str | None = None


def dimensions_of(table: Table) -> list[str]:
    known = [name for name in _DIMENSIONS if column_of(table, name) in table.columns.labels]
    return known + [name for name in table.names_after(TAG) if name not in known]


def column_of(table: Table, dimension: str) -> str:
    name = "tools" if dimension == "tool" else dimension
    return name if name in table.columns.labels else TAG + dimension


def _members(names: list[str | None], dimension: str) -> dict[str, list[int]]:
    """The codes of each value. A request may have several tools."""
    members: dict[str, list[int]] = {}
    for code, name in enumerate(names):
        if name:
            for value in name.split(",") if dimension == "tool" else [name]:
                members.setdefault(value, []).append(code)
    return members


def slowest(traffic: Traffic, hides_under_share: float) -> list[SlowRequest]:
    waits_ms, found = traffic.wait_ms, []
    rows = np.argpartition(-waits_ms, min(_SLOWEST_LISTED, len(waits_ms) - 1))[:_SLOWEST_LISTED]
    for row in sorted(rows, key=lambda row: -waits_ms[row]):
        one = traffic.table.where(np.array([row]))
        labels = {name: one.labels(column_of(one, name)).commonest() for name in dimensions_of(one)}
        request = SlowRequest(
            id=str(one.columns.ids[one.rows[0]]),
            due_at=None if np.isnan(one.due_at[0]) else float(one.due_at[0]),
            wait_ms=round(float(waits_ms[row]), 1),
            phases=traffic.ledger.waterfall(np.array([row]), hides_under_share),
            dimensions={name: value for name, value in labels.items() if value},
        )
        found.append(request)
    return found


def _is_slower(slow_ms: float, quick_ms: float) -> bool:
    return slow_ms > max(_SLOWER_BY * quick_ms, quick_ms + MIN_GAIN_MS)


def find_slices(traffic: Traffic) -> list[Slice]:
    table, waits_ms = traffic.table, traffic.wait_ms
    is_tail = waits_ms > np.quantile(waits_ms, 0.95)
    candidates = sorted(_candidates(table, is_tail), reverse=True) if is_tail.any() else []
    critical = NormalDist().inv_cdf(_FALSE_ALARM / max(len(candidates), 1)) ** 2
    slices: list[Slice] = []
    explained = np.zeros(len(waits_ms), np.bool_)
    for surprise, dimension, value, codes in candidates[:_TRIED_SLICES]:
        if surprise < critical:
            break
        inside = np.isin(table.labels(column_of(table, dimension)).codes, codes)
        # One that merely goes along with a slice already found is no news.
        tail_share = (inside & is_tail & ~explained).sum() / is_tail.sum()
        p95_ms = float(np.quantile(waits_ms[inside], 0.95))
        others_ms = float(np.quantile(waits_ms[~inside], 0.95))
        if tail_share >= _LEAST_TAIL_SHARE and _is_slower(p95_ms, others_ms):
            others_tail = ~inside & (waits_ms >= others_ms)
            found = Slice(
                dimension,
                value,
                share_of_requests=round(float(inside.mean()), 3),
                share_of_tail=round(float(inside[is_tail].mean()), 3),
                p95_ms=round(p95_ms, 1),
                others_p95_ms=round(others_ms, 1),
                phase=_differing_phase(traffic.ledger, inside & is_tail, others_tail),
            )
            slices.append(found)
            explained |= inside
    return slices[:_MAX_SLICES]


def _candidates(table: Table, is_tail: Mask) -> Iterator[tuple[float, str, str, list[int]]]:
    """Each value, with the G statistic of its excess in the tail."""
    total, tail = len(is_tail), int(is_tail.sum())
    for dimension in dimensions_of(table):
        codes, names = table.labels(column_of(table, dimension))
        counts, tails = (np.bincount(c, minlength=len(names)) for c in (codes, codes[is_tail]))
        if len(names) > _MAX_VALUES:
            continue
        for value, own in _members(names, dimension).items():
            count, slow = int(counts[own].sum()), int(tails[own].sum())
            cells = (
                (slow, count * tail),
                (count - slow, count * (total - tail)),
                (tail - slow, (total - count) * tail),
                (total - count - tail + slow, (total - count) * (total - tail)),
            )
            surprise = 2 * sum(seen * math.log(seen * total / due) for seen, due in cells if seen)
            yield surprise if slow * total > count * tail else 0.0, dimension, value, own


def _differing_phase(ledger: Ledger, slow: Mask, quick: Mask) -> str:
    gaps_ms = {key: ms[slow].mean() - ms[quick].mean() for key, ms in ledger.phases.items()}
    return max(gaps_ms, key=gaps_ms.__getitem__)[0]


def find_shift(traffic: Traffic) -> Shift | None:
    """A step, or a spell, in the median or else in the tail."""
    wait_ms, due_at = traffic.wait_ms, traffic.table.due_at
    blocks = min(len(wait_ms) // _BLOCK_REQUESTS, _MAX_BLOCKS)
    if blocks < 3 * _LEAST_BLOCKS or np.isnan(due_at).any():
        return None
    edges = np.linspace(0, len(wait_ms), blocks + 1).astype(int)
    logs = np.log(wait_ms.astype(float))
    signals = {
        ("p50", 0.5): np.clip(logs, *np.quantile(logs, [0.02, 0.98])),
        ("p95", 0.95): (logs > np.quantile(logs, 0.95)).astype(float),
    }
    for (name, share), signal in signals.items():
        spell = _best_spell(np.add.reduceat(signal, edges[:-1]) / np.diff(edges))
        if spell is None:
            continue
        inside = np.zeros(len(wait_ms), np.bool_)
        inside[edges[spell[0]] : edges[spell[1]]] = True
        start = _refine(signal, inside, edges, spell[0], 1)
        end = len(wait_ms) if spell[1] == blocks else _refine(signal, inside, edges, spell[1], -1)
        inside[:], inside[start:end] = False, True
        before_ms = float(np.quantile(wait_ms[~inside], share))
        after_ms = float(np.quantile(wait_ms[inside], share))
        if _is_slower(max(before_ms, after_ms), min(before_ms, after_ms)):
            slow = inside if after_ms > before_ms else ~inside
            return Shift(
                at=float(due_at[start]),
                until=float(due_at[end]) if end < len(wait_ms) else None,
                percentile=name,
                before_ms=round(before_ms, 1),
                after_ms=round(after_ms, 1),
                phase=_differing_phase(traffic.ledger, slow, ~slow),
            )
    return None


def _best_spell(means: Floats) -> tuple[int, int] | None:
    """The run of blocks that stands out most from the rest, if more than a slow drift would."""
    count, sums = len(means), np.concatenate([[0.0], np.cumsum(means - means.mean())])
    best, spell = 0.0, (0, 0)
    for start in range(_LEAST_BLOCKS, count - _LEAST_BLOCKS + 1):
        for end in (count, *range(start + _LEAST_BLOCKS, count - _LEAST_BLOCKS + 1)):
            size = end - start
            score = (sums[end] - sums[start]) ** 2 * count / (size * (count - size))
            if end < count:
                score /= _SPELL_PENALTY
            if score > best:
                best, spell = score, (start, end)
    inside = (np.arange(count) >= spell[0]) & (np.arange(count) < spell[1])
    if not best:
        return None
    left = means - np.where(inside, means[inside].mean(), means[~inside].mean())
    variance = float(left @ left) / (count - 2) + 1e-12
    correlation = left[1:] @ left[:-1] / (count * variance) + _CORRELATION_BIAS / count
    memory = float(np.clip(correlation, 0, _MAX_CORRELATION))
    # The tail's few members make the spell's own blocks far noisier than the rest.
    variance = max(variance, float(min(left[inside], left[~inside], key=len).var()))
    return spell if best / (variance * (1 + memory) / (1 - memory)) > _CRITICAL_T**2 else None


def _refine(signal: Floats, inside: Mask, edges: np.ndarray, block: int, direction: int) -> int:
    """The request, within two blocks of an edge, at which the signal crosses between its levels."""
    within, without = signal[inside].mean(), signal[~inside].mean()
    low, high = edges[block - 2], edges[block + 2]
    drift = np.cumsum((signal[low:high] - (within + without) / 2) * np.sign(within - without))
    return int(low + np.argmin(direction * drift) + 1)
