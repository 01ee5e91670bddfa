"""Any CSV, JSON or Parquet table of marks or of TTFT figures, going by its headings."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ttft.errors import InputError
from ttft.inputs import cells, times
from ttft.inputs.formats.file import InputFile, collector_paused
from ttft.inputs.marks import derive_from_marks, mark_impossible
from ttft.inputs.names import Kind, Meaning, meanings_of, plain_name, tells_ttft
from ttft.inputs.outcomes import add_cache_hits, add_failures
from ttft.inputs.tables import MAX_COLUMNS, SAMPLE_ROWS, Batch, is_parquet, read_batches
from ttft.record.record import MARKS
from ttft.record.stats import Floats
from ttft.record.table import TAG, TEXT, Columns, Labels, joined
from ttft.record.tabulate import MAX_OWN_NAMES

_MAX_LABEL_CHARS = 200
# Another column is a tag if its first rows hold a few short words, which keeps prompts out.
_MAX_TAG_VALUES = 100
_MIN_ROWS_A_TAG_VALUE = 4
_MAX_TAG_CHARS = 48
_SECRET_OR_TEXT = ("key", "secret", "auth", "password", "prompt", "message", "text", "content")
# The conditions of an experiment, by which people also group and export their rows.
_ALSO_TAGS = ("concurrency", "cache_hit")
# A median wait below this is likelier in seconds than in milliseconds.
_SECONDS_BELOW = 20
# A column with more unreadable cells than this means something else than its heading suggests.
_MOST_UNREAD_SHARE = 0.9


def recognises(file: InputFile) -> bool:
    return True


def read(file: InputFile) -> Columns:
    sheet = _Sheet(file)
    batches = read_batches(file.path, lambda row: tells_ttft(meanings_of(row, file.renames)))
    with collector_paused():
        for batch in batches:
            sheet.add(batch)
    columns = sheet.columns()
    add_failures(columns)
    add_cache_hits(columns)
    derive_from_marks(columns)
    return columns if file.is_wide else columns.compact()


class _OddCell(NamedTuple):
    """One that is no plain number, and waits for its whole column to show how it is written."""

    row: int
    line: int
    text: str


class _Sheet:
    """Gathers the columns that mean something, under their own headings until all are known."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._headings: list[str] = []
        self._meanings: dict[str, Meaning] = {}
        self._tags: dict[str, Meaning] = {}
        self._parts: list[Columns] = []
        self._odd: dict[str, list[_OddCell]] = defaultdict(list)
        self._count = 0
        self._has_semicolons = False
        self._unit_ms: float | None = None

    def add(self, batch: Batch) -> None:
        if new := [heading for heading in batch.columns if heading not in self._headings]:
            self._headings = [*self._headings, *new][:MAX_COLUMNS]
            self._meanings = meanings_of(self._headings, self._file.renames)
        if not batch.lines:
            return
        if not self._parts:
            self._tags = _tags(batch, self._meanings)
        self._has_semicolons = batch.has_semicolons
        part = Columns(np.zeros(len(batch.lines), TEXT), {})
        if batch.overfull:
            is_overfull = np.isin(np.arange(len(batch.lines)), batch.overfull)
            mark_impossible(part, is_overfull, "more cells than headings")
        for heading, meaning in (*self._tags.items(), *self._meanings.items()):
            if (column := batch.columns.get(heading)) is None:
                continue
            if meaning.name == "id":
                part.ids = np.array(_texts(column), TEXT)
            elif meaning.kind in (Kind.TEXT, Kind.FLAG):
                codes, texts = Labels.of(_texts(column))
                cleaned = Labels.of([_label(text, meaning.name) for text in texts])
                part.labels[meaning.name] = Labels(cleaned.codes[codes], cleaned.names)
            else:
                part.numbers[heading] = self._plain_numbers(batch, heading, meaning.kind)
        self._parts.append(part)
        self._count += len(batch.lines)

    def _plain_numbers(self, batch: Batch, heading: str, kind: Kind) -> Floats:
        column = batch.columns[heading]
        may_group = kind is Kind.COUNT or batch.has_semicolons
        values = cells.plain_numbers(column, is_time=kind is Kind.MOMENT, may_group=may_group)
        if not isinstance(column, np.ndarray):
            for place in filter(column.__getitem__, np.flatnonzero(np.isnan(values)).tolist()):
                text = str(column[place]).strip()
                if text.lower() not in cells.EMPTY:
                    self._odd[heading].append(
                        _OddCell(self._count + place, batch.lines[place], text)
                    )
        values[np.isinf(values)] = np.nan
        return values

    def columns(self) -> Columns:
        self._check_headings()
        if not self._parts:
            raise InputError(f"{self._file.path} has no rows.")
        columns = joined(self._parts)
        unnamed = np.flatnonzero(columns.ids == "")
        columns.ids[unnamed] = np.strings.add("row ", (unnamed + 1).astype(TEXT))
        columns.labels = {name: each for name, each in columns.labels.items() if any(each.names)}
        by_heading, columns.numbers = columns.numbers, {}
        self._read_odd_cells(by_heading)
        for heading, meaning in self._meanings.items():
            if heading in by_heading:
                self._add_numbers(columns, heading, by_heading.pop(heading))
            elif meaning.kind is Kind.FLAG and (labels := columns.labels.pop(meaning.name, None)):
                truths = (n for n in labels.names if n and n.lower() in ("true", "1", "yes"))
                columns.numbers[meaning.name] = labels.among(truths).astype(np.float32)
        return columns

    def _check_headings(self) -> None:
        path = self._file.path
        listed = ", ".join(name[:40] for name in self._headings[:24] if name) or "none"
        for theirs in self._file.renames.values():
            if plain_name(theirs) not in map(plain_name, self._headings):
                raise InputError(f"{path} has no column {theirs!r}. Its columns are: {listed}.")
        if not tells_ttft(self._meanings):
            raise InputError(
                f"{path} tells no TTFT: it needs a column ttft_ms, or both request_received_at and "
                f"first_token_received_at. Its columns are: {listed}. Map them with "
                "--column ttft_ms=THEIRS (or ttft_s=, for seconds)."
            )

    def _read_odd_cells(self, by_heading: dict[str, Floats]) -> None:
        dates: list[tuple[Floats, _OddCell]] = []
        for heading, meaning in self._meanings.items():
            if not (odd := self._odd.get(heading)):
                continue
            values, texts = by_heading[heading], [cell.text for cell in odd]
            if meaning.kind is Kind.COUNT:
                found = cells.counts(texts)
            else:
                has_points = (values % 1 > 0).any()
                has_commas = any("," in text for text in texts)
                is_european = self._has_semicolons and has_commas and not has_points
                found = cells.numbers(texts, is_european, meaning.unit_ms or 1.0)
            values[[cell.row for cell in odd]] = found
            if meaning.kind is Kind.MOMENT:
                dates += ((values, cell) for cell in odd if math.isnan(values[cell.row]))
        moments = [
            h for h, m in self._meanings.items() if m.kind is Kind.MOMENT and h in by_heading
        ]
        unit = "row" if is_parquet(self._file.path) else "line"
        spelled = times.spelled_times(
            [cell.text for _, cell in dates],
            lambda place: f"{self._file.path}, {unit} {dates[place][1].line}",
            has_others=not all(np.isnan(by_heading[heading]).all() for heading in moments),
        )
        for (values, cell), seconds in zip(dates, spelled.seconds, strict=True):
            values[cell.row] = seconds
        if spelled.doubt:
            self._warn(spelled.doubt)

    def _add_numbers(self, columns: Columns, heading: str, values: Floats) -> None:
        meaning, shown = self._meanings[heading], heading[:40]
        is_unread = np.zeros(len(values), np.bool_)
        is_unread[[cell.row for cell in self._odd[heading]]] = True
        is_unread &= np.isnan(values)
        if is_unread.mean() > _MOST_UNREAD_SHARE and meaning.name not in ("ttft_ms", *MARKS):
            self._warn(f"The column {shown!r} is not read as {meaning.name}.")
            return
        mark_impossible(columns, is_unread, f"an unreadable {shown}")
        if np.isnan(values).all() and not is_unread.any():
            return
        if meaning.kind is Kind.DURATION:
            values *= meaning.unit_ms or self._guess_unit_ms(values, shown, meaning)
        elif meaning.kind is Kind.MOMENT:
            if meaning.unit_ms is None and times.may_be_day_numbers(values):
                values = times.from_day_numbers(values)
                self._warn(
                    f"The column {shown!r} is read as a spreadsheet's day numbers. If it holds "
                    f"seconds, add --column {meaning.name}_s={shown}."
                )
            else:
                values = times.unix_seconds(values, meaning.unit_ms)
        columns.numbers[meaning.name] = values

    def _guess_unit_ms(self, values: Floats, heading: str, meaning: Meaning) -> float:
        """Columns without a unit share the one that suits the first of them."""
        if self._unit_ms is None:
            positive = values[values > 0]
            if len(positive) and np.median(positive) < _SECONDS_BELOW:
                self._unit_ms, unit, other = 1000.0, "seconds", "ms"
            else:
                self._unit_ms, unit, other = 1.0, "milliseconds", "s"
            self._warn(
                f"The column {heading!r} names no unit, and is read as {unit}. If that is wrong, "
                f"add --column {meaning.name.removesuffix('_ms')}_{other}={heading}."
            )
        return self._unit_ms

    def _warn(self, text: str) -> None:
        self._file.run.warnings.append(text)


