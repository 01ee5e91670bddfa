"""What a replay of the requests adds up: what a cache serves, and what keeps it from more."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ttft.diagnose.finding import Claim
from ttft.diagnose.places import describe_place
from ttft.diagnose.prompts.changes import Why
from ttft.record.profile import PrefillFit
from ttft.servers.caching import CacheRules
from ttft.servers.known import UNKNOWN
from ttft.servers.remedy import Advice
from ttft.servers.server import Server
from ttft.units import counted

DEFAULT_TOKENS_PER_S = 5000


def steady_fit(token_ms: float) -> PrefillFit:
    return PrefillFit(
        a_ms=0.0, b_ms_per_token=token_ms, c_ms_per_token_squared=0.0, longest_prompt_tokens=0
    )


DEFAULT_FIT = steady_fit(1000 / DEFAULT_TOKENS_PER_S)


@dataclass(frozen=True, slots=True)
class Terms:
    fit: PrefillFit | None = None
    provider: Server = UNKNOWN
    min_prefix_tokens: int | None = None
    budget_tokens: int | None = None
    count_tokens: Callable[[str], int] | None = None

    def prefill_ms(self, input_tokens: float, cached_tokens: float) -> float:
        return (self.fit or DEFAULT_FIT).prefill_ms(input_tokens, cached_tokens)


@dataclass(slots=True)
class Tally:
    """One kind of fault, over all requests."""

    lines: tuple[int, ...]  # Of an example, then of the request that it is set against.
    excerpts: tuple[str, ...]
    rules: CacheRules
    requests: int = 0
    tokens: float = 0.0
    ms: float = 0.0
    regained_tokens: float = 0.0  # By the cache, as against cut from the prompt.
    places: Counter[str] = field(default_factory=Counter)
    roles: dict[str, str] = field(default_factory=dict)  # Of the places at which text changed.
    example_place: str = ""
    edited_results: int = 0

    @property
    def is_in_results(self) -> bool:
        return self.edited_results > self.requests / 2

    @property
    def usual_place(self) -> str:
        return self.places.most_common(1)[0][0]


class Fault(NamedTuple):
    """How a cause speaks of one of its kinds, and how common that must be. See `Replay.claims`."""

    seen: str
    advice: str
    least_share: float = 0.0
    least_requests: int = 1


@dataclass(slots=True)
class Replay:
    requests: int = 0
    counted_requests: int = 0  # Those whose tokens the server had counted.
    timed_requests: int = 0
    tokens: float = 0.0
    served_tokens: float = 0.0
    prefill_ms: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)
    faults: dict[Why, Tally] = field(default_factory=dict)
    models: Counter[str] = field(default_factory=Counter)
    clients: Counter[str] = field(default_factory=Counter)
    # One value may look like an id, then like a name. By its place and label, what it was first.
    values: dict[tuple[str, str], Why] = field(default_factory=dict)

    def claims(self, faults: dict[Why, Fault]) -> Iterator[Claim]:
        """A fault's words may name the cache's {minimum}, {minutes}, {longer} and {marker}."""
        for why, fault in faults.items():
            tally = self.faults.get(why)
            least_requests = max(fault.least_requests, fault.least_share * self.requests)
            if tally is None or tally.requests < least_requests:
                continue
            rules = {
                "minimum": tally.rules.min_tokens,
                "minutes": (tally.rules.retention_s or 0) / 60,
                "longer": tally.rules.longer_retention or "Batch such requests together.",
                "marker": tally.rules.marker,
            }
            summary, where = fault.seen.format(**rules), tally.usual_place
            role = tally.roles.get(where)
            place = f" Look in {describe_place(where, role)}." if role else ""
            evidence = (
                f"{summary}. That costs {tally.tokens / tally.requests:,.0f} tokens each "
                f"time, in {tally.requests:,} of {counted(self.requests, 'request')}.{place}"
            )
            yield Claim(
                evidence,
                [Advice(fault.advice.format(**rules))],
                gain_ms=tally.ms / self.requests,
                where=where,
                summary=summary,
                why=why,
            )
