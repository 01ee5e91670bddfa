"""A report as one HTML file that opens offline, with Plotly inlined for its charts."""

import jinja2

from ttft.render.blocks import Report
from ttft.render.plotly_figure import figure_of
from ttft.render.prose import pieces_of
from ttft.units import duration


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
    environment.filters["figure"] = figure_of
    environment.filters["pieces"] = pieces_of
    environment.filters["kind"] = lambda block: type(block).__name__
    template = environment.get_template("page.html")
    return template.render(report=report, is_live=is_live, plotly_script=plotly_script)


def plotly_script() -> str:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())
