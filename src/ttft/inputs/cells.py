"""Cells that are not plain numbers or ISO 8601, as people and spreadsheets write them."""

import math
import re
import unicodedata
from collections.abc import Sequence

from ttft.errors import InputError
from ttft.inputs.moments import read_moment

EMPTY = ("", "null", "none", "nan", "n/a", "na", "-", "nat", "#n/a", "nil", "[]")
_NUMBER = re.compile(r"([-+]?[\d.,]*\d(?:e[-+]?\d+)?)(ms|s)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,.])\d{3}(\1\d{3})*")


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


def counts(texts: Sequence[str]) -> list[float]:
    """A count has no thousandths, so 4.808 is 4808."""
    ungrouped = [re.sub("[.,]", "", t) if _GROUPED.fullmatch(t.strip()) else t for t in texts]
    return numbers(ungrouped, has_decimal_commas=False)


def spelled_moments(texts: Sequence[str]) -> list[float]:
    """Unix seconds. Of day first and month first: the one that reads more, then spans less."""
    readings = []
    for day_first in (False, True):
        seconds = []
        for text in texts:
            try:
                seconds.append(
                    read_moment(text.strip().removeprefix("'"), day_first, "").timestamp()
                )
            except (InputError, OverflowError, ValueError):
                seconds.append(math.nan)
        known = [value for value in seconds if not math.isnan(value)]
        readings.append((-len(known), max(known, default=0) - min(known, default=0), seconds))
        if not any(re.match(r"\s*'?\d\d?[./-]\d\d?[./-]", text) for text in texts):
            break
    # Where one day's rows can't tell, dots are European and slashes American.
    if texts and re.match(r"\s*'?\d\d?\.", texts[0]):
        readings.reverse()
    return min(readings, key=lambda reading: reading[:2])[2]
