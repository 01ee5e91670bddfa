"""Reading a column of times, however they are spelled, as seconds since the earliest."""

import math
import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from ttft.errors import InputError

_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?")
_YEAR_FIRST = re.compile(r"\d{4}\D")
_SOME_DAY = datetime(2000, 1, 1)
# Unix times of this century in ns, µs and ms each start above these.
EPOCH_UNITS_PER_S = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3), (1e8, 1.0))


def offsets_s(
    cells: Sequence[tuple[int, str]], path: Path, plain_units_per_s: float = 1.0
) -> list[float]:
    """`cells` are (line, text). A number too small to be a Unix time is in the plain unit."""
    if _NUMBER.fullmatch(cells[0][1]):
        return _numbers(cells, path, plain_units_per_s)
    readings, first_error = [], None
    for day_first in (False, True):
        try:
            moments = [read_moment(text, day_first, f"{path}, line {line}") for line, text in cells]
        except InputError as error:
            first_error = first_error or error
            continue
        earliest = min(moments)
        readings.append([(moment - earliest).total_seconds() for moment in moments])
    if first_error and not readings:
        raise first_error
    for (line, text), one, other in zip(cells, readings[0], readings[-1], strict=True):
        if one != other:
            raise InputError(
                f"{path}, line {line}: {text!r} could have the day or the month first. "
                "Write dates as 2024-01-31."
            )
    return readings[0]


def _numbers(cells: Sequence[tuple[int, str]], path: Path, plain_units_per_s: float) -> list[float]:
    values = []
    for line, text in cells:
        values.append(float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan)
        if not 0 <= values[-1] < math.inf:
            raise InputError(
                f"{path}, line {line}: the time {text[:40]!r} is not a number of 0 or more."
            )
    earliest = min(values)
    per_s = next(
        (per_s for least, per_s in EPOCH_UNITS_PER_S if earliest > least), plain_units_per_s
    )
    if plain_units_per_s == 1 and 36_526 < earliest < 73_051 and max(values) - earliest < 31:
        raise InputError(
            f"{path}, line {cells[0][0]}: {cells[0][1]} could be seconds or a spreadsheet's day "
            "number. Save the column as dates, or start the seconds at 0."
        )
    return [(value - earliest) / per_s for value in values]


def read_moment(text: str, day_first: bool, place: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = _spelled_moment(text, day_first and not _YEAR_FIRST.match(text), place)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _spelled_moment(text: str, day_first: bool, place: str) -> datetime:
    from dateutil import parser

    try:
        if ":" not in text or len(text) > 64:
            raise ValueError(text)
        with warnings.catch_warnings(action="ignore"):  # An unknown zone shifts every row alike.
            moment = parser.parse(text, default=_SOME_DAY, dayfirst=day_first)
    except (ValueError, OverflowError):
        raise InputError(f"{place}: {text[:40]!r} is not a date with a time.") from None
    # The parser swaps day and month when one doesn't fit, which must not vary from row to row.
    numbers = re.match(r"(\d\d?)[./-](\d\d?)[./-]", text)
    if numbers and int(numbers[1]) != (moment.day if day_first else moment.month):
        raise InputError(f"{place}: {text!r} orders day and month unlike the other rows.")
    return moment
