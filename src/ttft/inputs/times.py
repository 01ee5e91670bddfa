"""Times, however they are written, as Unix seconds. Without a zone they are UTC."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ttft.errors import InputError
from ttft.record.stats import Floats

# 1973. A smaller number is on some other clock. Each finer unit starts a thousand times higher.
EARLIEST_UNIX_S = 1e8
_DAY_S = 86_400
# A spreadsheet counts days from 1899. These are 1970, mid-2020 and 2036.
_UNIX_DAY, _FIRST_LIKELY_DAY, _LAST_LIKELY_DAY = 25_569, 44_000, 50_000
_LONGEST_LOG_DAYS = 32
_MAX_TIME_CHARS = 64
_MAX_ISO_CHARS = 40
_DAY_AND_MONTH = re.compile(r"(\d\d?)[./-]\d\d?[./-]")
_CLOCK = re.compile(r"(?<!\d)(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
_ZONE_NAME = re.compile(r" ([A-Z][a-z]+/[\w/-]+)$")
_ISO_ZONE = re.compile(r"(Z|[+-]\d\d(:?\d\d)?)$")
_SOME_DAY = datetime(2000, 1, 1)


def units_per_s(number: float, otherwise: float = 1.0) -> float:
    """A Unix time shows by its size whether it is in s, ms, µs or ns."""
    return next((each for each in (1e9, 1e6, 1e3, 1) if number > EARLIEST_UNIX_S * each), otherwise)


def unix_seconds(numbers: Floats, unit_ms: float | None) -> Floats:
    """A number too small for a Unix time is in seconds, unless a unit is given."""
    is_unix = numbers > EARLIEST_UNIX_S
    divisors = np.full(len(numbers), 1000 / (unit_ms or 1000))
    for units in (1, 1e3, 1e6, 1e9):
        divisors[numbers > EARLIEST_UNIX_S * units] = units
    if is_unix.any():  # Among real times, a 0 stands for none.
        divisors[numbers <= 0] = np.nan
    return np.asarray(numbers / divisors)


def may_be_day_numbers(numbers: Floats) -> bool:
    """As seconds, a spreadsheet's dates would be half a minute at half a day's uptime."""
    first, last = np.fmin.reduce(numbers), np.fmax.reduce(numbers)
    is_recent = first > _FIRST_LIKELY_DAY and last < _LAST_LIKELY_DAY
    return bool(is_recent and last - first < _LONGEST_LOG_DAYS)


def from_day_numbers(days: Floats) -> Floats:
    return np.round((days - _UNIX_DAY) * _DAY_S, 3)


def iso_time_s(text: str) -> float:
    """Raises ValueError for any other spelling."""
    moment = datetime.fromisoformat(text)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def iso_times_s(texts: Sequence[str]) -> Floats:
    """Many at once, in the zone of the first. NaN for the rest, and for all if any is amiss."""
    try:
        found = _ISO_ZONE.search(next(filter(None, texts), ""))
        zone = found[0] if found else ""
        epoch = np.datetime64(round(-iso_time_s(f"1970-01-01T00:00{zone}")), "s")
        times = np.fromiter(texts, f"S{_MAX_ISO_CHARS}", len(texts))
        chars = times.view(np.uint8).reshape(len(texts), _MAX_ISO_CHARS)
        # Without the clock in its place, NumPy would take 28-05-26 or 1780 for an early year.
        has_clock = chars[:, len("2024-01-31T12")] == ord(":")
        is_alike = has_clock & np.strings.endswith(times, zone.encode()) & (chars[:, -1] == 0)
        rows, ends = np.flatnonzero(is_alike), np.strings.str_len(times)[is_alike]
        for back in range(1, len(zone) + 1):
            chars[rows, ends - back] = 0
        times[~is_alike] = b"NaT"
        with warnings.catch_warnings(action="error"):  # NumPy warns of any other zone.
            return np.asarray((times.astype("datetime64[us]") - epoch) / np.timedelta64(1, "s"))
    except (TypeError, ValueError, Warning):
        return np.full(len(texts), np.nan)


class SpelledTimes(NamedTuple):
    seconds: Floats  # NaN for what is no time.
    doubt: str | None = None  # If the other order of day and month would move all of them alike.


def spelled_times(
    texts: Sequence[str], place_of: Callable[[int], str], has_others: bool = False
) -> SpelledTimes:
    """Give all of a file's times at once, as one with a 13th settles the order for the rest.

    `has_others` tells of times that were read already, which would not move with these.
    """
    texts = [text.strip().removeprefix("'") for text in texts]
    month_first = np.array([_time_s(text, is_day_first=False) for text in texts])
    if not any(map(_DAY_AND_MONTH.match, texts)):
        return SpelledTimes(month_first)
    day_first = np.array([_time_s(text, is_day_first=True) for text in texts])
    unread_by_month, unread_by_day = np.isnan(month_first).sum(), np.isnan(day_first).sum()
    if unread_by_day < unread_by_month:
        return SpelledTimes(day_first)
    if unread_by_month < unread_by_day or np.array_equal(month_first, day_first, equal_nan=True):
        return SpelledTimes(month_first)

    is_time = ~(np.isnan(month_first) & np.isnan(day_first))
    first = int(np.argmax(is_time & (month_first != day_first)))
    question = f"{place_of(first)}: {texts[first]!r} could have the day or the month first"
    fix = "Write dates as 2024-01-31."
    shifts_s = np.round(month_first - day_first)[is_time]
    if has_others or not (shifts_s == shifts_s[0]).all():
        raise InputError(f"{question}. {fix}")
    if re.match(r"\d+\.", texts[first]):  # Dots are European, and slashes American.
        return SpelledTimes(day_first, f"{question}; took the day. No duration changes. {fix}")
    return SpelledTimes(month_first, f"{question}; took the month. No duration changes. {fix}")


def _time_s(text: str, is_day_first: bool) -> float:
    try:
        return iso_time_s(text)
    except ValueError:
        clock = _CLOCK.search(text) if len(text) <= _MAX_TIME_CHARS else None
    if clock is None:
        return math.nan
    # The parser is slow, so it is asked only once for each hour.
    hour, minutes, seconds = clock.groups("0")
    on_the_hour = f"{text[: clock.start()]}{hour}:00{text[clock.end() :]}"
    return _hour_s(on_the_hour, is_day_first) + 60 * int(minutes) + float(seconds.replace(",", "."))


@lru_cache(1 << 16)
def _hour_s(text: str, is_day_first: bool) -> float:
    from dateutil import parser, tz

    numbers, zone = _DAY_AND_MONTH.match(text), _ZONE_NAME.search(text)
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown zone shifts every row alike.
            moment = parser.parse(
                _ZONE_NAME.sub("", text),
                default=_SOME_DAY.replace(tzinfo=tz.gettz(zone[1]) if zone else None),
                dayfirst=is_day_first and numbers is not None,
            )
        # The parser swaps day and month when one doesn't fit, which must not vary from row to row.
        if numbers and int(numbers[1]) != (moment.day if is_day_first else moment.month):
            return math.nan
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return math.nan
