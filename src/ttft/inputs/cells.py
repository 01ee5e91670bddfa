"""Numbers, as people and spreadsheets write them."""

import contextlib
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ttft.errors import InputError
from ttft.inputs.times import iso_time_s, iso_times_s
from ttft.record.stats import Floats

EMPTY = ("", "null", "none", "nan", "n/a", "na", "-", "nat", "#n/a", "nil", "[]")
_TELLING_CELLS = 8
_NO_NUMBER = (ValueError, TypeError, OverflowError)
_NUMBER = re.compile(r"([-+]?[\d.,]*\d(?:e[-+]?\d+)?)(ms|s)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.])\d{3}(\1\d{3})*")
_DECIMAL_COMMA = re.compile(r"[\d.]+,\d\d?")


def plain_numbers(cells: Sequence[Any], is_time: bool, may_group: bool) -> Floats:
    """The quick way, for what has one reading. The rest is NaN, to be read with its column."""
    if isinstance(cells, np.ndarray):
        return np.asarray(np.ma.filled(cells.astype(np.float64), np.nan))
    if may_group and _may_have_points(cells):  # 4.808 may be 4808.
        cells = [None if type(cell) is str and cell[-4:-3] == "." else cell for cell in cells]
    with contextlib.suppress(*_NO_NUMBER):
        return np.fromiter(cells, np.float64, len(cells))
    with contextlib.suppress(*_NO_NUMBER):
        return np.fromiter((None if cell == "" else cell for cell in cells), np.float64, len(cells))
    values = iso_times_s(cells) if is_time else np.full(len(cells), np.nan)
    if is_time and all(map(_is_spelled_date, cells[:_TELLING_CELLS])):
        return values  # Each would fail, slowly.
    rest = np.flatnonzero(np.isnan(values))
    values[rest] = [plain_number(cells[place], is_time) for place in rest.tolist()]
    return values


def _is_spelled_date(cell: Any) -> bool:
    return ":" in str(cell) and math.isnan(plain_number(cell, is_time=True))


def _may_have_points(cells: Sequence[Any]) -> bool:
    try:
        return "." in "".join(cells)
    except TypeError:
        return str in set(map(type, cells))


def plain_number(cell: Any, is_time: bool) -> float:
    if cell is None or cell == "":
        return math.nan
    try:
        return iso_time_s(text) if is_time and ":" in (text := str(cell)) else float(cell)
    except _NO_NUMBER:
        return math.nan


def numbers(texts: Sequence[str], has_decimal_commas: bool, unit_ms: float = 1.0) -> list[float]:
    """NaN for what is no number. A lone comma groups thousands only if it can in every cell."""
    matches = [
        _NUMBER.fullmatch(re.sub(r"[\s'\u2019]", "", unicodedata.normalize("NFKC", text).lower()))
        for text in texts
    ]
    digits = [match[1] for match in matches if match]
    commas_are_decimal = has_decimal_commas or any(
        text.rfind(",") > text.rfind(".") and not _GROUPED.fullmatch(text) for text in digits
    )
    values = []
    for match in matches:
        text = match[1] if match else "nan"
        is_decimal = (
            commas_are_decimal and text.count(",") == 1 and text.rfind(".") < text.find(",")
        )
        if is_decimal or text.count(".") > 1 or (commas_are_decimal and _GROUPED.fullmatch(text)):
            text = text.replace(".", "").replace(",", ".")
        try:
            scale = {"ms": 1 / unit_ms, "s": 1000 / unit_ms}.get(match[2], 1) if match else 1
            values.append(float(text.replace(",", "")) * scale)
        except ValueError:
            values.append(math.nan)
    return values


def has_decimal_comma(text: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(text))


def counts(texts: Sequence[str]) -> list[float]:
    """A count has no thousandths, so 4.808 is 4808."""
    ungrouped = [re.sub("[.,]", "", t) if _GROUPED.fullmatch(t.strip()) else t for t in texts]
    return numbers(ungrouped, has_decimal_commas=False)


def whole_number(value: object, what: str, place: str, at_most: int) -> int:
    text = str(value)
    number = float(text) if text.isdecimal() else counts([text])[0]
    if number.is_integer() and 0 <= number <= at_most:
        return int(number)
    shown = "missing" if value in (None, "") else repr(str(value)[:40])
    raise InputError(
        f"{place}: {what} must be a whole number from 0 to {at_most:,}, and is {shown}."
    )
