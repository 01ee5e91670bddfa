"""What a chart shows, whatever draws it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ttft.record.stats import Floats
from ttft.record.table import Column

BLUE = "#2f6fde"
PALE_BLUE = "#86a9ec"
ORANGE = "#e8822a"
GREEN = "#1f9d6b"
GREY = "#8a93a3"
RED = "#d64545"
PURPLE = "#8e5bd0"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, "#17a2b8", "#b8a117", "#c2569a")

_MAX_DOTS = 4000  # More would slow the page and show nothing new.
_SLOWEST_DOTS = 200


class Mark(Enum):
    DOTS = auto()
    STAR = auto()
    CROSSES = auto()  # Their height means nothing.
    LINE = auto()
    DASHES = auto()
    JOINED_DOTS = auto()
    AREA = auto()
    DURATION_BARS = auto()


@dataclass
class Plot:
    name: str
    mark: Mark
    colour: str
    xs: Sequence[float | str]
    ys: Sequence[float | None]  # None leaves a gap.
    in_legend: bool = True
    labels: Sequence[str] = ()
    ranges: Sequence[tuple[float, float]] = ()


class Axis(Enum):
    FITTED = auto()
    FROM_ZERO = auto()
    LOG = auto()
    DOUBLING = auto()
    SHARE = auto()
    PERCENTILE = auto()


@dataclass
class Chart:
    title: str
    caption: str
    x_title: str
    plots: list[Plot]
    y_title: str = "TTFT"
    x_axis: Axis = Axis.FITTED
    y_axis: Axis = Axis.FROM_ZERO
    target_ms: float | None = None
    is_x_duration: bool = False  # Durations are given in milliseconds.
    is_y_duration: bool = True


def dots(name: str, colour: str, xs: Column | Floats, ys: Column | Floats) -> Plot:
    """Thinned evenly past a few thousand, keeping the slowest, which are what one looks for."""
    known = np.flatnonzero(np.isfinite(xs) & np.isfinite(ys))
    if len(known) > _MAX_DOTS:
        slowest = known[np.argsort(ys[known])[-_SLOWEST_DOTS:]]
        known = np.union1d(known[:: math.ceil(len(known) / _MAX_DOTS)], slowest)
    kept_xs, kept_ys = (values[known].astype(float).round(3).tolist() for values in (xs, ys))
    return Plot(name, Mark.DOTS, colour, kept_xs, kept_ys)
