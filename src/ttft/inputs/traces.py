"""Reading traces to replay: Mooncake, Azure, and ttft's own records."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ttft.errors import InputError
from ttft.inputs import cells, times
from ttft.inputs.cells import whole_number
from ttft.inputs.delimited import Csv
from ttft.inputs.documents import from_first_value, json_values
from ttft.inputs.names import first_of, plain_name
from ttft.inputs.records import read_run
from ttft.inputs.text import read_text
from ttft.workload.lengths import MAX_TOKENS
from ttft.workload.turns import Job, Turn

_MOONCAKE_BLOCK_TOKENS = 512
_TIME = ("timestamp", "time", "arrivaltime")
_INPUT = ("contexttokens", "inputlength", "inputtokens", "prompttokens", "requesttokens")
_OUTPUT = ("generatedtokens", "outputlength", "outputtokens", "completiontokens", "responsetokens")

_Row = tuple[int, dict[str, Any]]  # Its line, and its fields by their plain names.


def read_trace(path: Path, time_scale: float, length_scale: float) -> tuple[Job, ...]:
    """Times and lengths are multiplied by their scales. Blocks shrink too, and stay shared."""
    text = "" if path.is_dir() else read_text(path)
    if path.is_dir() or '"version"' in text[:64]:
        timed = list(_own_records(path))
    elif from_first_value(text[:4096]).startswith(("{", "[")):
        timed = _from_rows(list(_mooncake_rows(text, path)), path, plain_units_per_s=1000)
    else:
        rows = Csv([text], path, _is_header).named_rows("TIMESTAMP, ContextTokens, GeneratedTokens")
        timed = _from_rows(list(rows) if text.strip() else [], path, plain_units_per_s=1)
    if not timed:
        raise InputError(f"{path} holds no request to replay.")

    def scaled(tokens: int) -> int:
        return min(max(round(tokens * length_scale), 1), MAX_TOKENS)

    jobs = []
    for due_s, whole in sorted(timed, key=lambda pair: pair[0]):
        turn = Turn(
            scaled(whole.input_tokens),
            scaled(whole.output_tokens),
            tuple((key, scaled(tokens)) for key, tokens in whole.blocks),
            body=whole.body if length_scale == 1 else None,
        )
        jobs.append(Job((turn,), due_s * time_scale))
    return tuple(jobs)


def _is_header(headings: Sequence[str]) -> bool:
    names = set(map(plain_name, headings))
    return all(names.intersection(aliases) for aliases in (_TIME, _INPUT, _OUTPUT))


def _mooncake_rows(text: str, path: Path) -> Iterator[_Row]:
    required = {"timestamp": _TIME, "input_length": _INPUT, "output_length": _OUTPUT}
    for line, value in json_values(text, path):
        place = f"{path}, line {line}"
        if not isinstance(value, dict):
            raise InputError(f"{place}: expected an object with {', '.join(required)}.")
        fields = {plain_name(name): item for name, item in value.items()}
        for name, aliases in required.items():
            if first_of(fields, aliases) in (None, ""):
                raise InputError(f"{place}: {name} is missing.")
        ids = fields["blockids"] = fields.get("hashids") or []
        if not isinstance(ids, list) or not all(
            isinstance(each, int | float | str) for each in ids
        ):
            raise InputError(f"{place}: hash_ids must be a list of ids.")
        yield line, fields


def _from_rows(rows: list[_Row], path: Path, plain_units_per_s: float) -> list[tuple[float, Turn]]:
    turns = []
    keys: dict[float | str, int] = {}
    for line, fields in rows:
        place = f"{path}, line {line}"
        tokens = whole_number(first_of(fields, _INPUT), "the input length", place, MAX_TOKENS)
        output = whole_number(first_of(fields, _OUTPUT), "the output length", place, MAX_TOKENS)
        ids = [keys.setdefault(each, len(keys)) for each in fields.get("blockids", ())]
        starts = range(0, tokens, _MOONCAKE_BLOCK_TOKENS)
        sizes = (min(_MOONCAKE_BLOCK_TOKENS, tokens - start) for start in starts)
        turns.append(Turn(tokens, output, tuple(zip(ids, sizes, strict=False))))
    return list(zip(_offsets_s(rows, path, plain_units_per_s), turns, strict=True)) if rows else []


def _offsets_s(rows: list[_Row], path: Path, plain_units_per_s: float) -> list[float]:
    """Since the earliest. A number too small to be a Unix time is in the plain unit."""
    texts = [str(first_of(fields, _TIME)) for _, fields in rows]

    def place_of(row: int) -> str:
        return f"{path}, line {rows[row][0]}"

    # Times are never grouped in thousands, so a comma is a decimal one.
    values = cells.plain_numbers(
        [text.replace(",", ".") for text in texts], is_time=False, may_group=False
    )
    if np.isnan(values[0]):
        values = times.spelled_times(texts, place_of)
        is_wrong, expected = np.isnan(values), "a date with a time, written as in the other rows"
    else:
        is_wrong, expected = ~np.isfinite(values) | (values < 0), "a number of 0 or more"
    if is_wrong.any():
        row = int(is_wrong.argmax())
        raise InputError(f"{place_of(row)}: {texts[row][:40]!r} is not {expected}.")
    if plain_units_per_s == 1 and times.may_be_day_numbers(values):
        raise InputError(
            f"{place_of(0)}: {texts[0]} could be seconds or a spreadsheet's day number. "
            "Save the column as dates, or start the seconds at 0."
        )
    offsets_s = (values - values.min()) / times.units_per_s(values.min(), plain_units_per_s)
    return list(np.round(offsets_s, 6).tolist())


def _own_records(path: Path) -> Iterator[tuple[float, Turn]]:
    records = [record for record in read_run(path).records if not record.warmup]
    for record in records:
        input_tokens = record.input_tokens or record.planned_input_tokens
        output_tokens = record.output_tokens or record.planned_output_tokens or 1
        if input_tokens is None:
            raise InputError(f"{path}: the record {record.id} has no prompt length to replay.")
        turn = Turn(input_tokens, output_tokens, body=record.body or None)
        if record.group is not None and record.planned_cached_tokens:
            turn = replace(turn, blocks=((record.group, record.planned_cached_tokens),))
        yield record.due_at - records[0].due_at, turn
