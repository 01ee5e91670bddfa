"""A table's times in Unix seconds and its durations in ms, with any guess owned up to."""

import math
import shlex
from collections.abc import Mapping

from ttft.inputs import scales, times
from ttft.inputs.formats.file import Guess, InputFile
from ttft.inputs.names import ENDED_AT, Kind, Meaning
from ttft.inputs.scales import Unit, typical
from ttft.record.record import MARKS
from ttft.record.stats import Floats

_STARTS = (MARKS[0], "due_at", *MARKS[1 : MARKS.index("inference_started_at")])
# The times at which a duration may end.
_ENDS = {
    "ttft_ms": ("first_token_received_at", "first_token_sent_at"),
    "e2e_ms": (MARKS[-1], ENDED_AT),
}


def column_flag(name: str, ending: str, heading: str) -> str:
    return "--column " + shlex.quote(f"{name.removesuffix('_ms')}_{ending}={heading}")


def convert(numbers: dict[str, Floats], meanings: Mapping[str, Meaning], file: InputFile) -> None:
    """`numbers` are by our names, and `meanings` by the file's headings."""
    present = {heading: each for heading, each in meanings.items() if each.name in numbers}
    durations = {h: each for h, each in present.items() if each.kind is Kind.DURATION}
    moments = {h: each for h, each in present.items() if each.kind is Kind.MOMENT}
    unitless = {h: each.name for h, each in durations.items() if each.unit_ms is None}
    for each in durations.values():
        numbers[each.name] *= each.unit_ms or 1.0
    known_ms = {}
    if unitless or any(each.unit_ms is None for each in moments.values()):
        named = (each.name for each in durations.values() if each.unit_ms)
        known_ms = {name: ms for name in named if (ms := typical(numbers[name])) > 0}
    _convert_moments(numbers, moments, known_ms, file)
    _convert_unitless(numbers, unitless, known_ms, file)
    numbers.pop(ENDED_AT, None)


def _span(numbers: Mapping[str, Floats], duration: str) -> float:
    """The median by the rows' own times, or NaN."""
    start = next((numbers[name] for name in _STARTS if name in numbers), None)
    end = next((numbers[name] for name in _ENDS.get(duration, ()) if name in numbers), None)
    return math.nan if start is None or end is None else typical(end - start)


def _convert_moments(
    numbers: dict[str, Floats],
    moments: Mapping[str, Meaning],
    known_ms: Mapping[str, float],
    file: InputFile,
) -> None:
    """Times that are no Unix times are all on one clock, so naming one's unit names all."""
    others = {
        heading: each
        for heading, each in moments.items()
        if each.unit_ms is None and not times.is_likely_unix(typical(numbers[each.name]))
    }
    clock_ms = next((each.unit_ms for each in moments.values() if each.unit_ms), None)
    if others and clock_ms is None:
        heading, first = next(iter(others.items()))
        wait = _span({each.name: numbers[each.name] for each in others.values()}, "ttft_ms")
        may_be_days = times.may_be_day_numbers(numbers[first.name])
        if may_be_days or wait > 0:
            units = scales.clock_units(wait, known_ms, may_be_days)
            clock_ms = units[0].ms
            if units[1:]:
                file.guesses.append(_guess(heading, first.name, units, bears_on_ttft=True))
    for heading, each in moments.items():
        values = numbers[each.name]
        unit_ms = clock_ms if heading in others else each.unit_ms
        if unit_ms == scales.DAYS.ms:
            numbers[each.name] = times.from_day_numbers(values)
        elif unit_ms and not times.is_likely_unix(typical(values)):
            numbers[each.name] = values * (unit_ms / 1000)
        else:
            numbers[each.name] = times.unix_seconds(values, unit_ms)


def _convert_unitless(
    numbers: dict[str, Floats],
    names: Mapping[str, str],
    known_ms: dict[str, float],
    file: InputFile,
) -> None:
    """Columns without a unit share one where they can. Those that the times settle go first."""
    timed_ms = {name: 1000 * _span(numbers, name) for name in names.values()}

    def rank(heading: str) -> tuple[bool, bool]:
        name = names[heading]
        units = scales.duration_units(name, typical(numbers[name]), {}, timed_ms[name])
        is_timed = timed_ms[name] > 0 and len(units) == 1
        return not is_timed, name != "ttft_ms"

    shared: Unit | None = None
    for heading in sorted(names, key=rank):
        name = names[heading]
        if math.isnan(number := typical(numbers[name])):
            continue
        units = scales.duration_units(name, number, known_ms, timed_ms[name])
        if shared and shared in units:
            units = [shared]
        elif units[1:]:
            file.guesses.append(_guess(heading, name, units, bears_on_ttft=name == "ttft_ms"))
        elif math.isnan(timed_ms[name]):
            file.run.warnings.append(
                f"The column {heading[:40]!r} names no unit, and is read as {units[0].words}, the "
                "only one that fits."
            )
        shared = shared or units[0]
        numbers[name] *= units[0].ms
        known_ms[name] = number * units[0].ms


def _guess(heading: str, name: str, units: list[Unit], bears_on_ttft: bool) -> Guess:
    taken, other = units[:2]
    flags = (
        f"{column_flag(name, taken.ending, heading)}, or "
        f"{column_flag(name, other.ending, heading)} for {other.words}"
    )
    return Guess(
        f"The column {heading[:40]!r} names no unit, and is read as {taken.words}, which is a "
        f"guess: add {flags}.",
        f"{heading[:40]!r} is only guessed to be in {taken.words} (add {flags})",
        bears_on_ttft,
    )
