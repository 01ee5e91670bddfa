"""The rows of a CSV, JSON or Parquet table, as people and spreadsheets save it."""

import contextlib
import csv
import functools
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from ttft.errors import InputError
from ttft.inputs.documents import from_first_value, values_in
from ttft.inputs.names import plain_name
from ttft.inputs.text import text_blocks
from ttft.record.file import MAX_LINE_CHARS

MAX_COLUMNS = 512
SAMPLE_ROWS = 2000  # The first batch has this many, to show what the columns hold.
_BATCH_ROWS = 1000  # Their cells fit in the processor's cache.
_PARQUET_BATCH_ROWS = 2 * 122_880  # Whole row groups, of the size that DuckDB writes.
_ROW_NUMBER = "file_row_number"
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_MAX_HEADER_CHARS = 1 << 16
_JSON_ROWS = re.compile(r'(\[\s*)?(\{\s*["}]|\]\s*$)')
_MARKDOWN_FENCE = "```"

_Row = TypeVar("_Row")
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
        self._line = 0  # The number of the last that was read.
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

    def batches(self) -> Iterator[Batch]:
        """The first has only the headings."""
        yield Batch([], dict.fromkeys(self.headings, ()))
        if not self.has_header:
            return
        for texts in _batched(self._lines):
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
        for batch in self.batches():
            if batch.overfull:
                raise InputError(
                    f"{self._path}, line {batch.lines[batch.overfull[0]]}: more cells than the "
                    f"{len(self.headings)} headings. Quote a value that holds {self.delimiter!r}."
                )
            columns = {plain_name(heading): cells for heading, cells in batch.columns.items()}
            for place, line in enumerate(batch.lines):
                yield line, {name: cells[place].strip() for name, cells in columns.items()}


def _batched(rows: Iterator[_Row]) -> Iterator[list[_Row]]:
    size = SAMPLE_ROWS
    while batch := list(itertools.islice(rows, size)):
        yield batch
        size = _BATCH_ROWS


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(
        csv.reader([line.lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True), []
    )
    return [cell.strip() for cell in cells]


def _lines(blocks: Iterable[str]) -> Iterator[str]:
    unfinished = ""
    for block in blocks:
        *lines, unfinished = (unfinished + block).split("\n")
        yield from lines
    if unfinished:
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
        return Csv(blocks, path, is_header).batches()
    if start.startswith("{") and any(map(_json_row, start.split("\n"))):
        return _json_line_batches(_lines(blocks))
    return _json_batches(values_in(blocks, path))


def _json_line_batches(lines: Iterator[str]) -> Iterator[Batch]:
    """The fields seen so far are decoded several times as fast as objects of any shape."""
    first = 1
    names: tuple[str, ...] = ()
    for texts in _batched(lines):
        numbers: Sequence[int] = range(first, first + len(texts))
        first += len(texts)
        try:
            rows = map(msgspec.structs.astuple, map(_row_decoder(names).decode, texts))
            columns = dict[str, Sequence[Any]](zip(names, zip(*rows, strict=True), strict=True))
        except (ValueError, RecursionError):
            kept = {
                n: text for n, text in zip(numbers, texts, strict=True) if from_first_value(text)
            }
            numbers, columns = list(kept), _by_field(list(map(_json_row, kept.values())))
            names = tuple(dict.fromkeys([*names, *columns]))[:MAX_COLUMNS]
        yield Batch(numbers, _flattened(columns))


@functools.lru_cache(1)
def _row_decoder(names: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    """It refuses a row that has any other field."""
    renames = {f"field_{place}": name for place, name in enumerate(names)}
    fields = [(field, Any, None) for field in renames]
    row = msgspec.defstruct("Row", fields, rename=renames, forbid_unknown_fields=True)
    return msgspec.json.Decoder(row)


def _json_row(line: str) -> dict[str, Any]:
    """Slower, but takes the NaN that Python writes. A broken line is a row that tells nothing."""
    try:
        row = json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}


def _json_batches(values: Iterator[tuple[int, object]]) -> Iterator[Batch]:
    for batch in _batched(values):
        lines, rows = zip(*batch, strict=True)
        yield Batch(lines, _flattened(_by_field(_objects(rows))))


def _objects(values: Iterable[object]) -> list[dict[str, Any]]:
    return [value if isinstance(value, dict) else {} for value in values]


def _by_field(objects: list[dict[str, Any]]) -> dict[str, Sequence[Any]]:
    layouts = dict.fromkeys(map(tuple, objects))
    names = list(dict.fromkeys(itertools.chain.from_iterable(layouts)))[:MAX_COLUMNS]
    if len(layouts) == 1:
        return dict(zip(names, zip(*map(dict.values, objects), strict=True), strict=False))
    return {name: [each.get(name) for each in objects] for name in names}


def _flattened(columns: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """An error stays whole, as any object there means a failure."""
    flat: dict[str, Sequence[Any]] = {}
    for name, cells in columns.items():
        if (
            isinstance(cells, Sequence)
            and dict in set(map(type, cells))
            and name not in ("error", "failure")
        ):
            inner = _by_field(_objects(cells))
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
            # With an offset, DuckDB would decode all the rows that it skips.
            can_seek = _ROW_NUMBER not in table.columns
            if can_seek:
                table = database.read_parquet(str(link), file_row_number=True)
            for start in range(0, max(count, 1), _PARQUET_BATCH_ROWS):
                stop = min(start + _PARQUET_BATCH_ROWS, count)
                if can_seek:
                    part = table.filter(f"{_ROW_NUMBER} >= {start} AND {_ROW_NUMBER} < {stop}")
                else:
                    part = table.limit(stop - start, offset=start)
                arrays = part.fetchnumpy()
                arrays.pop(_ROW_NUMBER, None)
                rows = range(start + 1, stop + 1)
                yield Batch(rows, _flattened({name: _cells(each) for name, each in arrays.items()}))
        except duckdb.Error as error:
            reason = str(error).partition("\n")[0].replace(str(link), path.name)[:200]
            raise InputError(f"{path} can't be read as a table ({reason}).") from None


def _cells(array: Any) -> Any:
    """Numbers stay in their array, where a masked one is unknown."""
    if array.dtype.kind == "M":
        array = array.astype("datetime64[us]")  # A finer unit would be listed as a number.
    return array if array.dtype.kind in "fiu" else array.tolist()
