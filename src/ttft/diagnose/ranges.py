"""A simulated run's figures as ranges, from the same load on a faster and on a slower server."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ttft.diagnose.summary import Summary
from ttft.predict.uncertainty import is_saturated, range_of, range_to_json
from ttft.record.stats import Interval
from ttft.workload.load import Load

_HOLDING_THE_QUEUE = ("ttft", "ttfv", "e2e")


@dataclass(frozen=True, slots=True)
class WaitRanges:
    slowness: Interval
    ms: dict[str, dict[str, Interval]]  # By metric and percentile. Infinite: no bound.
    # The fastest of "fast", "predicted" and "slow" at which the queue keeps growing.
    saturates_at: str | None
    slo_met_at: list[str] | None

    def to_json(self) -> dict[str, object]:
        return {
            **{
                f"{metric}_range_ms": {name: range_to_json(ends) for name, ends in ranges.items()}
                for metric, ranges in self.ms.items()
            },
            "step_time_range": self.slowness,
            "saturates_at": self.saturates_at,
            "slo_met_at": self.slo_met_at,
        }


def ranges_of(load: Load, slowness: Interval, summaries: Sequence[Summary]) -> WaitRanges:
    """`summaries` are of the fast end, the predicted speed and the slow end."""
    runs = dict(zip(("fast", "predicted", "slow"), summaries, strict=True))
    saturates_at = next((name for name, run in runs.items() if _saturates(load, run)), None)
    ms = {
        metric: {
            name: range_of(
                (run.figures.percentiles[metric][name].ms for run in summaries),
                is_open=saturates_at is not None and metric in _HOLDING_THE_QUEUE,
            )
            for name in percentiles
        }
        for metric, percentiles in runs["predicted"].figures.percentiles.items()
    }
    met_at = [name for name, run in runs.items() if run.gate and run.gate.met]
    return WaitRanges(slowness, ms, saturates_at, met_at if runs["predicted"].gate else None)


def _saturates(load: Load, run: Summary) -> bool:
    waits_ms = np.where(run.table.ok, run.table["ttft_ms"], np.inf).astype(float)
    return is_saturated(load, run.table.due_at, waits_ms)
