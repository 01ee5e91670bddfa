"""A report as one HTML file that opens offline, with Plotly inlined for its charts."""

import hashlib
from collections.abc import Collection
from functools import cache

import jinja2

from ttft.render.blocks import Block, Report
from ttft.render.plotly_figure import figure_of
from ttft.render.prose import pieces_of
from ttft.units import duration

_DIGEST_BYTES = 5


def page_of(report: Report, is_live: bool = False) -> str:
    """A live page keeps fetching `update_of`. It loads `plotly_script` from plotly.js."""
    return _written(report, extent="page", is_live=is_live)


def update_of(report: Report, known_digests: Collection[str]) -> str:
    """For a live page, without the charts and turns that it says it has."""
    return _written(report, extent="main", is_live=True, known_digests=frozenset(known_digests))


def fragment_of(blocks: list[Block]) -> str:
    """For a live page to put into a row that was opened."""
    return _written(Report("", "", blocks, []), extent="blocks", is_live=True)


def _written(
    report: Report, extent: str, is_live: bool, known_digests: frozenset[str] = frozenset()
) -> str:
    return _template().render(
        report=report,
        extent=extent,
        is_live=is_live,
        known_digests=known_digests,
        plotly_script=plotly_script,
    )


def _digest(shown: object) -> str:
    return hashlib.blake2b(repr(shown).encode(), digest_size=_DIGEST_BYTES).hexdigest()


@cache
def _template() -> jinja2.Template:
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
    environment.filters["digest"] = _digest
    return environment.get_template("page.html")


def plotly_script() -> str:
    from plotly.offline import get_plotlyjs

    return str(get_plotlyjs())
