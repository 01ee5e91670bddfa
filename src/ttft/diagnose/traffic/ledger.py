"""Each request's wait, twice over: as phases that sum to it, and as what each cause costs it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from ttft.apis.reading import BUFFERED_EVENTS
from ttft.diagnose.breakdown import UNEXPLAINED, Phase, Source
from ttft.diagnose.finding import Cause
from ttft.diagnose.traffic.prompt_cost import PromptCost, Sizes, prompt_cost
from ttft.diagnose.traffic.server_time import Split, Visits, split_visits
from ttft.diagnose.traffic.timeline import Timeline
from ttft.record.profile import Profile
from ttft.record.record import is_retrieval
from ttft.record.run import ServerKind
from ttft.record.table import SHADOWED, STAGE, Column, Labels, Mask, Table
from ttft.servers.providers import provider_at

Key = TypeVar("Key")

_NEARBY_MS = 2.0
_WARM_LOAD_MS = 500.0  # A warm Ollama reports up to this much "loading".
_MAX_SERVERS = 200
_HOSTED_MODELS = (
    (r"(?i)(openai/)?(gpt-(?!oss)\d|chatgpt|o\d\b)", ServerKind.OPENAI),
    (r"(?i)(anthropic[/.])?claude", ServerKind.ANTHROPIC),
    (r"(?i)(google/|models/)?gemini", ServerKind.GEMINI),
)
_LATER_PHASES = ("model load", "cold start", "tokenise", "queue", "other load", "prefill")


@dataclass(frozen=True, slots=True)
class Assumptions:
    target_ms: float = 300.0
    profile: Profile | None = None
    is_shared: bool = False


@dataclass(slots=True)
class Ledger:
    table: Table
    wait_ms: Column  # To the first visible token.
    phases: dict[tuple[str, Source], Column] = field(default_factory=dict)
    causes: dict[Cause, Column] = field(default_factory=dict)
    # Of the busiest server.
    server: ServerKind = ServerKind.UNKNOWN
    is_shared: bool = False
    prompts: PromptCost = field(default_factory=PromptCost)
    cold_after_ms: float = np.inf
    most_in_flight: int | None = None

    def waterfall(self, band: Mask) -> list[Phase]:
        """Means, because medians of phases don't add up."""
        total_ms = round(float(self.wait_ms[band].mean(dtype=np.float64)), 3)
        phases = [
            Phase(name, ms, source)
            for (name, source), values_ms in self.phases.items()
            if (ms := round(float(values_ms[band].mean(dtype=np.float64)), 3)) > total_ms / 2000
        ]
        left_ms = round(max(total_ms - sum(phase.ms for phase in phases), 0.0), 3)
        return [*phases, Phase(UNEXPLAINED, left_ms, Source.INFERRED)]

    def where(self, mask: Mask) -> "Ledger":
        return Ledger(
            self.table.where(mask),
            self.wait_ms[mask],
            {key: values[mask] for key, values in self.phases.items()},
            {cause: values[mask] for cause, values in self.causes.items()},
            *(self.server, self.is_shared, self.prompts, self.cold_after_ms, self.most_in_flight),
        )


