"""What exports of model calls share: rows in any container, and calls with no first token."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec

from ttft.errors import InputError
from ttft.inputs import cells, times
from ttft.inputs.documents import from_first_value, values_in
from ttft.inputs.formats.file import SHAPE_ERRORS, InputFile, Json
from ttft.inputs.names import plain_name
from ttft.inputs.tables import read_batches
from ttft.inputs.text import text_blocks
from ttft.record.record import Record
from ttft.record.table import Columns
from ttft.record.tabulate import tabulate

_FOOTER_BYTES = 1 << 16
_HEADER_WITHIN_LINES = 10
_plain_name = lru_cache(1024)(plain_name)


def has_fields(file: InputFile, *names: str) -> bool:
    """Whether it has all of these snake_case names, or their camelCase, as keys or headings.

    Never with --column, which asks for a file to be read as a plain table.
    """
    if file.renames:
        return False
    if _is_json(file):
        text, pattern = file.head, r'"{}"\s*:'
    elif file.head == "PAR1":
        text, pattern = _parquet_footer(file), r"[\0-\x1f]{}(?![a-z_])"
    else:
        text = "\n".join(file.head.split("\n")[:_HEADER_WITHIN_LINES])
        pattern = r'(?:^|[,;\t|]) ?"?{}"? ?(?:$|[,;\t|])'
    spellings = (pattern.format(name.replace("_", "[_ ]?")) for name in names)
    return all(re.search(each, text, re.IGNORECASE | re.MULTILINE) for each in spellings)


def names_ttft(file: InputFile) -> bool:
    """Whether it may be somebody's own table, however many headings it shares with an export."""
    return has_fields(file, r"(ttft|time_to_first_token|first_token_(latency|received))[\w ()]*")


def _is_json(file: InputFile) -> bool:
    return from_first_value(file.head).startswith(("{", "["))


def _parquet_footer(file: InputFile) -> str:
    """It names each column in plain text, so no row need be decoded."""
    with file.path.open("rb") as raw:
        raw.seek(max(raw.seek(0, os.SEEK_END) - _FOOTER_BYTES, 0))
        return raw.read().decode("latin-1")


def calls_in(
    file: InputFile,
    tool: str,
    calls_of: Callable[[Json], Iterable[Json]],
    lists: Sequence[str] = (),
    first_token: str | None = None,
) -> Iterator[Json]:
    """`calls_of` is given each row under plain names, and each in the `lists` that a row holds.

    `first_token` names the column of that time, if the file could also be read as a plain table.
    """
    values = values_in(text_blocks(file.path), file.path) if _is_json(file) else _table_rows(file)
    for line, value in values:
        try:
            for row in _with_inner_rows(value, lists):
                yield from calls_of(row)
        except (*SHAPE_ERRORS, RecursionError) as error:
            message = f"{file.path}, line {line}: not as {tool} writes it ({error!r:.120})."
            if first_token:
                message += (
                    " If it is a table that was edited, add --column request_received_at=start_time"
                    f" --column first_token_received_at={first_token}."
                )
            raise InputError(message) from None


def _with_inner_rows(value: Any, lists: Sequence[str]) -> Iterator[Json]:
    row = {_plain_name(name): cell for name, cell in value.items()}
    yield row
    for name in lists:
        inner = row.get(name)
        for each in inner if isinstance(inner, list) else [inner]:
            if isinstance(each, dict):
                yield from _with_inner_rows(each, lists)


def _table_rows(file: InputFile) -> Iterator[tuple[int, Json]]:
    def is_header(headings: Sequence[str]) -> bool:
        return not {"starttime", "timestamp"}.isdisjoint(map(plain_name, headings))

    for batch in read_batches(file.path, is_header):
        if batch.overfull:
            line = batch.lines[batch.overfull[0]]
            raise InputError(f"{file.path}, line {line}: more cells than headings.")
        columns = {
            heading: column.tolist() if hasattr(column, "tolist") else column
            for heading, column in batch.columns.items()
        }
        for place, line in enumerate(batch.lines):
            row: Json = {}
            for heading, column in columns.items():
                cell = _cell(column[place])
                outer, dot, inner = heading.partition(".")
                if dot and isinstance(row.setdefault(outer, {}), dict):
                    row[outer][inner] = cell
                else:
                    row[heading] = cell
            yield line, row


