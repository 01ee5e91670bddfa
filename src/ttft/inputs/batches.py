"""A table's rows, some at a time, whatever kind of file holds them."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

SAMPLE_ROWS = 2000  # The first batch has this many, to show what the columns hold.
_BATCH_ROWS = 1000  # Their cells fit in the processor's cache.
_EDGE_ROWS = 12  # A sheet's summaries stand together, above or below the other rows.
_SUMMARY = re.compile(
    r"(?i)(grand |sub.?)?(totals?|sum|overall|average|avg|mean|median"
    r"|summe|gesamt|mittelwert|moyenne|promedio|итого|合計|合计)\.? ?(\(.*\))? ?:?"
)
# Alone, one of these may be a request's own value, as a reasoning effort of "max" is.
_STATISTIC = re.compile(r"(?i)(min(imum)?|max(imum)?|std\.? ?(d?ev)?|count)\.?:?")
_PERCENTILE = re.compile(r"(?i)p(50|75|90|95|99|99\.9)")
_WORD = re.compile(r"[^\W\d_]{2}")

_Row = TypeVar("_Row")


class Batch(NamedTuple):
    """Some rows, by column. A cell is text, a number or None, or whatever else JSON holds."""

    lines: Sequence[int]
    columns: dict[str, Sequence[Any]]
    overfull: Sequence[int] = ()  # Positions of the rows that have more cells than headings.
    has_semicolons: bool = False  # As where decimals have commas.


def batched(rows: Iterator[_Row]) -> Iterator[list[_Row]]:
    size = SAMPLE_ROWS
    while batch := list(itertools.islice(rows, size)):
        yield batch
        size = _BATCH_ROWS


def lines_in(blocks: Iterable[str]) -> Iterator[str]:
    unfinished = ""
    for block in blocks:
        *lines, unfinished = (unfinished + block).split("\n")
        yield from lines
    if unfinished:
        yield unfinished


def summary_rows(batch: Batch) -> dict[int, list[str]]:
    """The rows such as "Total", by position, each with its cells that hold words."""
    places = range(len(batch.lines))
    columns = [cells for cells in batch.columns.values() if isinstance(cells, Sequence)]
    found = {}
    for place in sorted({*places[:_EDGE_ROWS], *places[-_EDGE_ROWS:]}):
        labels = next((cells for cells in columns if _has_word(cells[place])), None)
        if labels is None or not _names_summary(labels[place].strip(), labels):
            continue
        if labels.count(labels[place]) == 1:  # A word that recurs in its column is a value.
            found[place] = [cells[place].strip() for cells in columns if _has_word(cells[place])]
    if len(found) == 1:
        return {place: words for place, words in found.items() if _SUMMARY.fullmatch(words[0])}
    return found


def _has_word(cell: object) -> bool:
    return isinstance(cell, str) and bool(_WORD.search(cell) or _PERCENTILE.fullmatch(cell))


def _names_summary(label: str, column: Sequence[Any]) -> bool:
    if _PERCENTILE.fullmatch(label):  # Unless it is one of the ids p1, p2 and so on.
        numbered = (cell for cell in map(str, column) if re.fullmatch(r"(?i)p\d+", cell))
        return all(map(_PERCENTILE.fullmatch, numbered))
    return bool(_SUMMARY.fullmatch(label) or _STATISTIC.fullmatch(label))
