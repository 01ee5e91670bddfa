"""Times, however they are written, as Unix seconds. Without a zone they are UTC."""

import contextlib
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
from ttft.record.table import Labels

# 1973. A smaller number is on some other clock. Each finer unit starts a thousand times higher.
EARLIEST_UNIX_S = 1e8
_DAY_S = 86_400
_DAY_HOURS, _HALF_DAY_HOURS = 24, 12
# A spreadsheet counts days from 1899. These are 1970, mid-2020 and 2036.
_UNIX_DAY, _FIRST_LIKELY_DAY, _LAST_LIKELY_DAY = 25_569, 44_000, 50_000
_LONGEST_LOG_DAYS = 32
_MAX_TIME_CHARS = 64
_MAX_ISO_CHARS = 40
_DAY_AND_MONTH = re.compile(r"(\d\d?)[./-]\d\d?[./-]")
_CLOCK = re.compile(r"(?<!\d)(\d\d?):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))?")
_ZONE_NAME = re.compile(r" ([A-Z][a-z]+/[\w/-]+)$")
_ISO_ZONE = re.compile(r"(Z|[+-]\d\d(:?\d\d)?)$")
_WHOLE_SECONDS = {f":{second:02}": second for second in range(60)}
_HALF_DAY = re.compile(r"[ap]\.?m\b", re.IGNORECASE)
# How a spreadsheet shows, and so saves, a time that has a fraction of a second.
MINUTES_ONLY = re.compile(r"\d\d?:\d\d[.,]\d+")
# A log that runs from one date into the next within this has not paused for a month.
_UNBROKEN_S = 6 * 3600
# 2001 to 2099.
_FIRST_LIKELY_UNIX_S, _LAST_LIKELY_UNIX_S = 1e9, 4.1e9
_SOME_DAY = datetime(2000, 1, 1)


def units_per_s(number: float, otherwise: float = 1.0) -> float:
    """A Unix time shows by its size whether it is in s, ms, µs or ns."""
    return next((each for each in (1e9, 1e6, 1e3, 1) if number > EARLIEST_UNIX_S * each), otherwise)


def is_likely_unix(number: float) -> bool:
    """A machine's uptime in ns is as large as a Unix time, but seldom one of this century."""
    return _FIRST_LIKELY_UNIX_S <= number / units_per_s(number) <= _LAST_LIKELY_UNIX_S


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
            # From a list, as casting an array of over 500 crashes NumPy 2.4 if one is amiss.
            moments = np.array(times.tolist(), "datetime64[us]")
        return np.asarray((moments - epoch) / np.timedelta64(1, "s"))
    except (TypeError, ValueError, Warning):
        return np.full(len(texts), np.nan)


class SpelledTimes(NamedTuple):
    seconds: Floats  # NaN for what is no time.
    doubtful: int | None = None  # The first that could have the day or the month first.
    is_day_first: bool = False
    does_order_matter: bool = False  # Whether the other order would change any duration.


def spelled_times(texts: Sequence[str], place_of: Callable[[int], str]) -> Floats:
    """For a reader that has no verdict in which to own up to a guess."""
    spelled = guess_times(texts)
    if spelled.doubtful is not None and spelled.does_order_matter:
        raise InputError(
            f"{place_of(spelled.doubtful)}: {texts[spelled.doubtful]!r} could have the day or the "
            "month first. Write dates as 2024-01-31."
        )
    return spelled.seconds


def guess_times(
    texts: Sequence[str], is_day_first: bool | None = None, other_s: float = math.nan
) -> SpelledTimes:
    """Give all of a file's times at once, as one with a 13th settles the order for the rest.

    `other_s` is one of any times that were read already, which would not move with these.
    """
    if not texts:
        return SpelledTimes(np.zeros(0))
    # The parser is slow, so it is asked only once for each day.
    starts, offsets_s = zip(*map(_start_and_offset_s, texts), strict=True)
    codes, distinct = Labels.of(starts)

    def read(is_day_first: bool) -> Floats:
        starts_s = [_start_s(start or "", is_day_first) for start in distinct]
        return np.asarray(np.array(starts_s)[codes] + offsets_s)

    if is_day_first is not None:
        return SpelledTimes(read(is_day_first))
    month_first, day_first = read(is_day_first=False), read(is_day_first=True)
    unread_by_month, unread_by_day = np.isnan(month_first).sum(), np.isnan(day_first).sum()
    if unread_by_day < unread_by_month:
        return SpelledTimes(day_first)
    if unread_by_month < unread_by_day or np.array_equal(month_first, day_first, equal_nan=True):
        return SpelledTimes(month_first)

    is_time = ~(np.isnan(month_first) & np.isnan(day_first))
    first = int(np.argmax(is_time & (month_first != day_first)))
    shifts_s = np.round(month_first - day_first)[is_time]
    if math.isnan(other_s) and (shifts_s == shifts_s[0]).all():
        has_dots = bool(re.match(r"\W*\d+\.", texts[first]))  # European, as slashes are American.
        return SpelledTimes(day_first if has_dots else month_first, first, has_dots)
    pause_by_day_s, pause_by_month_s = (
        np.fmax.reduce(np.diff(np.sort(np.append(seconds, other_s))))
        for seconds in (day_first, month_first)
    )
    is_day_first = bool(pause_by_day_s < pause_by_month_s)
    seconds = day_first if is_day_first else month_first
    if min(pause_by_day_s, pause_by_month_s) < _UNBROKEN_S:
        return SpelledTimes(seconds)
    return SpelledTimes(seconds, first, is_day_first, does_order_matter=True)


def _start_and_offset_s(text: str) -> tuple[str, float]:
    """The same text with its clock set back to the start of the day, and by how much."""
    # Most times end in whole seconds, and share the rest with their neighbours.
    if text[-6:-5] == ":" and (seconds := _WHOLE_SECONDS.get(text[-3:])) is not None:
        start, offset_s = _split_clock(text[:-3] + ":00")
        return start, offset_s + seconds
    return _split_clock(text)


@lru_cache(1 << 8)
def _split_clock(text: str) -> tuple[str, float]:
    text = text.strip().removeprefix("'")
    clock = _CLOCK.search(text) if len(text) <= _MAX_TIME_CHARS else None
    if clock is None:
        return text, 0.0
    hour, minutes, seconds = clock.groups("0")
    before, after = text[: clock.start()], text[clock.end() :]
    if not before and MINUTES_ONLY.fullmatch(text):
        return "", 0.0
    hours, start = int(hour), "00"
    if hours >= _DAY_HOURS or "/" in after:  # A named zone may change its offset within a day.
        hours, start = 0, hour
    elif after and _HALF_DAY.search(after):
        hours, start = hours % _HALF_DAY_HOURS, "12"
    offset_s = 3600 * hours + 60 * int(minutes) + float(seconds.replace(",", "."))
    return f"{before}{start}:00{after}", offset_s


@lru_cache(1 << 16)
def _start_s(text: str, is_day_first: bool) -> float:
    with contextlib.suppress(ValueError):
        return iso_time_s(text)
    if len(text) > _MAX_TIME_CHARS or not _CLOCK.search(text):
        return math.nan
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