def _cell(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    text = cell.strip().strip('"')  # Langfuse writes each cell of a CSV as JSON.
    return None if text.lower() in cells.EMPTY else text


def object_in(holder: Json, *path: str) -> Json:
    """Empty if there is none. A table or a database holds an object as the text of its JSON."""
    for name in path:
        inner = holder.get(name)
        if isinstance(inner, str) and inner.startswith("{"):
            try:
                inner = json.loads(inner)
            except ValueError:
                inner = None
        holder = inner if isinstance(inner, dict) else {}
    return holder


def count_of(cell: Any) -> int | None:
    """None for what is no number, as the wait is of use without it."""
    count = cells.counts([cell])[0] if isinstance(cell, str) else cell
    return int(count) if count is not None and math.isfinite(count) else None


def moment_s(cell: Any) -> float | None:
    """Of ISO 8601 or a Unix time."""
    if cell is None or cell == "":
        return None
    text = cell.isoformat() if isinstance(cell, datetime) else str(cell)
    if re.fullmatch(r"[\d.]+", text):
        if 0 < float(text) < times.EARLIEST_UNIX_S:  # Such as a spreadsheet's day number.
            raise ValueError(f"{text} is no Unix time")
        return float(text) / times.units_per_s(float(text)) or None
    return times.iso_time_s(text.removesuffix(" UTC"))


def instants(start: Any, first_token: Any, end: Any) -> Json:
    """A first token at the very end is what these tools write for a call that did not stream."""
    start_s, first_s, end_s = moment_s(start), moment_s(first_token), moment_s(end)
    if start_s is None:
        raise ValueError("a call has no start time")

    def since_ms(at_s: float | None) -> float | None:
        return None if at_s is None else round(1000 * (at_s - start_s), 3)

    ttft_ms = None if first_s == end_s else since_ms(first_s)
    return {"due_at": start_s, "ttft_ms": ttft_ms, "e2e_ms": since_ms(end_s)}


def timed_calls(file: InputFile, what: str, calls: Iterable[Json], hint: str) -> Columns:
    """Each call is the fields of a record. One that ended well with no first token is left out.

    `what` completes "The file is", and `hint` says how to get first-token times.
    """
    total = untimed = unended = timed = 0

    def records() -> Iterator[Record]:
        nonlocal total, untimed, unended, timed
        for total, fields in enumerate(calls, 1):
            record = _record(fields, total)
            if record.ok and record.ttft_ms is None and record.waited_ms is None:
                untimed += 1
                if record.e2e_ms is None:  # It never ended, so its user may be waiting still.
                    unended += 1
                    yield record
            else:
                timed += record.ok and record.ttft_ms is not None
                yield record

    try:
        columns = tabulate(records(), file.is_wide)
    except SHAPE_ERRORS as error:
        raise InputError(f"{file.path} seems {what}, but is malformed ({error!r:.120}).") from None
    if not total:
        raise InputError(f"{file.path} is {what}, with no model call in it. {hint}")
    if untimed and not timed:
        raise InputError(f"{file.path} is {what}, with no first-token time in it. {hint}")
    if unended:
        file.run.warnings.append(
            f"{unended:,} of {total:,} calls have no first token and no end. They hung, or were "
            "still running at the export."
        )
    if untimed := untimed - unended:
        file.run.warnings.append(
            f"Left out {untimed:,} of {total:,} calls, which have no first-token time. {hint}"
        )
    return columns


def _record(fields: Json, number: int) -> Record:
    known = {name: each for name, each in fields.items() if each is not None}
    for name in known.keys() & {"id", "model", "host"}:  # JSON may hold half a surrogate pair.
        known[name] = str(known[name]).encode(errors="replace").decode()
    defaults = {"id": f"request {number}", "due_at": math.nan}
    record = msgspec.convert(defaults | known, Record, strict=False)
    later_tokens = (record.output_tokens or 0) - record.hidden_reasoning_tokens - 1
    if not record.ok:
        record.ttft_ms = record.ttft_ms or None  # Some tools write 0 for none.
    elif record.ttft_ms and record.e2e_ms and later_tokens > 0 and not record.token_gaps_ms:
        record.mean_gap_ms = max(record.e2e_ms - record.ttft_ms, 0) / later_tokens
    return record
