"""Recorded traffic as the causes see it: its ledger, and what it shows of each server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ttft.diagnose.finding import Claim
from ttft.diagnose.ledger import Ledger, Origin
from ttft.diagnose.thresholds import CACHEABLE_TOKENS, MIN_GAIN_MS
from ttft.diagnose.traffic.at_server import AtServer
from ttft.diagnose.traffic.misses import Miss
from ttft.diagnose.traffic.neighbours import Neighbours
from ttft.diagnose.traffic.unseen import held_tokens
from ttft.record.table import SHADOWED, Column, Mask, Table
from ttft.servers.clients import client_named
from ttft.servers.clients.program import ClientProgram
from ttft.servers.remedy import Remedy
from ttft.servers.server import Server
from ttft.units import duration, percent

_AFFECTED_MS = 20  # A request that a cause cost less is not counted among those it met.
_NEARLY_ALL_SHARE = 0.97
_COUNTED_REQUESTS = 200  # Up to so many, a count says more than a share.


@dataclass(frozen=True, slots=True)
class Affected:
    """The requests that a cause cost something, as evidence speaks of them."""

    costs_ms: Column  # Of all requests.
    rows: Mask
    table: Table

    @property
    def who(self) -> str:
        if len(self.table) == len(self.rows) > 1:
            return f"All {len(self.rows):,} requests"
        if len(self.rows) <= _COUNTED_REQUESTS:
            return f"{len(self.table)} of {len(self.rows)} requests"
        if self.rows.mean() > _NEARLY_ALL_SHARE:
            return "Nearly all requests"
        return f"{percent(self.rows.mean())} of requests"

    @property
    def usual_ms(self) -> float:
        return self.median_of(self.costs_ms)

    @property
    def usual(self) -> str:
        return duration(self.usual_ms)

    def median(self, column: str) -> float:
        return float(np.median(self.table.known(column)))

    def median_of(self, values: NDArray[Any]) -> float:
        return float(np.median(values[self.rows]))

    def largest_part(self, columns: dict[str, str]) -> str:
        """A sentence that names it, if there are several. `columns` are by the parts' names."""
        if len(columns) < 2:
            return ""
        largest = max(columns, key=lambda name: self.table.known(columns[name]).mean())
        return f" The largest part is {largest}."

    def claim(
        self,
        evidence: str,
        remedies: Sequence[Remedy],
        why: str | None = None,
        where: str | None = None,
        summary: str | None = None,
    ) -> Claim:
        return Claim(
            evidence, remedies, costs_ms=self.costs_ms, why=why, where=where, summary=summary
        )


@dataclass(frozen=True, slots=True)
class Misses(Affected):
    tokens: float  # Computed again, by a typical one.
    how_known: str

    @property
    def sentence(self) -> str:
        return (
            f"In {self.who.lower()}, the server reads about {self.tokens:,.0f} unchanged tokens "
            f"again ({self.how_known}). That takes about {self.usual}."
        )


@dataclass(frozen=True, slots=True)
class Traffic:
    """Requests that all have a first token. Waits are to the first visible one."""

    table: Table
    ledger: Ledger
    neighbours: Neighbours
    target_ms: float
    servers: list[AtServer]  # The busiest first.
    chosen: Mask  # Which of all the traffic these are.
    client_stall_ms: float  # If the load tester that recorded them was starved.

    @property
    def wait_ms(self) -> Column:
        return self.ledger.wait_ms

    @property
    def busiest(self) -> AtServer:
        return max(self.servers, key=lambda at: self.chosen[at.rows].sum())

    @property
    def server(self) -> Server:
        return self.busiest.server

    @property
    def client(self) -> ClientProgram | None:
        """Some name themselves only in their side requests."""
        names = self.table.labels("client")
        named = names.where(~names.among([None]))
        return client_named(named.commonest()) if len(named.codes) else None

    @property
    def is_side_request(self) -> Mask:
        """A chat client's calls for titles and the like, which it does not stream as none reads."""
        is_whole = self.table.flag("buffered")
        has_some = self.client and self.client.side_request_remedies and not is_whole.all()
        is_lone: Mask = self.table["turn"] == 1
        return is_whole & is_lone if has_some else np.zeros_like(is_whole)

    @property
    def hides_decoding(self) -> bool:
        """Most answers came whole, at an unknown pace, so the server's time can't be split."""
        is_held = self.table.flag("buffered") | (held_tokens(self.table) > 0)
        is_priced = self.ledger.spent_ms("held back").any() or self.client_stall_ms
        return bool(is_held.mean() > 0.5 and not is_priced)

    def gathered(self, read: Callable[[AtServer], NDArray[Any] | float]) -> Column:
        """One value for each request, from what each server's part says."""
        values = np.zeros(len(self.chosen), np.float32)
        for at in self.servers:
            if np.any(own := read(at)):
                values[at.rows] = own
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
        return Affected(costs_ms, rows, self.table.where(rows))

    def missed_ms(self, kind: Miss) -> Column:
        return self.gathered(lambda at: at.prompts.missed_ms(kind))

    def misses(self, kind: Miss) -> Misses | None:
        if not (met := self.affected_by(self.missed_ms(kind))):
            return None
        is_judged = met.median_of(self.gathered(lambda at: at.cache.is_judged))
        how_known = "by its own counts"
        if is_judged:
            how_known = "they are as slow as text that was never sent"
        tokens = met.median_of(self.gathered(lambda at: at.prompts.missed))
        return Misses(met.costs_ms, met.rows, met.table, tokens, how_known)

    @property
    def idle_cache_tokens(self) -> float | None:
        """The typical cached count, where nothing hits and nothing tells what could."""
        could_hit = np.fmax(self.table["planned_cached_tokens"], self.table["shared_share"])
        is_cacheable = np.median(self.table.known("input_tokens")) >= CACHEABLE_TOKENS
        if self.busiest.cache.hit_share == 0 and is_cacheable and np.isnan(could_hit).all():
            return float(np.median(self.table.known("cached_tokens")))
        return None

    def describe_idle_cache(self) -> str:
        return (
            f"The cache serves only {self.idle_cache_tokens:,.0f} tokens of a typical prompt, and "
            "little of any other. The gain depends on how much of your prompts repeats."
        )

    def where(self, rows: Mask) -> "Traffic":
        if rows.all():
            return self
        return replace(
            self,
            table=self.table.where(rows),
            ledger=self.ledger.where(rows),
            neighbours=self.neighbours.where(rows),
            chosen=rows,
        )