def keep_books(table: Table, assumptions: Assumptions) -> Ledger:
    """For requests that all have a TTFT."""
    ledger = Ledger(table, np.fmax(table["ttfv_ms"], table["ttft_ms"]))
    left_ms = ledger.wait_ms.copy()

    def claim(name: str, source: Source, claimed_ms: Column, cause: Cause | None) -> Column:
        granted_ms: Column = np.clip(claimed_ms, 0, left_ms)
        if granted_ms.any():
            np.subtract(left_ms, granted_ms, out=left_ms)
            _add(ledger.phases, (name, source), granted_ms)
            if cause:
                _add(ledger.causes, cause, granted_ms)
        return granted_ms

    for name, claimed_ms, cause in _before_the_server(table):
        claim(name, Source.MEASURED, claimed_ms, cause)
    before_ms, earlier_phases = ledger.wait_ms - left_ms, list(ledger.phases)
    for name in table.names_after(SHADOWED):
        _add(ledger.causes, _cause_of(name), -table.known(SHADOWED + name))

    claim("network", Source.MEASURED, table.known("network_ms"), Cause.NETWORK)
    load_ms = claim("model load", Source.REPORTED, table.known("load_ms"), None)
    _add(ledger.causes, Cause.COLD_START, load_ms * (load_ms > _WARM_LOAD_MS))
    claim("tokenise", Source.REPORTED, table.known("tokenize_ms"), None)
    reserved_ms = table.known("queue_ms") + table.known("prefill_ms")
    claim("thinking", Source.MEASURED, ledger.wait_ms - table["ttft_ms"], Cause.REASONING)
    delivery_ms = claim("held back", Source.MEASURED, table.known("held_ms"), Cause.BUFFERING)
    delivery_ms += claim("to the screen", Source.MEASURED, table.known("paint_ms"), Cause.NETWORK)
    for name, decoding_ms, cause in _unseen_decoding(table, assumptions.profile, left_ms):
        claim(name, Source.INFERRED, np.minimum(decoding_ms, left_ms - reserved_ms), cause)

    _split_servers(ledger, assumptions, before_ms, left_ms, delivery_ms)
    if Cause.NETWORK in ledger.causes:
        ledger.causes[Cause.NETWORK] = np.maximum(ledger.causes[Cause.NETWORK] - _NEARBY_MS, 0)
    order = ["network", *_LATER_PHASES, "server, unsplit", "thinking", "held back", "to the screen"]
    later = sorted(ledger.phases.keys() - earlier_phases, key=lambda k: (order.index(k[0]), k[1]))
    ledger.phases = {key: ledger.phases[key] for key in (*earlier_phases, *later)}
    return ledger


def _add(books: dict[Key, Column], key: Key, values_ms: Column) -> None:
    if values_ms.any():
        books[key] = books[key] + values_ms if key in books else values_ms.copy()


def _cause_of(stage_name: str) -> Cause:
    return Cause.RETRIEVAL if is_retrieval(stage_name) else Cause.ORCHESTRATION


def _before_the_server(table: Table) -> Iterator[tuple[str, Column, Cause | None]]:
    handshake_ms = table.handshake_ms
    yield "client lag", table.known("send_lag_ms") - handshake_ms, None
    for name in table.names_after(STAGE):
        yield name, table.known(STAGE + name), _cause_of(name)
    yield "application", table.known("application_ms"), Cause.ORCHESTRATION
    yield "proxy queue", table.known("admission_ms"), Cause.QUEUEING
    yield "retries", table.known("retry_ms"), Cause.RETRIES
    yield "connection", handshake_ms, Cause.CONNECTION
    yield "send", table.known("send_ms"), None


def _unseen_decoding(
    table: Table, profile: Profile | None, server_ms: Column
) -> Iterator[tuple[str, Column, Cause]]:
    """Tokens that were generated before the first one showed."""
    hidden = table.known("reasoning_tokens") * ~table.flag("reasoning_events")
    hidden[table["ttfv_ms"] > table["ttft_ms"]] = 0
    held = np.maximum(table.known("output_tokens") - hidden - 1, 0) * table.flag("buffered")
    if not (hidden.any() or held.any()):
        return
    reported_ms = table["decode_ms"] / np.maximum(table["output_tokens"] - 1, 1)
    # An answer too short to be seen as held back may have been, and then its gaps are all zero.
    is_untold = np.isnan(table["itl_ms"]) | (
        held.any() & (table["output_tokens"] < BUFFERED_EVENTS)
    )
    gaps_ms = np.where(is_untold, reported_ms, table["itl_ms"])
    if not np.isnan(gaps_ms).all():
        usual_ms = float(np.nanmedian(gaps_ms))
    else:
        usual_ms = (profile and profile.itl_ms) or _slope_ms(hidden + held, server_ms)
    gaps_ms[np.isnan(gaps_ms)] = usual_ms
    yield "thinking", hidden * gaps_ms, Cause.REASONING
    yield "held back", held * gaps_ms, Cause.BUFFERING


def _slope_ms(tokens: Column, took_ms: Column) -> float:
    """What longer answers add, between the shortest and the longest third. 0 if they are alike."""
    low, high = np.quantile(tokens, [1 / 3, 2 / 3])
    if high < low + 4:
        return 0.0
    short, long = tokens <= low, tokens >= high
    more_ms = np.median(took_ms[long]) - np.median(took_ms[short])
    return max(float(more_ms / (np.median(tokens[long]) - np.median(tokens[short]))), 0.0)


