"""What a search for changes came to."""

from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import Struct

from ttft.diagnose.change import Arrangement
from ttft.diagnose.duel import Duel
from ttft.diagnose.gate import Gate
from ttft.diagnose.verdicts.turns import TurnsDiagnosis
from ttft.mend.names import Mend
from ttft.record.run import RunInfo
from ttft.record.stats import Interval
from ttft.servers.remedy import proxy_command
from ttft.units import counted, duration, percent

CONFIRMING_CONFIDENCE = 0.95


class TrialOutcome(StrEnum):
    KEPT = "kept"
    OFFERED = "offered"  # It is a gain, but changes the answers.
    NO_GAIN = "no gain"
    SLOWER = "slower"
    UNSETTLED = "unsettled"  # Its time ran out.
    TOO_COSTLY = "too costly"
    FAILED = "failed"
    UNCONFIRMED = "unconfirmed"


class ChangeTrial(Struct, kw_only=True):
    """Its figures are the milliseconds saved, against the best arrangement found before it."""

    change: str
    why: str
    outcome: TrialOutcome
    predicted_ms: float | None = None
    measured_ms: float | None = None
    interval_ms: Interval | None = None
    kept: bool = False
    changes_answers: bool = False
    before_ms: float | None = None
    after_ms: float | None = None
    requests: int = 0
    note: str = ""


class Untried(Struct):
    change: str
    why: str


@dataclass
class FixVerdict:
    info: RunInfo
    workload: str
    first_look: TurnsDiagnosis
    first_look_ms: float
    start: Arrangement
    winner: Arrangement
    target_ms: float | None
    upstream: str  # Where the user's own server is, for a proxy's command.
    trials: list[ChangeTrial] = field(default_factory=list)
    untried: list[Untried] = field(default_factory=list)
    confirmation: Duel | None = None
    gate: Gate | None = None
    server_starts: int = 0
    seconds: float = 0.0
    was_interrupted: bool = False
    warnings: list[str] = field(default_factory=list)

    @property
    def is_changed(self) -> bool:
        return self.winner != self.start

    @property
    def is_confirmed(self) -> bool:
        return self.is_changed and self.confirmation is not None

    @property
    def before_ms(self) -> float:
        return self.confirmation.before_ms if self.confirmation else self.first_look_ms

    @property
    def after_ms(self) -> float:
        if self.confirmation and self.is_changed:
            return self.confirmation.after_ms
        kept = [each.after_ms for each in self.trials if each.kept and each.after_ms]
        return kept[-1] if kept else self.before_ms

    @property
    def interval_ms(self) -> Interval | None:
        if not (self.confirmation and self.is_changed):
            return None
        return self.confirmation.interval_ms(CONFIRMING_CONFIDENCE)

    @property
    def mends(self) -> list[str]:
        return [each.value for each in Mend if each in self.winner.mends]

    @property
    def proxy_command(self) -> str | None:
        return proxy_command(self.upstream, self.mends) if self.mends else None

    @property
    def verdict(self) -> str:
        before, after = duration(self.before_ms), duration(self.after_ms)
        if not self.is_changed:
            tried = [each for each in self.trials if not each.changes_answers]
            if self.target_ms and self.before_ms <= self.target_ms:
                return f"The first token takes {before}, which is within the target."
            if not tried:
                return f"The first token takes {before}, and no change was tried."
            return (
                f"The first token takes {before}. No gain was proved in "
                f"{counted(len(tried), 'trial')}, so nothing is changed."
            )
        times = self.before_ms / self.after_ms
        gain = f"{times:.1f} times sooner" if times >= 1.5 else f"{percent(1 - 1 / times)} less"
        text = f"The wait for a first token falls from {before} to {after}: {gain}."
        if not self.is_confirmed:
            text += " That is not confirmed, so the gain may be overstated."
        if self.target_ms and self.after_ms > self.target_ms:
            text += f" The target of {duration(self.target_ms)} is not met."
        return text

    def to_json(self) -> dict[str, object]:
        command = self.winner.command and self.winner.command.shown()
        interval_ms, traffic = self.interval_ms, self.first_look.traffic
        return {
            "verdict": self.verdict,
            "before_ms": round(self.before_ms, 1),
            "after_ms": round(self.after_ms, 1),
            "interval_ms": interval_ms and [round(each, 1) for each in interval_ms],
            "confirmed": self.is_confirmed,
            "meets_target": self.after_ms <= self.target_ms if self.target_ms else None,
            "command": command.words if command else [],
            "env": dict(command.variables) if command else {},
            "request_fields": self.winner.request_fields,
            "mends": self.mends,
            "proxy_command": self.proxy_command,
            "trials": self.trials,
            "untried": self.untried,
            "findings": traffic.to_json()["findings"] if traffic else [],
            "slo": self.gate,
            "server_starts": self.server_starts,
            "seconds": round(self.seconds, 1),
            "interrupted": self.was_interrupted,
            "warnings": self.warnings,
        }
