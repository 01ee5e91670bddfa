"""All that recorded traffic shows: its ledger, and how its time at each server was spent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ttft.apis.reading import BUFFERED_EVENTS
from ttft.diagnose.finding import Claim
from ttft.diagnose.ledger import HANDSHAKES, Ledger, Origin, phases_before_the_server
from ttft.diagnose.thresholds import CACHEABLE_TOKENS, DEFAULT_TARGET_MS, MIN_GAIN_MS
from ttft.diagnose.traffic.prompt_tokens import PromptTokens, split_prompts
from ttft.diagnose.traffic.server_time import UNSPLIT, ServerTime, Visits, split_visits
from ttft.diagnose.traffic.timeline import Timeline
from ttft.record.profile import Profile
from ttft.record.stats import Floats
from ttft.record.table import SHADOWED, Column, Mask, Table
from ttft.servers.known import UNKNOWN, server_at, server_named, server_of_model
from ttft.servers.remedy import Remedy
from ttft.servers.server import Server
from ttft.units import duration, percent

_MAX_SERVERS = 200
_AFFECTED_MS = 20  # A request that a cause cost less is not counted among those it met.
_NEARLY_ALL_SHARE = 0.97
_LEAST_MORE_TOKENS = 4  # Between answers, for their times to show the cost of a token.
# Phases are claimed surest first, and shown in the order in which they happen.
_LATER_PHASES = [
    "network",
    "model load",
    "cold start",
    "tokenise",
    "queue",
    "other load",
    "prefill",
    UNSPLIT,
    "thinking",
    "held back",
    "to the screen",
]


@dataclass(frozen=True, slots=True)
class Assumptions:
    target_ms: float = DEFAULT_TARGET_MS
    profile: Profile | None = None
    is_shared: bool = False


@dataclass(frozen=True, slots=True)
class AtServer:
    """The requests to one host and model, in order of arrival."""

    rows: NDArray[np.intp]  # Among all the traffic.
    server: Server
    visits: Visits
    time: ServerTime
    prompts: PromptTokens


@dataclass(frozen=True, slots=True)
class Affected:
    """The requests that a cause cost something, as evidence speaks of them."""

    costs_ms: Column  # Of all requests.
    table: Table
    who: str
    usual_ms: float

    @property
    def usual(self) -> str:
        return duration(self.usual_ms)

    def median(self, column: str) -> float:
        return float(np.median(self.table.known(column)))

    def largest_part(self, columns: dict[str, str]) -> str:
        """A sentence that names it, if there are several. `columns` are by the parts' names."""
        if len(columns) < 2:
            return ""
        largest = max(columns, key=lambda name: self.table.known(columns[name]).mean())
        return f" The largest part is {largest}."

    def claim(self, evidence: str, remedies: Sequence[Remedy]) -> Claim:
        return Claim(evidence, remedies, costs_ms=self.costs_ms)


