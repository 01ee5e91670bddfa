"""A finding is a prediction: evidence, one change, and the milliseconds that it should save."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from ttft.record.stats import Interval
from ttft.record.table import Column
from ttft.servers.remedy import Remedy


@dataclass(slots=True, eq=False)
class Claim:
    """What a cause makes of the evidence. The diagnosis decides whether that is a finding."""

    evidence: str
    remedies: Sequence[Remedy]
    # The price: one figure, or what it cost each request of some traffic. Neither, if unknown.
    gain_ms: float | None = None
    costs_ms: Column | None = None
    error_ms: float | None = None  # Half the 95% interval of a gain that probes measured.
    where: str | None = None  # In the prompt, or the replica.
    why: str | None = None  # Which kind of this cause.
    summary: str | None = None  # Where this kind can be put more exactly than its cause.
    # It stands only if one other cause is found, or if none of some others is.
    needs: str | None = None
    unless: Sequence[str] = ()
    # Claims on the same milliseconds name one contest. The greatest gain times weight wins it.
    contest: str | None = None
    weight: float = 1.0

    @property
    def total_cost_ms(self) -> float:
        return 0.0 if self.costs_ms is None else float(self.costs_ms.sum())


class Finding(Struct, kw_only=True):
    cause: str
    summary: str  # What is wrong, in plain words and with no full stop.
    gain_ms: float | None  # For traffic, at the percentile which ranks the findings.
    evidence: str
    fix: str  # The remedies, in words.
    remedies: list[Remedy]
    gains_ms: dict[str, float] | None = None
    intervals_ms: dict[str, Interval] | None = None
    group: str | None = None
    where: str | None = None
    why: str | None = None
