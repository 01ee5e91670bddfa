"""Every request of some traffic, with the diagnosis of them all."""

from dataclasses import dataclass

import numpy as np

from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.turns.explain import explain_turns
from ttft.diagnose.turns.turn import ExplainedTurn
from ttft.diagnose.verdicts.traffic import TrafficDiagnosis, diagnose_traffic
from ttft.inputs.sources import Loaded


@dataclass(slots=True)
class TurnsDiagnosis:
    turns: list[ExplainedTurn]
    traffic: TrafficDiagnosis | None  # None for experiments, or if no request was answered.
    warnings: list[str]

    def to_json(self) -> dict[str, object]:
        if self.traffic:
            return self.traffic.to_json() | {"turns": self.turns}
        return {
            "requests": len(self.turns),
            "failed": sum(turn.failure is not None for turn in self.turns),
            "findings": [],
            "warnings": self.warnings,
            "turns": self.turns,
        }


def diagnose_turns(
    loaded: Loaded, assumptions: Assumptions, percentile: str | None = None, by: str | None = None
) -> TurnsDiagnosis:
    turns = explain_turns(loaded, assumptions)
    table = loaded.table
    is_timed = table.ok & ~np.isnan(table["ttft_ms"]) & ~table.flag("warmup")
    if (loaded.info and loaded.info.examination) or not is_timed.any():
        return TurnsDiagnosis(turns, None, loaded.warnings)
    traffic = diagnose_traffic(loaded, assumptions, percentile, by, turns)
    return TurnsDiagnosis(turns, traffic, traffic.warnings)