@dataclass(frozen=True, slots=True)
class Traffic:
    """Requests that all have a first token. Waits are to the first visible one."""

    table: Table
    ledger: Ledger
    target_ms: float
    servers: list[AtServer]  # The busiest first.
    chosen: Mask  # Which of all the traffic these are.

    @property
    def wait_ms(self) -> Column:
        return self.ledger.wait_ms

    @property
    def busiest(self) -> AtServer:
        return self.servers[0]

    @property
    def server(self) -> Server:
        return self.busiest.server

    @property
    def hides_decoding(self) -> bool:
        """Most answers came whole, at an unknown pace, so the server's time can't be split."""
        is_held = self.table.flag("buffered").mean() > 0.5
        return bool(is_held) and not self.ledger.spent_ms("held back").any()

    def gathered(self, read: Callable[[AtServer], Floats | float]) -> Column:
        """One value for each request, from what each server's part says."""
        values = np.zeros(len(self.chosen), np.float32)
        for at in self.servers:
            values[at.rows] = read(at)
        return values[self.chosen]

    def stages_ms(self, names: list[str]) -> Column:
        """What these stages cost, but for other work that ran beside them and would remain."""
        shadowed_ms = sum(self.table.known(SHADOWED + name) for name in names)
        return self.ledger.spent_ms(*names, origin=Origin.MEASURED) - shadowed_ms

    def affected_by(self, costs_ms: Column) -> Affected | None:
        """None if it cost no request enough to matter."""
        if costs_ms.max() < MIN_GAIN_MS:
            return None
        rows = costs_ms > _AFFECTED_MS
        is_all = rows.mean() > _NEARLY_ALL_SHARE
        who = "Nearly all requests" if is_all else f"{percent(rows.mean())} of requests"
        return Affected(costs_ms, self.table.where(rows), who, float(np.median(costs_ms[rows])))

    def describe_misses(self, met: Affected) -> str:
        missed = self.gathered(lambda at: at.prompts.missed)
        return (
            f"{met.who} miss the prefix cache, and typically spend {met.usual} on "
            f"{np.median(missed[missed > 0]):,.0f} tokens that it could serve. "
            f"{percent(self.busiest.prompts.hit_share or 0)} hit it."
        )

    @property
    def idle_cache_tokens(self) -> float | None:
        """The typical cached count, where nothing hits and nothing tells what could."""
        could_hit = np.fmax(self.table["planned_cached_tokens"], self.table["shared_share"])
        is_cacheable = np.median(self.table.known("input_tokens")) >= CACHEABLE_TOKENS
        if self.busiest.prompts.hit_share == 0 and is_cacheable and np.isnan(could_hit).all():
            return float(np.median(self.table.known("cached_tokens")))
        return None

    def describe_idle_cache(self) -> str:
        return (
            f"The cache serves {self.idle_cache_tokens:,.0f} tokens of a typical prompt, and no "
            "prompt much. The gain depends on how much of them repeats."
        )

    def where(self, rows: Mask) -> "Traffic":
        if rows.all():
            return self
        ledger = self.ledger.where(rows)
        return replace(self, table=self.table.where(rows), ledger=ledger, chosen=rows)


def keep_books(table: Table, assumptions: Assumptions) -> Traffic:
    ledger = Ledger.of(np.fmax(table["ttfv_ms"], table["ttft_ms"]))
    for name, claimed_ms in phases_before_the_server(table):
        ledger.claim("connection" if name in HANDSHAKES else name, Origin.MEASURED, claimed_ms)
    before_ms, earlier_phases = ledger.wait_ms - ledger.left_ms, list(ledger.phases)

    ledger.claim("network", Origin.MEASURED, table["network_ms"])
    ledger.claim("model load", Origin.REPORTED, table["load_ms"])
    ledger.claim("tokenise", Origin.REPORTED, table["tokenize_ms"])
    ledger.claim("thinking", Origin.MEASURED, table["ttfv_ms"] - table["ttft_ms"])
    ledger.claim("held back", Origin.MEASURED, table["held_ms"])
    ledger.claim("to the screen", Origin.MEASURED, table["paint_ms"])
    delivery_ms = ledger.spent_ms("held back", "to the screen")
    reported_ms = table.known("queue_ms") + table.known("prefill_ms")
    for name, decoding_ms in _unseen_decoding(table, assumptions.profile, ledger.left_ms):
        ledger.claim(name, Origin.INFERRED, np.minimum(decoding_ms, ledger.left_ms - reported_ms))

    start_ms = (table.due_at - table.due_at[0]) * 1000
    arrival_ms = start_ms + before_ms + table.known("network_ms") / 2
    first_ms = arrival_ms + ledger.left_ms + table.known("load_ms")
    end_ms = np.fmax(start_ms + table["e2e_ms"] - delivery_ms, first_ms)
    servers = []
    for rows in _by_server(table, arrival_ms):
        timeline = Timeline(arrival_ms[rows], first_ms[rows], end_ms[rows])
        servers.append(_at_server(table, rows, ledger, timeline, assumptions))

    later = ledger.phases.keys() - earlier_phases
    in_order = sorted(later, key=lambda key: (_LATER_PHASES.index(key[0]), key[1]))
    ledger.phases = {key: ledger.phases[key] for key in earlier_phases + in_order}
    return Traffic(table, ledger, assumptions.target_ms, servers, np.ones(len(table), np.bool_))