def _tags(batch: Batch, meanings: dict[str, Meaning]) -> dict[str, Meaning]:
    tags: dict[str, Meaning] = {}
    for heading, column in batch.columns.items():
        is_private = any(word in heading.lower() for word in _SECRET_OR_TEXT)
        is_taken = heading in meanings and meanings[heading].name not in _ALSO_TAGS
        if not heading or is_taken or is_private or len(tags) == MAX_OWN_NAMES:
            continue
        sample = _texts(column[:SAMPLE_ROWS])
        values = set(sample) - {""}
        is_few = 0 < len(values) <= min(_MAX_TAG_VALUES, len(sample) / _MIN_ROWS_A_TAG_VALUE)
        if is_few and max(map(len, values)) <= _MAX_TAG_CHARS:
            tags[heading] = Meaning(TAG + heading, Kind.TEXT)
    return tags


def _texts(column: Sequence[Any]) -> list[str]:
    if isinstance(column, np.ndarray):
        column = column.tolist()
    with contextlib.suppress(TypeError):
        if "".join(column).isascii():
            return list(column)
    return list(map(_text, column))


def _text(cell: object) -> str:
    if cell is None:
        return ""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, bool | list | dict):
        cell = json.dumps(cell, ensure_ascii=False, separators=(",", ":"), default=str)
    return str(cell).encode(errors="replace").decode()  # JSON may hold half a surrogate pair.


def _label(text: str | None, name: str) -> str | None:
    text = (text or "").strip()
    if text.lower() in cells.EMPTY and not (name == "region" and text.lower() == "na"):
        return None
    if name == "tools":
        parts = text.strip("[]").replace(";", ",").replace("|", ",").split(",")
        text = ",".join(part.strip(" '\"") for part in parts)
    # An export's guard against formulas is not part of the text.
    return (text[1:] if text[:2] in ("'=", "'+", "'-", "'@") else text)[:_MAX_LABEL_CHARS]
