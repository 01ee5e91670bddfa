"""Requests as a flat table, one row each."""

import csv
import io
import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from ttft.record.record import MARKS, ServerTimings
from ttft.record.table import SPARED, STAGE, TAG, Table

_ALWAYS = {
    "id": "VARCHAR",
    "ok": "BOOLEAN",
    **dict.fromkeys(["ttft_ms", "ttfv_ms", "send_lag_ms", "itl_ms", "e2e_ms"], "DOUBLE"),
    **dict.fromkeys(["input_tokens", "output_tokens", "cached_tokens"], "BIGINT"),
    **dict.fromkeys(["buffered", "cold", "ttft_is_upper_bound"], "BOOLEAN"),
    **dict.fromkeys(
        ["due_at", "dns_ms", "connect_ms", "tls_ms", "send_ms", "headers_ms"], "DOUBLE"
    ),
    "reasoning_tokens": "BIGINT",
    **dict.fromkeys(["model", "step"], "VARCHAR"),
    **{f"server_{name}": "DOUBLE" for name in ServerTimings.__struct_fields__},
    **dict.fromkeys(["failure", "failure_message"], "VARCHAR"),
}
_IF_KNOWN = {
    **dict.fromkeys(MARKS, "DOUBLE"),
    **dict.fromkeys(["application_ms", "retry_ms", "network_ms", "held_ms", "paint_ms"], "DOUBLE"),
    **dict.fromkeys(["retries", "reasoning_events", "retrieved_tokens", "queue_depth"], "BIGINT"),
    "admission_ms": "DOUBLE",
    "duplicated_tokens": "BIGINT",
    "broke_at": "VARCHAR",
    **dict.fromkeys(["waited_ms", "gateway_ms"], "DOUBLE"),
    **dict.fromkeys(["conversation", "turn", "attempt", "concurrency", "cache_hit"], "BIGINT"),
    **dict.fromkeys(["api", "client", "gateway", "features", "options"], "VARCHAR"),
    "simulated": "BOOLEAN",
    **dict.fromkeys(["host", "server_kind", "region", "request_type", "tools"], "VARCHAR"),
    "mends": "VARCHAR",
    **dict.fromkeys(["spared_tokens", "warming_tokens"], "BIGINT"),
}
_BATCH_ROWS = 4096


def _column_types(table: Table) -> dict[str, str]:
    known = table.columns.numbers.keys() | table.columns.labels.keys()
    return {
        **_ALWAYS,
        **{name: kind for name, kind in _IF_KNOWN.items() if name in known},
        **{SPARED + name: "BIGINT" for name in table.names_after(SPARED)},
        **{STAGE + name: "DOUBLE" for name in table.names_after(STAGE)},
        **{TAG + name: "VARCHAR" for name in table.names_after(TAG)},
    }


def _rows(table: Table) -> Iterator[tuple[object, ...]]:
    types = _column_types(table)
    for start in range(0, len(table), _BATCH_ROWS):
        batch = replace(table, rows=table.rows[start : start + _BATCH_ROWS])
        yield from zip(*(_cells(batch, name, kind) for name, kind in types.items()), strict=True)


def _cells(table: Table, name: str, kind: str) -> list[object]:
    if name == "id":
        return list(table.columns.ids[table.rows].tolist())
    if kind == "VARCHAR":
        return list(table.labels(name).tolist())
    if kind == "BOOLEAN":
        return list((table.ok if name == "ok" else table.flag(name)).tolist())
    digits = None if kind == "BIGINT" else 6 if name.endswith("_at") else 3
    values = table[name.removeprefix("server_")].tolist()
    return [round(value, digits) if math.isfinite(value) else None for value in values]


def to_jsonl(table: Table) -> Iterator[bytes]:
    names = list(_column_types(table))
    for row in _rows(table):
        yield msgspec.json.encode(dict(zip(names, row, strict=True))) + b"\n"


def to_csv(table: Table) -> Iterator[bytes]:
    for rows in ([_column_types(table)], _rows(table)):
        for row in rows:
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerow(map(_spreadsheet_cell, row))
            yield text.getvalue().encode()


def _spreadsheet_cell(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        text = "".join(char if char.isprintable() else " " for char in value)
        # A spreadsheet would run such a cell as a formula.
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return value


def to_parquet(table: Table) -> Iterator[bytes]:
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        rows, result = Path(folder) / "rows.jsonl", Path(folder) / "table.parquet"
        with rows.open("wb") as file:
            file.writelines(to_jsonl(table))
        types = _column_types(table)
        database.read_json(str(rows), columns=types, format="newline_delimited").write_parquet(
            str(result)
        )
        yield result.read_bytes()