def _unseen_decoding(
    table: Table, profile: Profile | None, server_ms: Column
) -> Iterator[tuple[str, Column]]:
    """Tokens that were generated before the first one showed."""
    showed_thinking = table.flag("reasoning_events") | (table["ttfv_ms"] > table["ttft_ms"])
    hidden = np.where(showed_thinking, 0, table.known("reasoning_tokens"))
    later_tokens = np.maximum(table.known("output_tokens") - hidden - 1, 0)
    held = np.where(table.flag("buffered"), later_tokens, 0)
    if not (hidden.any() or held.any()):
        return
    reported_ms = table["decode_ms"] / np.maximum(table["output_tokens"] - 1, 1)
    # An answer too short to be seen as held back may have been, and then its gaps are all zero.
    may_be_held = held.any() & (table["output_tokens"] < BUFFERED_EVENTS)
    gaps_ms = np.where(np.isnan(table["itl_ms"]) | may_be_held, reported_ms, table["itl_ms"])
    if not np.isnan(gaps_ms).all():
        usual_ms = float(np.nanmedian(gaps_ms))
    else:
        usual_ms = (profile and profile.itl_ms) or _slope_ms(hidden + held, server_ms)
    gaps_ms[np.isnan(gaps_ms)] = usual_ms
    yield "thinking", hidden * gaps_ms
    yield "held back", held * gaps_ms


def _slope_ms(tokens: Column, took_ms: Column) -> float:
    """What longer answers add, between the shortest and the longest third. 0 if they are alike."""
    low, high = np.quantile(tokens, [1 / 3, 2 / 3])
    if high < low + _LEAST_MORE_TOKENS:
        return 0.0
    short, long = tokens <= low, tokens >= high
    more_ms = np.median(took_ms[long]) - np.median(took_ms[short])
    return max(float(more_ms / (np.median(tokens[long]) - np.median(tokens[short]))), 0.0)


def _by_server(table: Table, arrival_ms: Floats) -> list[NDArray[np.intp]]:
    """Rows by server and by what it reported, the most first, each in order of arrival."""
    key = np.zeros(len(table), np.int64)
    for values in (arrival_ms, table["prefill_ms"], table["queue_ms"]):
        key = 2 * key + np.isnan(values)
    for name in ("host", "model"):
        codes, names = table.labels(name)
        if len(names) <= _MAX_SERVERS:
            key = key * len(names) + codes
    order = np.lexsort((arrival_ms, key))
    return sorted(np.split(order, np.flatnonzero(np.diff(key[order])) + 1), key=len, reverse=True)


def _at_server(
    everything: Table,
    rows: NDArray[np.intp],
    ledger: Ledger,
    timeline: Timeline,
    assumptions: Assumptions,
) -> AtServer:
    """Also enters that server's phases in the ledger."""
    table = everything.where(rows)
    server = _server_of(table)
    is_shared = assumptions.is_shared or server.is_hosted
    tokens = table.prompt_tokens
    usual_tokens = 0 if np.isnan(tokens).all() else float(np.nanmedian(tokens))
    filled_tokens = np.nan_to_num(tokens, nan=usual_tokens).astype(float)
    visits = Visits(
        total_ms=ledger.left_ms[rows].astype(float),
        queue_ms=table["queue_ms"].astype(float),
        prefill_ms=table["prefill_ms"].astype(float),
        tokens=filled_tokens,
        cached=np.minimum(table.known("cached_tokens"), filled_tokens),
        regions=table.labels("region"),
        timeline=None if is_shared or np.isnan(timeline.arrival_ms).any() else timeline,
        is_shared=is_shared,
    )
    time = split_visits(visits, assumptions.profile.prefill_fit if assumptions.profile else None)
    while time.phases:  # The ledger keeps them from here on, in half the memory.
        name, source, values_ms = time.phases.pop(0)
        if values_ms.any():
            ledger.claim(name, source, values_ms, rows)
    prompts = split_prompts(table, visits.tokens, time.prefill_ms, time.baseline)
    return AtServer(rows, server, visits, time, prompts)


def _server_of(table: Table) -> Server:
    named, host = table.labels("server_kind").commonest(), table.labels("host").commonest()
    if (server := server_named(named)) is not UNKNOWN:
        return server
    if host or named:
        return server_at(host or "") or UNKNOWN
    return server_of_model(table.labels("model").commonest() or "") or UNKNOWN
