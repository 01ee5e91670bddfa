"""The rows of a CSV, JSON or Parquet table, as people and spreadsheets save it."""

import contextlib
import csv
import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ttft.errors import InputError
from ttft.inputs.documents import from_first_value, values_in
from ttft.inputs.names import plain_name
from ttft.inputs.text import text_blocks
from ttft.record.file import MAX_LINE_CHARS

MAX_COLUMNS = 512
_BATCH_ROWS = 2000
_PARQUET_BATCH_ROWS = 200_000
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_MAX_HEADER_CHARS = 1 << 16
_JSON_ROWS = re.compile(r'(\[\s*)?(\{\s*["}]|\]\s*$)')
_MARKDOWN_FENCE = "```"

IsHeader = Callable[[Sequence[str]], bool]


class Batch(NamedTuple):
    """Some rows, by column. A cell is text, a number or None, or whatever else JSON holds."""

    lines: Sequence[int]
    columns: dict[str, Sequence[Any]]
    overfull: Sequence[int] = ()  # Positions of the rows that have more cells than headings.
    has_semicolons: bool = False  # As where decimals have commas.


class Csv:
    """Titles and notes may stand above the header. Failing one, the widest line stands in."""

    def __init__(self, blocks: Iterable[str], path: Path, is_header: IsHeader) -> None:
        self._path, self._lines = path, _lines(blocks)
        self._header_line, self.delimiter = 0, ","
        self.headings: list[str] = []
        self.has_header = False
        for line in itertools.islice(self._lines, _HEADER_WITHIN_LINES):
            self._header_line += 1
            if "\0" in line:
                raise InputError(f"{path} is not a text file. Save a spreadsheet as CSV.")
            splits = {each: _split(line[:_MAX_HEADER_CHARS], each) for each in _DELIMITERS}
            for delimiter, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
                self.has_header = is_header(cells)
                if self.has_header or len(cells) > len(self.headings):
                    self.delimiter, self.headings = delimiter, cells
                if self.has_header:
                    return

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each with its line. A row is as wide as the header, or wider if it holds more."""
        width, first_heading = len(self.headings), self.headings[0]
        csv.field_size_limit(MAX_LINE_CHARS)
        reader = csv.reader(
            self._lines, delimiter=self.delimiter, skipinitialspace=width > 1, strict=True
        )
        line = first_line = self._header_line + 1
        try:
            for cells in reader:
                is_usual = len(cells) == width > 1 and cells[0].strip() not in ("", first_heading)
                if row := cells if is_usual else self._mended(cells):
                    yield line, row
                line = first_line + reader.line_num
        except csv.Error as error:
            raise InputError(f"{self._path}, line {line}: not valid CSV ({error}).") from None

    def _mended(self, cells: list[str]) -> list[str] | None:
        """None for a blank row, or a header that a joined file repeats."""
        width = len(self.headings)
        texts = [cell.strip().lstrip("\ufeff") for cell in cells]
        if not any(texts) or texts in (self.headings, [_MARKDOWN_FENCE]):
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
        names = [plain_name(heading) for heading in self.headings]
        for line, cells in self.rows():
            if len(cells) > len(names):
                raise InputError(
                    f"{self._path}, line {line}: {len(cells)} cells under {len(names)} headings. "
                    f"Quote a value that holds {self.delimiter!r}."
                )
            yield line, dict(zip(names, map(str.strip, cells), strict=True))


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(
        csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True), []
    )
    return [cell.strip() for cell in cells]


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    unfinished = ""
    for block in blocks:
        lines, newline, unfinished = (unfinished + block).rpartition("\n")
        yield from io.StringIO(lines + newline)
    yield unfinished


def is_parquet(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"PAR1"
    return False


def read_batches(path: Path, is_header: IsHeader) -> Iterator[Batch]:
    """Of a file of any size. In JSON a column may come and go, and `a.b` is the field b of a."""
    if is_parquet(path):
        return _parquet_batches(path)
    blocks = text_blocks(path)
    head = next(blocks, "")
    blocks = itertools.chain([head], blocks)
    start = from_first_value(head)
    if not _JSON_ROWS.match(start):
        return _csv_batches(Csv(blocks, path, is_header))
    if start.startswith("{") and any(map(_json_row, start.split("\n"))):
        lines = enumerate(_lines(blocks), 1)
        return _json_batches(
            (number, row)
            for number, line in lines
            if (row := _json_row(line)) or from_first_value(line)
        )
    values = values_in(blocks, path)
    return _json_batches((line, row if isinstance(row, dict) else {}) for line, row in values)


def _csv_batches(table: Csv) -> Iterator[Batch]:
    yield Batch([], dict.fromkeys(table.headings, ()))
    rows = table.rows() if table.has_header else iter(())
    while batch := list(itertools.islice(rows, _BATCH_ROWS)):
        lines, cells = zip(*batch, strict=True)
        columns: dict[str, Sequence[Any]] = {}
        for heading, column in zip(table.headings, zip(*cells, strict=False), strict=False):
            columns.setdefault(heading, column)
        overfull = [place for place, row in enumerate(cells) if len(row) > len(table.headings)]
        yield Batch(lines, columns, overfull, has_semicolons=table.delimiter == ";")


def _json_row(line: str) -> dict[str, Any]:
    """Empty for a broken line, which is then counted among the rows that tell nothing."""
    try:
        row = msgspec.json.decode(line)
    except (ValueError, RecursionError):
        try:  # Python's own is slower, but takes the NaN that it writes.
            row = json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError):
            return {}
    return row if isinstance(row, dict) else {}


def _json_batches(rows: Iterator[tuple[int, dict[str, Any]]]) -> Iterator[Batch]:
    while batch := list(itertools.islice(rows, _BATCH_ROWS)):
        lines, objects = zip(*batch, strict=True)
        yield Batch(lines, _flattened(_by_field(objects)))


def _by_field(objects: Sequence[dict[str, Any]]) -> dict[str, Sequence[Any]]:
    names = itertools.islice(dict.fromkeys(itertools.chain.from_iterable(objects)), MAX_COLUMNS)
    return {name: [each.get(name) for each in objects] for name in names}


def _flattened(columns: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """An error stays whole, as any object there means a failure."""
    flat = {}
    for name, cells in columns.items():
        if (
            isinstance(cells, list)
            and dict in map(type, cells)
            and name not in ("error", "failure")
        ):
            inner = _by_field([cell if isinstance(cell, dict) else {} for cell in cells])
            flat |= {f"{name}.{key}": values for key, values in inner.items()}
        else:
            flat[name] = cells
    return flat


def _parquet_batches(path: Path) -> Iterator[Batch]:
    import duckdb

    settings: dict[str, Any] = {"autoinstall_known_extensions": False, "memory_limit": "400MB"}
    with tempfile.TemporaryDirectory() as scratch, duckdb.connect(config=settings) as database:
        # A name of our own, as DuckDB would read a path as a pattern or a URL.
        link = Path(scratch) / "table"
        try:
            link.symlink_to(path.resolve())
        except OSError:
            shutil.copyfile(path, link)
        try:
            database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            table = database.read_parquet(str(link))
            count = len(table)
            for start in range(0, max(count, 1), _PARQUET_BATCH_ROWS):
                arrays = table.limit(_PARQUET_BATCH_ROWS, offset=start).fetchnumpy()
                rows = range(start + 1, min(start + _PARQUET_BATCH_ROWS, count) + 1)
                yield Batch(rows, _flattened({name: _cells(each) for name, each in arrays.items()}))
        except duckdb.Error as error:
            reason = str(error).partition("\n")[0].replace(str(link), path.name)[:200]
            raise InputError(f"{path} can't be read as a table ({reason}).") from None


def _cells(array: Any) -> Any:
    """Numbers stay in their array, where a masked one is unknown."""
    if array.dtype.kind == "M":
        array = array.astype("datetime64[us]")  # A finer unit would be listed as a number.
    return array if array.dtype.kind in "fiu" else array.tolist()
