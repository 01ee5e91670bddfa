"""Any CSV, JSON or Parquet table of marks or of TTFT figures, going by its headings."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ttft.errors import InputError
from ttft.inputs import cells, times
from ttft.inputs.batches import Batch, summary_rows
from ttft.inputs.formats import clocks
from ttft.inputs.formats.file import Guess, InputFile, collector_paused
from ttft.inputs.labels import label_of, tags_in, texts_of
from ttft.inputs.marks import derive_from_marks, mark_impossible
from ttft.inputs.names import ENDED_AT, Kind, Meaning, meanings_of, plain_name, tells_ttft
from ttft.inputs.outcomes import (
    SIGN,
    add_cache_hits,
    add_failures,
    failure_signs,
    may_show_failure,
    quoted_outcomes,
    tells_of_failure,
    unknown_successes,
)
from ttft.inputs.tables import MAX_COLUMNS, is_parquet, read_batches
from ttft.record.record import MARKS
from ttft.record.stats import Floats
from ttft.record.table import TEXT, Columns, Labels, Mask, joined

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
    if unknown := unknown_successes(columns):
        clause = f"the outcome {quoted_outcomes(unknown)} is not known"
        hint = "If it is one, make its column a tag, as with --column tag:status=status."
        file.guesses.append(Guess(f"As {clause}, it counts as a success. {hint}", clause))
    file.run.warnings += add_failures(columns, sheet.failed_by_wait())
    if failures := columns.labels.get("failure"):  # A sum of status codes is no failure.
        failures.codes[sheet.summary_rows] = failures.names.index(None)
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
        self._sign_headings: list[str] = []
        self._parts: list[Columns] = []
        self._odd: dict[str, list[_OddCell]] = defaultdict(list)
        self._failed_rows: list[int] = []  # Their TTFT is infinite, or a word such as "timeout".
        self.summary_rows: list[int] = []
        self._count = 0
        self._has_semicolons = False

    def add(self, batch: Batch) -> None:
        if new := [heading for heading in batch.columns if heading not in self._headings]:
            self._headings = [*self._headings, *new][:MAX_COLUMNS]
            self._meanings = meanings_of(self._headings, self._file.renames)
            self._sign_headings = [
                each for each in self._headings if may_show_failure(each, self._meanings.get(each))
            ]
        if not batch.lines:
            return
        if not self._parts:
            self._tags = tags_in(batch, self._meanings)
        self._has_semicolons = batch.has_semicolons
        part = Columns(np.zeros(len(batch.lines), TEXT), {})
        if summaries := list(summary_rows(batch)):
            is_summary = np.isin(np.arange(len(batch.lines)), summaries)
            mark_impossible(part, is_summary, "summing up the others")
            self.summary_rows += (self._count + place for place in summaries)
        if batch.overfull:
            is_overfull = np.isin(np.arange(len(batch.lines)), batch.overfull)
            mark_impossible(part, is_overfull, "more cells than headings")
        for heading, meaning in (*self._tags.items(), *self._meanings.items()):
            if (column := batch.columns.get(heading)) is None:
                continue
            if meaning.name == "id":
                part.ids = np.array(texts_of(column), TEXT)
            elif meaning.kind in (Kind.TEXT, Kind.FLAG):
                codes, texts = Labels.of(texts_of(column))
                cleaned = Labels.of([label_of(text, meaning.name) for text in texts])
                part.labels[meaning.name] = Labels(cleaned.codes[codes], cleaned.names)
            else:
                part.numbers[heading] = self._plain_numbers(batch, heading, meaning.kind)
        for heading in self._sign_headings:
            if (column := batch.columns.get(heading)) is not None:
                part.labels[SIGN + heading] = failure_signs(heading, Labels.of(texts_of(column)))
        self._parts.append(part)
        self._count += len(batch.lines)

    def _plain_numbers(self, batch: Batch, heading: str, kind: Kind) -> Floats:
        column = batch.columns[heading]
        may_group = kind is Kind.COUNT or batch.has_semicolons
        values = cells.plain_numbers(column, is_time=kind is Kind.MOMENT, may_group=may_group)
        is_infinite = np.isinf(values)
        if self._meanings[heading].name == "ttft_ms":
            self._failed_rows += (self._count + np.flatnonzero(values == np.inf)).tolist()
        if not isinstance(column, np.ndarray):
            for place in filter(column.__getitem__, np.flatnonzero(np.isnan(values)).tolist()):
                text = str(column[place]).strip()
                if text.lower() not in cells.EMPTY:
                    self._odd[heading].append(
                        _OddCell(self._count + place, batch.lines[place], text)
                    )
        values[is_infinite] = np.nan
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
        clocks.convert(columns.numbers, self._meanings, self._file)
        return columns

    def failed_by_wait(self) -> Mask:
        is_failed = np.zeros(self._count, np.bool_)
        is_failed[self._failed_rows] = True
        return is_failed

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
        dates: dict[str, list[_OddCell]] = {}
        # One column's decimal commas show that another's 1.200 is 1200.
        shows_commas = self._has_semicolons and any(
            cells.has_decimal_comma(cell.text) for odd in self._odd.values() for cell in odd
        )
        for heading, meaning in self._meanings.items():
            odd = self._odd.get(heading, [])
            if meaning.name == "ttft_ms":
                self._failed_rows += (cell.row for cell in odd if tells_of_failure(cell.text))
            if meaning.kind is Kind.MOMENT and odd:
                dates[heading] = [cell for cell in odd if ":" in cell.text]
                odd = [cell for cell in odd if ":" not in cell.text]
            if not odd:
                continue
            values, texts = by_heading[heading], [cell.text for cell in odd]
            if meaning.kind is Kind.COUNT:
                found = cells.counts(texts)
            else:
                has_points = (values % 1 > 0).any()
                has_commas = shows_commas or any("," in text for text in texts)
                is_european = self._has_semicolons and has_commas and not has_points
                found = cells.numbers(texts, is_european, meaning.unit_ms or 1.0)
            values[[cell.row for cell in odd]] = found
            if meaning.kind is Kind.MOMENT:
                dates[heading] += (cell for cell in odd if math.isnan(values[cell.row]))
            elif meaning.unit_ms is None and _all_name_units(values, odd):
                self._meanings[heading] = meaning._replace(unit_ms=1.0)
        self._read_dates(by_heading, {heading: odd for heading, odd in dates.items() if odd})

    def _read_dates(self, by_heading: dict[str, Floats], dates: dict[str, list[_OddCell]]) -> None:
        if not dates:
            return
        for heading, odd in dates.items():
            self._check_whole_times(heading, odd[0])
        moments = {h: m for h, m in self._meanings.items() if m.kind is Kind.MOMENT}
        others_s = [np.fmax.reduce(by_heading[h]) for h in moments if h in by_heading]
        spelled = times.guess_times(
            [cell.text for odd in dates.values() for cell in odd],
            next((m.is_day_first for m in moments.values() if m.is_day_first is not None), None),
            other_s=float(np.fmax.reduce(others_s)),
        )
        start = 0
        for heading, odd in dates.items():
            stop = start + len(odd)
            by_heading[heading][[cell.row for cell in odd]] = spelled.seconds[start:stop]
            if spelled.doubtful is not None and start <= spelled.doubtful < stop:
                self._own_up(heading, odd[spelled.doubtful - start], spelled)
            start = stop

    def _check_whole_times(self, heading: str, cell: _OddCell) -> None:
        has_ttft = any(meaning.name == "ttft_ms" for meaning in self._meanings.values())
        if times.MINUTES_ONLY.fullmatch(cell.text) and not has_ttft:
            raise InputError(
                f"{self._place(cell)}: {cell.text!r} in {heading[:40]!r} is only minutes and "
                "seconds, as a spreadsheet shows a time. Give the column the format "
                "yyyy-mm-dd hh:mm:ss.000 and save it again, or use the file that it came from."
            )

    def _own_up(self, heading: str, cell: _OddCell, spelled: times.SpelledTimes) -> None:
        name = self._meanings[heading].name
        flags = " or ".join(clocks.column_flag(name, order, heading) for order in ("dmy", "mdy"))
        taken = "day" if spelled.is_day_first else "month"
        text = (
            f"{self._place(cell)}: {cell.text!r} could have the day or the month first; took the "
            f"{taken}. To settle it, add {flags}."
        )
        if spelled.does_order_matter:
            violation = f"dates are only guessed to have the {taken} first (add {flags})"
            self._file.guesses.append(Guess(text, violation))
        else:
            self._warn(f"{text} No duration changes.")

    def _place(self, cell: _OddCell) -> str:
        path = self._file.path
        return f"{path.name}, {'row' if is_parquet(path) else 'line'} {cell.line}"

    def _add_numbers(self, columns: Columns, heading: str, values: Floats) -> None:
        meaning, shown = self._meanings[heading], heading[:40]
        is_unread = np.zeros(len(values), np.bool_)
        if meaning.name != ENDED_AT:
            is_unread[[cell.row for cell in self._odd[heading]]] = True
        is_unread &= np.isnan(values)
        has_ttft = any(each.name == "ttft_ms" for each in self._meanings.values())
        is_needed = meaning.name == "ttft_ms" if has_ttft else meaning.name in MARKS
        if is_unread.mean() > _MOST_UNREAD_SHARE and not is_needed:
            self._warn(f"The column {shown!r} is not read as {meaning.name}.")
            return
        mark_impossible(columns, is_unread, f"an unreadable {shown}")
        if is_unread.any() or not np.isnan(values).all():
            columns.numbers[meaning.name] = values

    def _warn(self, text: str) -> None:
        self._file.run.warnings.append(text)


def _all_name_units(values: Floats, odd: list[_OddCell]) -> bool:
    """As in "12 ms" or "1.5 s", which were read as milliseconds."""
    is_bare = ~np.isnan(values)
    is_bare[[cell.row for cell in odd if cell.text.lower().endswith("s")]] = False
    return not is_bare.any()
