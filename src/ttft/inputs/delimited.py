"""The rows of a CSV file, as people and spreadsheets save it."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ttft.errors import InputError
from ttft.inputs.batches import Batch, batched, lines_in, summary_rows
from ttft.inputs.names import plain_name
from ttft.record.record import MAX_LINE_CHARS

_DELIMITERS = ",;\t|"
_MOST_STRAY_BLANK_LINES = 4
_HEADER_WITHIN_LINES = 50
_MAX_HEADER_CHARS = 1 << 16
_MARKDOWN_FENCE = "```"

IsHeader = Callable[[Sequence[str]], bool]


class Csv:
    """Titles and notes may stand above the header. Failing one, the widest line stands in."""

    def __init__(self, blocks: Iterable[str], path: Path, is_header: IsHeader) -> None:
        self._path, self._lines = path, lines_in(blocks)
        self._line = 0  # The number of the last that was read.
        self._keeps_blank_lines = False
        self.delimiter = ","
        self.headings: list[str] = []
        self.has_header = False
        for line in itertools.islice(self._lines, _HEADER_WITHIN_LINES):
            self._line += 1
            if "\0" in line:
                raise InputError(f"{path} is not a text file. Save a spreadsheet as CSV.")
            splits = {each: _split(line[:_MAX_HEADER_CHARS], each) for each in _DELIMITERS}
            for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
                self.has_header = is_header(cells)
                if self.has_header or len(cells) > len(self.headings):
                    self.delimiter, self.headings = delimiter, cells
                if self.has_header:
                    # A line that begins with one of these may be no row.
                    self._suspect_cells = {"", cells[0], "\ufeff" + cells[0], _MARKDOWN_FENCE}
                    return

    def batches(self, keeps_empty_cells: bool = False) -> Iterator[Batch]:
        """The first has only the headings. With one column, an empty cell is a blank line."""
        if keeps_empty_cells and len(self.headings) == 1:
            self._keeps_blank_lines = True
            self._lines = _without_blank_end(self._lines)
        yield Batch([], dict.fromkeys(self.headings, ()))
        if not self.has_header:
            return
        for texts in batched(self._lines):
            yield self._plain_batch(texts) or self._parsed_batch(texts)

    def _plain_batch(self, texts: list[str]) -> Batch | None:
        """Lines with no quotes and nothing amiss, as most are, split several times as fast."""
        # Each line's end is a cell of its own, so that a row of another width shows.
        whole = f"{self.delimiter}\n{self.delimiter}".join([*texts, ""])
        if '"' in whole:
            return None
        cells, stride = whole.split(self.delimiter), len(self.headings) + 1
        cells.pop()
        *columns, ends = (cells[place::stride] for place in range(stride))
        if ends != ["\n"] * len(texts):
            return None
        if self._suspect_cells.intersection(map(str.strip, columns[0])):
            return None
        lines = range(self._line + 1, self._line + 1 + len(texts))
        self._line += len(texts)
        return self._batch(lines, columns)

    def _parsed_batch(self, texts: list[str]) -> Batch:
        """It reads on past the last line if that ends inside quotes."""
        width, start, rows = len(self.headings), self._line, {}
        csv.field_size_limit(MAX_LINE_CHARS)
        ended = (text + "\n" for text in itertools.chain(texts, self._lines))
        reader = csv.reader(
            ended, delimiter=self.delimiter, skipinitialspace=width > 1, strict=True
        )
        try:
            while reader.line_num < len(texts):
                if row := self._mended(next(reader)):
                    rows[self._line + 1] = row
                self._line = start + reader.line_num
        except csv.Error as error:
            place = f"{self._path}, line {self._line + 1}"
            raise InputError(f"{place}: not valid CSV ({error}).") from None
        overfull = [place for place, row in enumerate(rows.values()) if len(row) > width]
        return self._batch(list(rows), zip(*rows.values(), strict=False), overfull)

    def _batch(
        self, lines: Sequence[int], cells: Iterable[Sequence[str]], overfull: Sequence[int] = ()
    ) -> Batch:
        columns: dict[str, Sequence[Any]] = {}
        for heading, column in zip(self.headings, cells, strict=False):
            columns.setdefault(heading, column)
        return Batch(lines, columns, overfull, has_semicolons=self.delimiter == ";")

    def _mended(self, cells: list[str]) -> list[str] | None:
        """None for a blank row, or a header that a joined file repeats."""
        width = len(self.headings)
        if len(cells) == width and cells[0].strip() not in self._suspect_cells:
            return cells
        texts = [cell.strip().lstrip("\ufeff") for cell in cells]
        if not any(texts):
            return [""] if self._keeps_blank_lines else None
        if texts in (self.headings, [_MARKDOWN_FENCE]):
            return None
        if width == 1:
            return [self.delimiter.join(cells)]
        return cells if any(texts[width:]) else (cells + [""] * width)[:width]

    def named_rows(self, wanted: str) -> Iterator[tuple[int, dict[str, Any]]]:
        """Cells by the plain name of their heading, for a file in which every row must be right."""
        if not self.has_header:
            raise InputError(
                f"{self._path}, line 1: found no header row with the columns {wanted}."
            )
        for batch in self.batches():
            if batch.overfull:
                raise InputError(
                    f"{self._path}, line {batch.lines[batch.overfull[0]]}: more cells than the "
                    f"{len(self.headings)} headings. Quote a value that holds {self.delimiter!r}."
                )
            for place, (label, *other_words) in summary_rows(batch).items():
                if not other_words:
                    raise InputError(
                        f"{self._path}, line {batch.lines[place]}: the row {label[:40]!r} sums up "
                        "the others, and is no request. Delete it."
                    )
            columns = {plain_name(heading): cells for heading, cells in batch.columns.items()}
            for place, line in enumerate(batch.lines):
                yield line, {name: cells[place].strip() for name, cells in columns.items()}


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(
        csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True), []
    )
    return [cell.strip() for cell in cells]


def _without_blank_end(lines: Iterator[str]) -> Iterator[str]:
    """Editors leave a few blank lines at the end. More may be requests with no answer."""
    blanks = 0
    for line in lines:
        if line.strip():
            yield from itertools.repeat("", blanks)
            yield line
            blanks = 0
        else:
            blanks += 1
    if blanks > _MOST_STRAY_BLANK_LINES:
        yield from itertools.repeat("", blanks)
