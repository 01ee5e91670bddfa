"""Turning records into columns, a batch at a time."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from ttft.record.fingerprints import UNKNOWN_REUSE, Reuse, ReuseFinder
from ttft.record.record import MARKS, Marks, Mending, Record, ServerTimings, Stage, Traits
from ttft.record.table import SHADOWED, SPARED, STAGE, TAG, TEXT, Columns, Labels, joined

Fields = dict[str, Sequence[Any]]

# Past this, the gaps of only every second request are kept, then every fourth, and so on.
MAX_GAPS = 1 << 18
# An application that puts an id into a name would otherwise get a column for each request.
MAX_OWN_NAMES = 32
_BATCH_RECORDS = 1024

_NUMBERS = [
    "due_at", "ttft_ms", "ttfv_ms", "e2e_ms", "send_lag_ms", "headers_ms", "waited_ms",
    "dns_ms", "connect_ms", "tls_ms", "send_ms", "admission_ms", "gateway_ms",
    "application_ms", "retry_ms", "network_ms", "held_ms", "queue_depth", "duplicated_tokens",
    "input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens", "retrieved_tokens",
    "planned_input_tokens", "planned_cached_tokens", "planned_output_tokens",
]  # fmt: skip
COUNTS = ("retries", "reasoning_events")  # Absent is 0.
# Absent is false.
FLAGS = ("warmup", "cold", "buffered", "ttft_is_upper_bound", "hung_up", "simulated")
_LABELS = ("model", "step", "host", "server_kind", "region", "request_type", "mends_on")


def tabulate(records: Iterable[Record], is_wide: bool = False) -> Columns:
    """A wide table keeps the marks and every digit."""
    parts: list[Columns] = []
    stride, records = 1, iter(records)
    own_names: dict[str, set[str]] = {STAGE: set(), TAG: set(), SPARED: set()}
    kept_gaps, finder = 0, ReuseFinder()
    while batch := list(islice(records, _BATCH_RECORDS)):
        fields = _by_field(batch)
        part = _columns(fields, own_names, is_wide)
        _add_traits(part, fields["traits"])
        _add_pace(part, batch, fields)
        if any(fields["fingerprints"]):
            add_reuse(part, _find_reuse(batch, len(parts) * _BATCH_RECORDS, finder))
        if stride <= _BATCH_RECORDS or len(parts) % (stride // _BATCH_RECORDS) == 0:
            kept_gaps += _add_gaps(part, batch, stride)
        parts.append(part if is_wide else part.compact())
        while kept_gaps > MAX_GAPS:
            stride *= 2
            kept_gaps = sum(_thin_gaps(each, number, stride) for number, each in enumerate(parts))
    return joined(parts)


def _by_field(structs: Sequence[Struct]) -> Fields:
    """Transposing once is three times as quick as reading each field of each."""
    values = zip(*map(astuple, structs), strict=True)
    return dict(zip(structs[0].__struct_fields__, values, strict=True))


def _columns(fields: Fields, own_names: dict[str, set[str]], is_wide: bool) -> Columns:
    columns = Columns(np.array(fields["id"], TEXT), {})
    _add_numbers(columns, fields, _NUMBERS)
    _add_numbers(columns, fields, [name for name in COUNTS + FLAGS if any(fields[name])])
    if any(fields["server"]):
        timings = _by_field([each or ServerTimings() for each in fields["server"]])
        _add_numbers(columns, timings, timings)
    if is_wide and any(fields["marks"]):
        _add_numbers(columns, _by_field([each or Marks() for each in fields["marks"]]), MARKS)

    texts = {name: fields[name] for name in _LABELS}
    if any(failures := fields["failure"]):
        texts["failure"] = [failure and failure.kind.value for failure in failures]
        texts["failure_message"] = [failure and failure.message for failure in failures]
    if any(fields["tools"]):
        texts["tools"] = [",".join(names) or None for names in fields["tools"]]
    for name in dict.fromkeys(chain.from_iterable(fields["tags"])):
        if _has_room(own_names[TAG], name):
            texts[TAG + name] = [tags.get(name) for tags in fields["tags"]]
    _add_labels(columns, texts)
    _add_stages(columns, fields["stages"], own_names[STAGE])
    if any(fields["mends"]):
        _add_mends(columns, fields["mends"], own_names[SPARED])
    return columns


def _add_numbers(columns: Columns, fields: Fields, names: Iterable[str]) -> None:
    for name in names:
        values = fields[name]
        if values[0] is not None or values.count(None) < len(values):
            columns.numbers[name] = np.array(values, np.float64)


def _add_labels(columns: Columns, texts: Fields) -> None:
    columns.labels |= {name: Labels.of(values) for name, values in texts.items() if any(values)}


def _has_room(names: set[str], name: str) -> bool:
    if len(names) < MAX_OWN_NAMES:
        names.add(name)
    return name in names


def _add_stages(columns: Columns, by_record: Sequence[list[Stage]], names: set[str]) -> None:
    if not (stages := list(chain.from_iterable(by_record))):
        return
    rows = np.repeat(np.arange(len(by_record)), list(map(len, by_record)))
    codes, seen = Labels.of([stage.name for stage in stages])
    for prefix, field in ((STAGE, "charged_ms"), (SHADOWED, "shadowed_ms")):
        values_ms = np.array(list(map(attrgetter(field), stages)))
        for code in np.unique(codes[values_ms != 0]):
            name = prefix + (own if _has_room(names, own := seen[code] or "") else "others")
            sums_ms = np.bincount(rows, values_ms * (codes == code), len(by_record))
            columns.numbers[name] = sums_ms + columns.numbers.get(name, 0.0)


def _add_mends(columns: Columns, by_record: Sequence[list[Mending]], names: set[str]) -> None:
    spared = [{each.name: each.spared_tokens for each in mendings} for mendings in by_record]
    counts: Fields = {"spared_tokens": [sum(own.values()) if own else None for own in spared]}
    for name in dict.fromkeys(chain.from_iterable(spared)):
        if _has_room(names, name):
            counts[SPARED + name] = [own.get(name) for own in spared]
    _add_numbers(columns, counts, counts)
    _add_labels(columns, {"mends": [",".join(own) or None for own in spared]})


def _add_traits(columns: Columns, traits: Sequence[Traits | None]) -> None:
    if not any(traits):
        return
    fields = _by_field([each or Traits() for each in traits])
    _add_numbers(columns, fields, ["attempt", "gateway_retries", "marks_cache"])
    texts = {name: fields[name] for name in ("api", "client", "gateway")}
    texts["features"] = [",".join(features) or None for features in fields["features"]]
    texts["options"] = [
        ",".join(f"{name}={value}" for name, value in sorted(options.items())) or None
        for options in fields["options"]
    ]
    _add_labels(columns, texts)


def _add_pace(columns: Columns, batch: list[Record], fields: Fields) -> None:
    if any(fields["hung_up"]):
        _add_numbers(columns, {"silence_ms": [each.silence_ms for each in batch]}, ["silence_ms"])
    is_plain = not any(
        any(fields[name]) for name in ("token_gaps_ms", "buffered", "tokens_with_first")
    )
    if is_plain and None not in fields["mean_gap_ms"]:
        columns.numbers["itl_ms"] = np.array(fields["mean_gap_ms"], np.float64)
        return
    _add_numbers(columns, {"itl_ms": [record.itl_ms for record in batch]}, ["itl_ms"])
    if any(clumps := list(map(Record.first_clump, batch))):
        tokens, gaps_ms = np.array([clump or (None, None) for clump in clumps], np.float64).T
        columns.numbers |= {"tokens_with_first": tokens, "later_gap_ms": gaps_ms}


def _find_reuse(batch: list[Record], first_row: int, finder: ReuseFinder) -> list[Reuse]:
    found = [UNKNOWN_REUSE] * len(batch)
    for row, record in sorted(enumerate(batch), key=lambda pair: pair[1].due_at):
        found[row] = finder.add(record, first_row + row)
    return found


def add_reuse(columns: Columns, found: Sequence[Reuse]) -> None:
    """One for each row."""
    for name, values in zip(Reuse._fields, zip(*found, strict=True), strict=True):
        if name.startswith("broke_"):
            columns.labels[name] = Labels.of(values)
        else:
            columns.numbers[name] = np.array(values, np.float64)


def _add_gaps(columns: Columns, batch: list[Record], stride: int) -> int:
    gaps_ms = [[] if record.buffered else record.token_gaps_ms for record in batch[::stride]]
    rows = np.arange(0, len(batch), stride, dtype=np.int32)
    columns.gap_rows = np.repeat(rows, list(map(len, gaps_ms)))
    columns.gaps_ms = np.fromiter(chain.from_iterable(gaps_ms), np.float32, len(columns.gap_rows))
    return len(columns.gaps_ms)


def _thin_gaps(columns: Columns, batch_number: int, stride: int) -> int:
    kept = (columns.gap_rows.astype(np.int64) + batch_number * _BATCH_RECORDS) % stride == 0
    columns.gap_rows, columns.gaps_ms = columns.gap_rows[kept], columns.gaps_ms[kept]
    return len(columns.gaps_ms)
