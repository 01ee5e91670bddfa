"""One HTML file that opens offline: a template, and charts for the Plotly inlined in it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from ttft.record.stats import Floats
from ttft.record.table import Column
from ttft.render.terminal import describe_gain
from ttft.units import duration

Trace = dict[str, Any]
_MAX_POINTS = 4000

BLUE, ORANGE, GREEN, GREY, RED = "#2f6fde", "#e8822a", "#1f9d6b", "#8a93a3", "#d64545"
PALETTE = (BLUE, ORANGE, GREEN, "#8e5bd0", "#17a2b8", "#b8a117", "#c2569a")


@dataclass(slots=True)
class Chart:
    """Plotly reads HTML in labels, so these hold only our own words and numbers."""

    title: str
    caption: str
    x_title: str
    y_title: str
    traces: list[Trace]
    x_axis: dict[str, Any] = field(default_factory=dict)
    y_axis: dict[str, Any] = field(default_factory=dict)
    target_ms: float | None = None

    def figure(self) -> dict[str, Any]:
        axis: dict[str, Any] = {"gridcolor": "#8a93a333", "zeroline": False, "automargin": True}
        axis["minorloglabels"] = "complete"  # 500, not a small 5.
        layout: dict[str, Any] = {
            "xaxis": {**axis, "title": {"text": self.x_title}, **self.x_axis},
            "yaxis": {
                **axis,
                "title": {"text": self.y_title},
                "rangemode": "tozero",
                **self.y_axis,
            },
            "margin": {"l": 56, "r": 12, "t": 8, "b": 44},
            "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
            "paper_bgcolor": "#0000",
            "plot_bgcolor": "#0000",
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#7a8394"},
        }
        if self.target_ms is not None:
            line = {"color": RED, "dash": "dash", "width": 1.5}
            across = {"xref": "paper", "x0": 0, "x1": 1, "y0": self.target_ms, "y1": self.target_ms}
            layout["shapes"] = [
                {"type": "line", **across, "line": line, "name": "target", "showlegend": True}
            ]
        return {"data": self.traces, "layout": layout}


def points(
    name: str, xs: Sequence[object], ys: Sequence[object], colour: str, size: int = 8
) -> Trace:
    marker = {"color": colour, "size": size, "opacity": 0.7}
    return {"type": "scatter", "mode": "markers", "name": name, "x": xs, "y": ys, "marker": marker}


def dots(name: str, xs: Column | Floats, ys: Column | Floats, colour: str) -> list[Trace]:
    """Thinned evenly past a few thousand, keeping the slowest, which are what one looks for."""
    known = np.flatnonzero(np.isfinite(xs) & np.isfinite(ys))
    if len(known) > _MAX_POINTS:
        slowest = known[np.argsort(ys[known])[-_MAX_POINTS // 20 :]]
        known = np.union1d(known[:: -(-len(known) // _MAX_POINTS)], slowest)
    rounded = (values[known].astype(float).round(3).tolist() for values in (xs, ys))
    return (
        [points(name, next(rounded), next(rounded), colour, 4 if len(known) > 200 else 7)]
        if len(known)
        else []
    )


def curve(
    name: str, xs: Sequence[object], ys: Sequence[object], colour: str, dash: str = "solid"
) -> Trace:
    line = {"color": colour, "width": 2, "dash": dash}
    return {"type": "scatter", "mode": "lines", "name": name, "x": xs, "y": ys, "line": line}


def render_page(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ttft.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals["describe_gain"] = describe_gain
    environment.filters["duration"] = duration
    return environment.get_template(template).render(
        plotly=lambda: Markup(get_plotlyjs()), **values
    )
