"""A chart as the data and layout that Plotly draws."""

import math
from html import escape
from typing import Any

from ttft.render.charts import RED, Axis, Chart, Mark, Plot
from ttft.units import duration

_CLEAR = "#0000"
_CROWD = 200  # More dots than this are drawn small.
_MOST_DIVIDED_DECADES = 3
_AXES: dict[Axis, dict[str, Any]] = {
    Axis.FITTED: {},
    Axis.FROM_ZERO: {"rangemode": "tozero"},
    Axis.LOG: {},  # See `_log_ticks`.
    Axis.DOUBLING: {"type": "log", "dtick": math.log10(2), "tickformat": ".0f"},
    Axis.SHARE: {"tickformat": ".0%", "range": [0, 1.05]},
    Axis.PERCENTILE: {"range": [0, 101]},
}


def _round_duration(ms: float) -> str:
    return f"{ms / 1000:,g} s" if ms >= 1000 else f"{ms:g} ms"


# Plotly picks the ticks, after a zoom too, but can't change their unit. So each round number of
# milliseconds from 1 s to 9,900 s has an alias in seconds.
_ROUND_MS = [digits * 10**power for power in range(2, 6) for digits in range(10, 100)]
_DURATIONS = {
    "tickformat": ",~f",
    "hoverformat": ",.1~f",
    "ticksuffix": " ms",
    "labelalias": {f"{ms:,} ms": _round_duration(ms) for ms in _ROUND_MS},
}


def figure_of(chart: Chart) -> dict[str, Any]:
    layout: dict[str, Any] = {
        "xaxis": _axis(chart.x_title, chart.x_axis),
        "yaxis": _axis(chart.y_title, chart.y_axis),
        "margin": {"l": 56, "r": 12, "t": 20, "b": 44},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        "paper_bgcolor": _CLEAR,
        "plot_bgcolor": _CLEAR,
        "font": {"family": "system-ui, sans-serif", "size": 12},  # The style sheet colours it.
    }
    if chart.is_x_duration:
        layout["xaxis"] |= _DURATIONS
    if chart.is_y_duration and chart.y_axis is not Axis.SHARE:
        layout["yaxis"] |= _DURATIONS
    if chart.x_axis is Axis.LOG:
        xs = [x for plot in chart.plots for x in plot.xs if not isinstance(x, str)]
        layout["xaxis"] |= _log_ticks(xs, chart.is_x_duration)
    if chart.y_axis is Axis.LOG:
        ys = [y for plot in chart.plots for y in plot.ys if y is not None]
        layout["yaxis"] |= _log_ticks(ys, chart.is_y_duration)
    if chart.target_ms is not None:
        line = {"color": RED, "dash": "dash", "width": 1.5}
        across = {"xref": "paper", "x0": 0, "x1": 1, "y0": chart.target_ms, "y1": chart.target_ms}
        layout["showlegend"] = True  # The line has no other label.
        layout["shapes"] = [
            {"type": "line", **across, "line": line, "name": "target", "showlegend": True}
        ]
    traces = [_trace(plot) for plot in chart.plots if plot.xs]
    if len(traces) == 1:  # The title and the caption say what it is.
        traces[0]["showlegend"] = False
    return {"data": traces, "layout": layout}


def _axis(title: str, axis: Axis) -> dict[str, Any]:
    style = {"gridcolor": "#8a93a333", "zeroline": False, "automargin": True}
    style |= {"exponentformat": "none", "separatethousands": True}  # 8,000, not 8k.
    return {"title": {"text": _label(title)}, **style, **_AXES[axis]}


def _log_ticks(values: list[float], is_duration: bool) -> dict[str, Any]:
    """Plotly's own crowd each other, and only powers of ten get their unit."""
    powers = [math.log10(value) for value in values if 0 < value < math.inf]
    decades = max(powers, default=0) - min(powers, default=0)
    if decades < 1:  # A plain axis shows so little as well.
        return {}
    digits = (1, 2, 5) if decades <= _MOST_DIVIDED_DECADES else (1,)
    span = range(math.floor(min(powers)) - 1, math.ceil(max(powers)) + 1)
    ticks = [digit * 10**power for power in span for digit in digits]
    texts = [_round_duration(tick) if is_duration else f"{tick:,.9g}" for tick in ticks]
    return {"type": "log", "tickvals": ticks, "ticktext": texts}


def _label(text: str) -> str:
    """Plotly reads HTML in every label."""
    return escape(text, quote=False)


def _trace(plot: Plot) -> dict[str, Any]:
    trace = {
        "name": _label(plot.name),
        "x": [_label(x) if isinstance(x, str) else x for x in plot.xs],
        "y": plot.ys,
        "text": [_label(text) for text in plot.labels],
        "showlegend": plot.in_legend,
        "cliponaxis": False,  # Or a mark at 0 would be cut in half.
        **_style(plot),
    }
    if plot.ranges:
        ends = [(y or 0.0, low, high) for y, (low, high) in zip(plot.ys, plot.ranges, strict=True)]
        trace["error_y"] = {
            "array": [high - y for y, _, high in ends],
            "arrayminus": [y - low for y, low, _ in ends],
            "thickness": 1,
        }
    return trace


def _style(plot: Plot) -> dict[str, Any]:
    colour = {"color": plot.colour}
    match plot.mark:
        case Mark.DOTS:
            size = 4 if len(plot.xs) > _CROWD else 7
            return {"mode": "markers", "marker": {**colour, "size": size, "opacity": 0.7}}
        case Mark.STAR:
            return {"mode": "markers", "marker": {**colour, "size": 16, "symbol": "star"}}
        case Mark.CROSSES:
            cross = {**colour, "size": 11, "symbol": "x"}
            return {"mode": "markers", "marker": cross, "hoverinfo": "x+text"}
        case Mark.LINE:
            return {"mode": "lines", "line": colour}
        case Mark.DASHES:
            return {"mode": "lines", "line": {**colour, "dash": "dash"}}
        case Mark.JOINED_DOTS:
            return {"mode": "lines+markers", "line": colour}
        case Mark.AREA:
            fill = {"fill": "toself", "fillcolor": plot.colour, "opacity": 0.15}
            return {"mode": "none", "hoverinfo": "skip", **fill}
        case Mark.DURATION_BARS:
            texts = ["" if ms is None else duration(ms) for ms in plot.ys]
            above = {"text": texts, "textposition": "outside"}
            return {"type": "bar", "marker": colour, **above}
