"""The rows of a CSV, JSON or Parquet table, as people and spreadsheets save it."""

import contextlib
import functools
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ttft.errors import InputError
from ttft.inputs.batches import Batch, batched, lines_in
from ttft.inputs.delimited import Csv, IsHeader
from ttft.inputs.documents import from_first_value, values_in
from ttft.inputs.text import text_blocks

MAX_COLUMNS = 512
_PARQUET_BATCH_ROWS = 2 * 122_880  # Whole row groups, of the size that DuckDB writes.
_ROW_NUMBER = "file_row_number"
_JSON_ROWS = re.compile(r'(\[\s*)?(\{\s*["}]|\]\s*$)')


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
        return Csv(blocks, path, is_header).batches(keeps_empty_cells=True)
    if start.startswith("{") and any(map(_json_row, start.split("\n"))):
        return _json_line_batches(lines_in(blocks))
    return _json_batches(values_in(blocks, path))


def _json_line_batches(lines: Iterator[str]) -> Iterator[Batch]:
    """The fields seen so far are decoded several times as fast as objects of any shape."""
    first = 1
    names: tuple[str, ...] = ()
    for texts in batched(lines):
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
    for batch in batched(values):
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
