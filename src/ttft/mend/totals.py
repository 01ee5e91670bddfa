"""What the mends spared over many requests, and what warming cost."""

from msgspec import Struct

from ttft.record.record import WARMING, Record, SideCall
from ttft.servers.known import server_at


class MendTotal(Struct):
    name: str
    requests: int = 0
    spared_tokens: int = 0


class WarmingCost(Struct):
    requests: int = 0
    cancelled: int = 0
    uncounted: int = 0  # Requests whose tokens the server did not tell, as for a cancelled one.
    computed_tokens: int = 0
    cache_unknown: int = 0  # Requests with no cached count, whose tokens all count.
    server_ms: float = 0.0
    # At a paid API, which charges less for a token that it had cached.
    billed_requests: int = 0
    billed_tokens: int = 0
    billed_cached_tokens: int = 0

    def add(self, call: SideCall) -> None:
        if call.kind != WARMING:
            return
        self.requests += 1
        self.cancelled += call.was_cancelled
        self.uncounted += call.input_tokens is None
        self.cache_unknown += call.input_tokens is not None and call.cached_tokens is None
        self.computed_tokens += call.computed_tokens
        self.server_ms = round(self.server_ms + call.e2e_ms, 3)
        if server_at(call.host or ""):
            self.billed_requests += 1
            self.billed_tokens += call.computed_tokens
            self.billed_cached_tokens += call.cached_tokens or 0


class MendTotals(Struct):
    mends: list[MendTotal]
    warming: WarmingCost

    @classmethod
    def empty(cls) -> "MendTotals":
        return cls([], WarmingCost())

    def add(self, record: Record) -> None:
        for mending in record.mends:
            total = next((each for each in self.mends if each.name == mending.name), None)
            if total is None:
                self.mends.append(total := MendTotal(mending.name))
            total.requests += 1
            total.spared_tokens += mending.spared_tokens
