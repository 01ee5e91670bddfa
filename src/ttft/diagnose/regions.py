"""What distance adds, from a run whose workers sent the same kind of load from several places."""

import math
from dataclasses import dataclass

import numpy as np

from ttft.diagnose.figures import Figures, figures_of, finite
from ttft.record.table import Table


@dataclass(frozen=True, slots=True)
class Region:
    name: str
    figures: Figures
    round_trip_ms: float | None
    # Its p50 less the nearest region's, unless noise could explain that.
    adds_ms: float | None

    def to_json(self) -> dict[str, object]:
        figures = self.figures.to_json()
        return {
            "region": self.name,
            **{name: figures[name] for name in ("requests", "failed", "ttft_ms")},
            "round_trip_ms": self.round_trip_ms,
            "adds_ms": self.adds_ms,
        }


def regions_of(table: Table) -> list[Region]:
    """The nearest first."""
    labels = table.labels("region")
    tables = {name: table.where(labels.among([name])) for name in labels.names if name}
    trips_ms = {name: _round_trip_ms(own) for name, own in tables.items() if len(own)}
    regions: list[Region] = []
    for name in sorted(trips_ms, key=trips_ms.__getitem__):
        figures = figures_of(tables[name])
        own = figures.percentiles["ttft"]["p50"]
        nearest = regions[0].figures.percentiles["ttft"]["p50"] if regions else own
        adds_ms = finite(own.ms - nearest.ms) if own.low_ms > nearest.high_ms else None
        regions.append(Region(name, figures, finite(trips_ms[name]), adds_ms))
    return regions


def _round_trip_ms(table: Table) -> float:
    known_ms = table["network_ms"][~np.isnan(table["network_ms"])]
    return float(np.median(known_ms)) if len(known_ms) else math.inf
