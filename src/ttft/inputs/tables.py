"""A CSV, JSON or Parquet table of marks or of TTFT figures."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from ttft.errors import InputError
from ttft.inputs import cells
from ttft.inputs.marks import derive_from_marks, mark_impossible, to_unix_seconds
from ttft.inputs.names import Kind, Meaning, meanings_of, plain_name, tells_ttft
from ttft.inputs.outcomes import add_failures
from ttft.inputs.scans import Scan, literal, scan
from ttft.record.record import MARKS
from ttft.record.stats import Floats
from ttft.record.table import TAG, TEXT, Columns, Labels
from ttft.record.tabulate import MAX_OWN_NAMES

_SETTINGS: dict[str, Any] = {"autoinstall_known_extensions": False, "memory_limit": "400MB"}
_EMPTY = ", ".join(f"'{text}'" for text in cells.EMPTY)
_MAX_LABEL_CHARS = 200
# Another column is a tag if its first rows hold this few short words, which keeps prompts out.
_TAG_SAMPLE_ROWS, _MAX_TAG_VALUES, _MAX_TAG_CHARS = 2000, 100, 48
_SECRET_OR_TEXT = ("key", "secret", "auth", "password", "prompt", "message", "text", "content")
_SECONDS_BELOW = 20


def read(
    path: Path, head: str, renames: Mapping[str, str], warnings: list[str], is_wide: bool
) -> Columns:
    with (
        tempfile.TemporaryDirectory() as scratch,
        duckdb.connect(config={**_SETTINGS, "temp_directory": scratch}) as database,
    ):
        try:
            database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
            table = scan(
                database,
                path,
                head,
                Path(scratch),
                lambda row: tells_ttft(meanings_of(row, renames)),
            )
            meanings = _meanings(path, table, renames)
            meanings |= _tags(database, table, meanings)
            _load(database, table, meanings)
            columns = _Reader(database, table, warnings).columns(meanings)
        except (duckdb.Error, OSError, EOFError) as error:
            reason = str(error).partition("\n")[0].replace(f"{scratch}/table", path.name)[:200]
            raise InputError(f"{path} can't be read as a table ({reason}).") from None
    if not len(columns.ids):
        raise InputError(f"{path} has no rows.")
    add_failures(columns)
    derive_from_marks(columns)
    return columns if is_wide else columns.compact()


def _meanings(path: Path, table: Scan, renames: Mapping[str, str]) -> dict[int, Meaning]:
    seen = table.headings[: len(table.headings) - table.assumed_headings]
    listed = ", ".join(name[:40] for name in seen[:24] if name) or "none"
    for theirs in renames.values():
        if plain_name(theirs) not in map(plain_name, seen):
            raise InputError(f"{path} has no column {theirs!r}. Its columns are: {listed}.")
    if not tells_ttft(meanings_of(seen, renames)):
        raise InputError(
            f"{path} tells no TTFT: it needs a column ttft_ms, or both request_received_at and "
            f"first_token_received_at. Its columns are: {listed}. Map them with "
            "--column ttft_ms=THEIRS (or ttft_s=, for seconds)."
        )
    return meanings_of(table.headings, renames)


def _tags(
    database: duckdb.DuckDBPyConnection, table: Scan, meanings: dict[int, Meaning]
) -> dict[int, Meaning]:
    others = [
        place
        for place, heading in enumerate(table.headings)
        if heading and place not in meanings
        if not any(word in heading.lower() for word in _SECRET_OR_TEXT)
    ]
    if not others:
        return {}
    picked = ", ".join(f"CAST({table.cells[place]} AS VARCHAR)" for place in others)
    rows = database.sql(f"SELECT {picked} FROM {table.source} LIMIT {_TAG_SAMPLE_ROWS}").fetchall()
    tags: dict[int, Meaning] = {}
    for place, column in zip(others, zip(*rows, strict=True), strict=False):
        values = set(filter(None, column))
        is_few = 0 < len(values) <= min(_MAX_TAG_VALUES, len(rows) / 4)
        if is_few and max(map(len, values)) <= _MAX_TAG_CHARS and len(tags) < MAX_OWN_NAMES:
            tags[place] = Meaning(TAG + table.headings[place], Kind.TEXT)
    return tags


def _load(database: duckdb.DuckDBPyConnection, table: Scan, meanings: dict[int, Meaning]) -> None:
    """Each number is `n<place>`, with its text in `t<place>` only if Python must read it."""
    picks, results = [], []
    for place, meaning in meanings.items():
        raw, number = f"r{place}", f"n{place}"
        picks.append(f"{table.cells[place]} AS {raw}")
        text = f"CASE WHEN lower(trim({raw})) NOT IN ({_EMPTY}) THEN trim({raw}) END"
        if meaning.kind in (Kind.TEXT, Kind.FLAG):
            results.append(f"CAST({raw} AS VARCHAR) AS t{place}")
            continue
        if table.headings[place] in table.numeric:
            results.append(f"CAST({raw} AS DOUBLE) AS n{place}, NULL::VARCHAR AS t{place}")
            continue
        value = f"TRY_CAST({raw} AS DOUBLE)"
        if meaning.kind is Kind.MOMENT:
            moment = f"epoch_us(TRY_CAST({raw} AS TIMESTAMPTZ)) / 1e6"
            value = f"CASE WHEN {raw} LIKE '____-__-__%:%' THEN {moment} ELSE {value} END"
        elif meaning.kind is Kind.COUNT or table.has_decimal_commas:  # The point may group digits.
            value = f"CASE WHEN {raw} NOT LIKE '%.___' THEN {value} END"
        picks.append(f"{value} AS {number}")
        results.append(f"{number}, CASE WHEN {number} IS NULL THEN {text} END AS t{place}")
    if table.headings[-1] == "":
        picks.append(f"{table.cells[-1]} AS extra")
    results.append(
        "trim(extra) <> '' AS is_ragged" if table.headings[-1] == "" else "false AS is_ragged"
    )
    is_row = "true"
    if table.headings[-1] == "":  # Blank rows, and a header that a joined file repeats, are none.
        first, filled = min(meanings), (f"trim(r{place}) <> ''" for place in meanings)
        is_row = (
            f"r{first} IS DISTINCT FROM {literal(table.headings[first])} AND "
            f"({' OR '.join(filled)})"
        )
    database.execute(
        f"CREATE TABLE t AS SELECT {', '.join(results)} "
        f"FROM (SELECT {', '.join(picks)} FROM {table.source}) WHERE {is_row}"
    )


class _Reader:
    """Fetches one column at a time, to keep memory low."""

    def __init__(
        self, database: duckdb.DuckDBPyConnection, table: Scan, warnings: list[str]
    ) -> None:
        self._database, self._table, self._warnings = database, table, warnings
        self._unit_ms: float | None = None

    def columns(self, meanings: dict[int, Meaning]) -> Columns:
        is_ragged = self._fetch("coalesce(is_ragged, false)")
        columns = Columns(self._ids(meanings), {})
        mark_impossible(columns, is_ragged, "more cells than headings")
        for place, meaning in meanings.items():
            if meaning.kind not in (Kind.TEXT, Kind.FLAG):
                self._add_numbers(columns, place, meaning)
            elif meaning.name != "id" and any((labels := self._labels(place, meaning)).names):
                if meaning.kind is Kind.TEXT:
                    columns.labels[meaning.name] = labels
                else:
                    truths = (n for n in labels.names if n and n.lower() in ("true", "1", "yes"))
                    columns.numbers[meaning.name] = labels.among(truths).astype(np.float32)
        return columns

    def _fetch(self, expression: str, condition: str = "true") -> NDArray[Any]:
        query = f"SELECT {expression} AS value FROM t WHERE {condition}"
        return np.asarray(self._database.sql(query).fetchnumpy()["value"])

    def _ids(self, meanings: dict[int, Meaning]) -> NDArray[Any]:
        own = next((f"t{place}" for place, m in meanings.items() if m.name == "id"), "NULL")
        return self._fetch(f"coalesce({own}, 'row ' || (rowid + 1))").astype(TEXT)

    def _labels(self, place: int, meaning: Meaning) -> Labels:
        query = (
            f"SELECT hash(t{place}), any_value(t{place}), min(rowid) FROM t GROUP BY 1 ORDER BY 3"
        )
        hashes, texts, _ = zip(*self._database.sql(query).fetchall() or [(0, None, 0)], strict=True)
        if texts == (None,):
            return Labels(np.zeros(0, np.int32), [None])
        known = np.array(hashes, np.uint64)
        order = np.argsort(known)
        found = order[np.searchsorted(known[order], self._fetch(f"hash(t{place})"))]
        cleaned = Labels.of([_label(text, meaning.name) for text in texts])
        return Labels(cleaned.codes[found], cleaned.names)

    def _add_numbers(self, columns: Columns, place: int, meaning: Meaning) -> None:
        counted = self._database.sql(f"SELECT count(n{place}), count(t{place}) FROM t").fetchall()[
            0
        ]
        if not any(counted):
            return
        values: Floats = self._fetch(f"coalesce(n{place}, 'nan')").copy()
        if counted[1]:
            rows, texts = (self._fetch(c, f"t{place} IS NOT NULL") for c in ("rowid", f"t{place}"))
            has_points = bool((values[~np.isnan(values)] % 1).any())
            values[rows] = self._read_cells(texts.tolist(), meaning, has_points)
            is_unread = np.zeros(len(values), np.bool_)
            is_unread[rows] = np.isnan(values[rows])
            if is_unread.mean() > 0.9 and meaning.name not in ("ttft_ms", *MARKS):
                heading = self._table.headings[place][:40]
                self._warnings.append(f"The column {heading!r} is not read as {meaning.name}.")
                return
            mark_impossible(columns, is_unread, f"an unreadable {self._table.headings[place][:40]}")
        values[np.isinf(values)] = np.nan
        if meaning.kind is Kind.MOMENT:
            values = to_unix_seconds(values, meaning.unit_ms)
        elif meaning.kind is Kind.DURATION:
            values *= meaning.unit_ms or self._guess_unit_ms(values, place, meaning)
        columns.numbers[meaning.name] = values

    def _read_cells(self, texts: list[str], meaning: Meaning, has_points: bool) -> Floats:
        if meaning.kind is Kind.COUNT:
            return np.array(cells.counts(texts))
        has_commas = self._table.has_decimal_commas and not has_points
        has_commas &= any("," in text for text in texts)
        values = np.array(cells.numbers(texts, has_commas, meaning.unit_ms or 1.0))
        if meaning.kind is Kind.MOMENT:
            spelled = np.flatnonzero(np.isnan(values))
            values[spelled] = cells.spelled_moments([texts[row] for row in spelled])
        return values

    def _guess_unit_ms(self, values: Floats, place: int, meaning: Meaning) -> float:
        """Columns without a unit share the one that suits the first of them."""
        if self._unit_ms is None:
            positive = values[values > 0]
            is_seconds = bool(len(positive)) and float(np.median(positive)) < _SECONDS_BELOW
            self._unit_ms, heading = 1000.0 if is_seconds else 1.0, self._table.headings[place][:40]
            unit, other = ("seconds", "ms") if is_seconds else ("milliseconds", "s")
            self._warnings.append(
                f"The column {heading!r} names no unit, and is read as {unit}. If that is wrong, "
                f"add --column {meaning.name.removesuffix('_ms')}_{other}={heading}."
            )
        return self._unit_ms


def _label(text: str | None, name: str) -> str | None:
    text = (text or "").strip()
    if text.lower() in cells.EMPTY and not (name == "region" and text.lower() == "na"):
        return None
    if name == "tools":
        parts = text.strip("[]").replace(";", ",").replace("|", ",").split(",")
        text = ",".join(part.strip(" '\"") for part in parts)
    # An export's guard against formulas is not part of the text.
    return (text[1:] if text[:2] in ("'=", "'+", "'-", "'@") else text)[:_MAX_LABEL_CHARS]
