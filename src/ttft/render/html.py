"""A report as one HTML file that opens offline, with Plotly inlined for its charts."""

import math
from html import escape
from typing import Any

import jinja2

from ttft.render.blocks import Report
from ttft.render.charts import RED, Axis, Chart, Mark, Plot
from ttft.units import duration

_CLEAR = "#0000"
_CROWD = 200  # More dots than this are drawn small.
_AXES: dict[Axis, dict[str, Any]] = {
    Axis.FITTED: {},
    Axis.FROM_ZERO: {"rangemode": "tozero"},
    Axis.LOG: {"type": "log", "minorloglabels": "complete"},  # 500, not a small 5.
    Axis.DOUBLING: {"type": "log", "dtick": math.log10(2), "tickformat": ".0f"},
    Axis.SHARE: {"tickformat": ".0%", "range": [0, 1.05]},
    Axis.PERCENTILE: {"range": [0, 101]},
}


def page_of(report: Report, is_live: bool = False) -> str:
    """A live page fetches itself anew, and loads `plotly_script` from plotly.js beside it."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ttft.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["duration"] = duration
    environment.filters["figure"] = _figure
    environment.filters["kind"] = lambda block: type(block).__name__
    template = environment.get_template("page.html")
    return template.render(report=report, is_live=is_live, plotly_script=plotly_script)


def plotly_script() -> str:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())


def _figure(chart: Chart) -> dict[str, Any]:
    layout: dict[str, Any] = {
        "xaxis": _axis(chart.x_title, chart.x_axis),
        "yaxis": _axis(chart.y_title, chart.y_axis),
        "margin": {"l": 56, "r": 12, "t": 8, "b": 44},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        "paper_bgcolor": _CLEAR,
        "plot_bgcolor": _CLEAR,
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#7a8394"},
    }
    if chart.target_ms is not None:
        line = {"color": RED, "dash": "dash", "width": 1.5}
        across = {"xref": "paper", "x0": 0, "x1": 1, "y0": chart.target_ms, "y1": chart.target_ms}
        layout["shapes"] = [
            {"type": "line", **across, "line": line, "name": "target", "showlegend": True}
        ]
    return {"data": [_trace(plot) for plot in chart.plots if plot.xs], "layout": layout}


def _axis(title: str, axis: Axis) -> dict[str, Any]:
    style = {"gridcolor": "#8a93a333", "zeroline": False, "automargin": True}
    return {"title": {"text": _label(title)}, **style, **_AXES[axis]}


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
            return {"type": "bar", "marker": colour, "texttemplate": "%{y:,.0f} ms"}