def _split_servers(
    ledger: Ledger,
    assumptions: Assumptions,
    before_ms: Column,
    server_ms: Column,
    delivery_ms: Column,
) -> None:
    table, due_at = ledger.table, ledger.table.due_at
    start_ms = (due_at - due_at[0]) * 1000
    arrival_ms = start_ms + before_ms + table.known("network_ms") / 2
    first_ms = arrival_ms + server_ms + table.known("load_ms")
    end_ms = np.fmax(start_ms + table["e2e_ms"] - delivery_ms, first_ms)
    for number, own_rows in enumerate(_by_server(table, arrival_ms)):
        own = Table(table.columns, table.rows[own_rows])
        kind = _server_kind(own)
        is_shared = assumptions.is_shared or kind.is_hosted
        timeline = None
        if not (is_shared or np.isnan(arrival_ms[own_rows]).any()):
            timeline = Timeline(arrival_ms[own_rows], first_ms[own_rows], end_ms[own_rows])
        tokens = np.where(
            np.isnan(own["input_tokens"]), own["planned_input_tokens"], own["input_tokens"]
        )
        usual_tokens = 0 if np.isnan(tokens).all() else np.nanmedian(tokens)
        tokens = np.nan_to_num(tokens, nan=usual_tokens).astype(float)
        cached = np.minimum(own["cached_tokens"], tokens)
        visits = Visits(
            total_ms=server_ms[own_rows].astype(float),
            queue_ms=own["queue_ms"].astype(float),
            prefill_ms=own["prefill_ms"].astype(float),
            tokens=tokens,
            cached=np.nan_to_num(cached),
            regions=own.labels("region"),
            timeline=timeline,
            is_shared=is_shared,
        )
        split = split_visits(
            visits, assumptions.profile.prefill_fit if assumptions.profile else None
        )
        planned = np.fmax(own["planned_cached_tokens"], own["shared_share"] * tokens)
        sizes = Sizes(tokens, cached, planned, own.known("stranded_share").astype(float) * tokens)
        prompts = prompt_cost(split.prefill_ms, sizes, split.baseline, assumptions.target_ms / 2)
        if not (timeline or is_shared) and np.isnan(visits.queue_ms[0] * visits.prefill_ms[0]):
            del prompts.causes[Cause.SLOW_PREFILL]  # Even the quickest may have queued.
        _enter(ledger, own_rows, split, prompts)
        if number == 0:
            ledger.server, ledger.is_shared, ledger.prompts = kind, is_shared, prompts
            ledger.most_in_flight = (
                int(np.quantile(timeline.in_flight(), 0.95)) if timeline else None
            )
        ledger.cold_after_ms = min(ledger.cold_after_ms, split.cold_after_ms)


def _enter(ledger: Ledger, rows: np.ndarray, split: Split, prompts: PromptCost) -> None:
    def blank() -> Column:
        return np.zeros(len(ledger.wait_ms), np.float32)

    phases, causes = defaultdict(blank, ledger.phases), defaultdict(blank, ledger.causes)
    for name, source, values_ms in split.phases:
        if values_ms.any():
            phases[name, source][rows] += values_ms
    for cause, values_ms in (split.causes | prompts.causes).items():
        if values_ms.any():
            causes[cause][rows] += values_ms
    ledger.phases, ledger.causes, prompts.causes = dict(phases), dict(causes), {}


def _by_server(table: Table, arrival_ms: np.ndarray) -> list[np.ndarray]:
    """Rows by server and by what it reported, the most first, each in order of arrival."""
    key = np.isnan(table["queue_ms"]) + 2 * np.isnan(table["prefill_ms"]).astype(np.int64)
    key += 4 * np.isnan(arrival_ms)
    for name in ("host", "model"):
        codes, names = table.labels(name)
        key = key * len(names) + codes if len(names) <= _MAX_SERVERS else key
    order = np.lexsort((arrival_ms, key))
    return sorted(np.split(order, np.flatnonzero(np.diff(key[order])) + 1), key=len, reverse=True)


def _commonest(labels: Labels) -> str:
    return labels.names[int(np.bincount(labels.codes).argmax())] or ""


def _server_kind(table: Table) -> ServerKind:
    named, host, model = (_commonest(table.labels(n)) for n in ("server_kind", "host", "model"))
    known = {kind.lower(): kind for kind in ServerKind if kind is not ServerKind.UNKNOWN}
    if kind := known.get(named.lower()):
        return kind
    if provider := provider_at(host.partition(":")[0]):
        return provider.kind
    by_model = (kind for pattern, kind in _HOSTED_MODELS if re.match(pattern, model))
    return ServerKind.UNKNOWN if host or named else next(by_model, ServerKind.UNKNOWN)
