"""Records as a flat table, one row a request."""

import csv
import io
import tempfile
from collections.abc import Iterable
from pathlib import Path

import msgspec

from ttft.record.record import Record, ServerTimings

_RECORD_COLUMNS = {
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
}
_SERVER_FIELDS = ServerTimings.__struct_fields__
COLUMN_TYPES = {
    **_RECORD_COLUMNS,
    **{f"server_{name}": "DOUBLE" for name in _SERVER_FIELDS},
    **dict.fromkeys(["failure", "failure_message"], "VARCHAR"),
}


def to_row(record: Record) -> dict[str, object]:
    row = {name: getattr(record, name) for name in _RECORD_COLUMNS}
    if row["itl_ms"] is not None:
        row["itl_ms"] = round(row["itl_ms"], 3)
    for name in _SERVER_FIELDS:
        row[f"server_{name}"] = getattr(record.server, name, None)
    row["failure"] = record.failure.kind.value if record.failure else None
    row["failure_message"] = record.failure.message if record.failure else None
    return row


def to_jsonl(records: Iterable[Record]) -> bytes:
    return b"".join(msgspec.json.encode(to_row(record)) + b"\n" for record in records)


def to_csv(records: Iterable[Record]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMN_TYPES)
    writer.writerows(map(_spreadsheet_cell, to_row(record).values()) for record in records)
    return text.getvalue().encode()


def _spreadsheet_cell(value: object) -> object:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        text = "".join(char if char.isprintable() else " " for char in value)
        # A spreadsheet would run such a cell as a formula.
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return value


def to_parquet(records: Iterable[Record]) -> bytes:
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        rows, table = Path(folder) / "rows.jsonl", Path(folder) / "table.parquet"
        rows.write_bytes(to_jsonl(records))
        relation = database.read_json(str(rows), columns=COLUMN_TYPES, format="newline_delimited")
        relation.write_parquet(str(table))
        return table.read_bytes()
