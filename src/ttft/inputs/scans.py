"""Opening a CSV, JSON or Parquet table in DuckDB, with cells as text unless surely numbers."""

import contextlib
import csv
import io
import itertools
import json
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from duckdb import DuckDBPyConnection

from ttft.errors import InputError
from ttft.inputs.documents import from_first_value, json_values
from ttft.inputs.names import Kind, meaning_of
from ttft.record.file import open_text
from ttft.record.record import MARKS

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_SAMPLE_CHARS = 1 << 20
_MAX_COLUMNS = 512
_RARE_FIELDS = ("error", "retry_ms", "load_ms", "cached_tokens", "reasoning_tokens", *MARKS)


@dataclass(frozen=True, slots=True)
class Scan:
    source: str  # SQL
    headings: list[str]
    cells: list[str]  # SQL, one for each heading.
    has_decimal_commas: bool = False
    assumed_headings: int = 0  # The last few, which the sample did not show.
    numeric: frozenset[str] = frozenset()  # Headings whose cells are numbers rather than text.


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def scan(
    database: DuckDBPyConnection,
    path: Path,
    head: str,
    scratch: Path,
    is_header: Callable[[Sequence[str]], bool],
) -> Scan:
    # A name of our own, as DuckDB would read a path as a pattern or a URL.
    copy = scratch / "table"
    if head.startswith("PAR1"):
        try:
            copy.symlink_to(path.resolve())
        except OSError:
            shutil.copyfile(path, copy)
        return _parquet(database, copy)
    if "\0" in head or head.startswith("PK"):
        raise InputError(f"{path} is not text. Save a spreadsheet as CSV.")
    with open_text(path) as text, copy.open("w", encoding="utf-8", newline="") as clean:
        sample = (text.read(_SAMPLE_CHARS) + text.readline(_SAMPLE_CHARS)).lstrip("\ufeff")
        if re.match(r'\s*(\[\s*)?(\{\s*["}]|\]\s*$)', from_first_value(sample)):
            sample = re.sub(r"\n```\s*$", "\n", from_first_value(sample))
            found = _json(sample, path, copy)
        else:
            found, sample = _csv(sample, copy, is_header)
        clean.write(sample)
        shutil.copyfileobj(text, clean, 1 << 20)
    return found


def _parquet(database: DuckDBPyConnection, path: Path) -> Scan:
    source, headings, cells, numeric = f"read_parquet({literal(path)})", [], [], set()
    relation = database.sql(f"FROM {source}")
    for name, kind in zip(relation.columns, relation.types, strict=True):
        inner = [field for field, _ in kind.children] if kind.id == "struct" else []
        headings += [f"{name}.{field}" for field in inner] or [name]
        if kind.id in ("double", "float", "bigint", "integer"):
            numeric.add(name)
            cells.append(_identifier(name))
        else:
            paths = [f"{_identifier(name)}.{_identifier(f)}" for f in inner] or [_identifier(name)]
            cells += (f"CAST({each} AS VARCHAR)" for each in paths)
    return Scan(source, headings, cells, numeric=frozenset(numeric))


def _json(sample: str, path: Path, copy: Path) -> Scan:
    is_array, rows = sample.lstrip().startswith("["), list[object]()
    if not is_array:
        for line in sample.split("\n"):
            with contextlib.suppress(ValueError, RecursionError):
                rows.append(json.loads(line))
    is_lines = any(isinstance(row, dict) and row for row in rows)
    if not is_lines:
        try:
            for _, row in json_values(sample, path):
                rows.append(row)
        except InputError:
            if len(sample) < _SAMPLE_CHARS:
                raise
    # DuckDB's names ignore case, and so can't hold two that differ only in that.
    fields: dict[str, tuple[str, dict[str, str]]] = {}
    for row in rows:
        for name, value in row.items() if isinstance(row, dict) else ():
            inner = fields.setdefault(name.lower(), (name, {}))[1]
            inner |= {key.lower(): key for key in value if key} if isinstance(value, dict) else {}
    fields = dict(itertools.islice((pair for pair in fields.items() if pair[0]), _MAX_COLUMNS))
    # A rare field, such as an error, may first appear beyond the sample.
    assumed = {
        name: (name, dict[str, str]())
        for name in (_RARE_FIELDS if len(sample) >= _SAMPLE_CHARS else ())
        if name not in fields
    }
    # Numbers are read several times as fast if not taken through text, which a large file needs.
    numeric = _numeric_fields(rows) if is_lines and len(sample) >= _SAMPLE_CHARS else frozenset()
    types, headings, cells = [], [], []
    for name, inner in (fields | assumed).values():
        keys = [] if name in ("error", "failure") else list(inner.values())[:_MAX_COLUMNS]
        members = ", ".join(f"{_identifier(key)} VARCHAR" for key in keys)
        kind = f"STRUCT({members})" if keys else "DOUBLE" if name in numeric else "VARCHAR"
        types.append(f"{literal(name)}: {literal(kind)}")
        headings += [f"{name}.{key}" for key in keys] or [name]
        cells += [f"{_identifier(name)}.{_identifier(key)}" for key in keys] or [_identifier(name)]
    form = "'array'" if is_array else "'unstructured'"
    form = "'newline_delimited', ignore_errors = true" if is_lines else form
    source = f"read_json({literal(copy)}, columns = {{{', '.join(types)}}}, format = {form})"
    return Scan(source, headings, cells, assumed_headings=len(assumed), numeric=numeric)


def _numeric_fields(rows: list[object]) -> frozenset[str]:
    """But for ids and labels, which must keep their own spelling."""
    kinds: dict[str, set[type]] = {}
    for row in rows:
        for name, value in row.items() if isinstance(row, dict) else ():
            kinds.setdefault(name, set()).update([] if value is None else [type(value)])
    meanings = {
        name: meaning_of(name) for name, seen in kinds.items() if {*seen} <= {int, float} and seen
    }
    return frozenset(n for n, m in meanings.items() if m and m.kind not in (Kind.TEXT, Kind.FLAG))


def _csv(sample: str, copy: Path, is_header: Callable[[Sequence[str]], bool]) -> tuple[Scan, str]:
    """Titles and notes may stand above the header. Also returns the sample's text below it."""
    lines, widest = io.StringIO(sample), (",", list[str]())
    for line in itertools.islice(lines, _HEADER_WITHIN_LINES):
        splits = [
            (
                delimiter,
                [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])],
            )
            for delimiter in (_DELIMITERS if len(line) < 1 << 16 else "")
        ]
        splits.sort(key=lambda split: -len(split[1]))
        if found := next((split for split in splits if is_header(split[1])), None):
            widest = found
            break
        widest = max(widest, *splits[:1], widest, key=lambda split: len(split[1]))
    delimiter, headings = widest[0], widest[1][:_MAX_COLUMNS]
    # One more column catches a row with too many cells.
    cells = [f"c{place}" for place in range(len(headings) + 1)]
    columns = ", ".join(f"'{cell}': 'VARCHAR'" for cell in cells)
    single_delimiter = delimiter if len(headings) > 1 else "\x1f"
    source = (
        f"read_csv({literal(copy)}, columns = {{{columns}}}, "
        f"delim = {literal(single_delimiter)}, "
        "header = false, auto_detect = false, quote = '\"', escape = '\"', null_padding = true, "
        "strict_mode = false, parallel = false, max_line_size = 16777216)"
    )
    return Scan(source, [*headings, ""], cells, delimiter == ";"), lines.read()
