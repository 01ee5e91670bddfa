"""Reading CSV as people and spreadsheets save it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ttft.errors import InputError
from ttft.inputs.names import plain_name

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'’\s])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]0+)?")  # noqa: RUF001

Columns = Mapping[str, Sequence[str]]


def sheet_rows(
    text: str, path: Path, required: Columns, optional: Columns
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line and its cells. Columns map our name to those that a file may use."""
    lines = io.StringIO(text)
    header_line, delimiter, header = _find_header(lines, path, required)
    places = {
        name: place
        for name, aliases in {**required, **optional}.items()
        if (place := next((header.index(alias) for alias in aliases if alias in header), None))
        is not None
    }
    csv.field_size_limit(1 << 24)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=len(header) > 1, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]) and len(header) > 1:
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under {len(header)} headings. "
                    f"Quote a value that holds {delimiter!r}."
                )
            cells = [delimiter.join(cells)] if len(header) == 1 else cells
            is_no_row = [plain_name(cell) for cell in cells] == header
            is_no_row |= [cell.strip() for cell in cells] == ["```"]  # As copied from Markdown.
            if any(cell.strip(delimiter + " \t\xa0") for cell in cells) and not is_no_row:
                yield (
                    line,
                    {
                        name: "".join(cells[place : place + 1]).strip()
                        for name, place in places.items()
                    },
                )
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: not valid CSV ({error}).") from None


def _find_header(lines: io.StringIO, path: Path, required: Columns) -> tuple[int, str, list[str]]:
    """Titles and notes may stand above it."""
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN_LINES), 1):
        for delimiter in _DELIMITERS if len(line) < 1 << 16 and "\0" not in line else ():
            header = [
                plain_name(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])
            ]
            if all(set(aliases) & set(header) for aliases in required.values()):
                return number, delimiter, header
    wanted = ", ".join(required)
    raise InputError(f"{path}, line 1: found no header row with the columns {wanted}.")


def whole_number(value: object, what: str, place: str, at_most: int) -> int:
    """Also takes 4,808, 4 808 and 4808.0, as spreadsheets write it. A count has no thousandths."""
    text = str(value).strip().removeprefix("'")
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    try:
        number = float(text.replace(",", "."))
        if number == int(number) and 0 <= number <= at_most:
            return int(number)
    except (ValueError, OverflowError):
        pass
    shown = "missing" if value in (None, "") else repr(str(value)[:40])
    raise InputError(
        f"{place}: {what} must be a whole number from 0 to {at_most:,}, and is {shown}."
    )
