import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.output import refuse_to_overwrite, say
from ttft.errors import InputError
from ttft.runs.files import write_file


class TableFormat(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"


def export(
    files: options.RequestFiles,
    to: Annotated[TableFormat, typer.Option(help="The format.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: standard output.")
    ] = None,
    column_names: options.ColumnNames = None,
) -> None:
    """Write requests as a table, one row each."""
    from ttft.diagnose.calls import mark_abandoned
    from ttft.diagnose.cold import mark_cold
    from ttft.diagnose.mended import mark_warming
    from ttft.record.export import to_csv, to_jsonl, to_parquet

    refuse_to_overwrite(files, out)
    if to is TableFormat.PARQUET and out is None and sys.stdout.isatty():
        raise InputError("Parquet is not text. Name a file with --out.")
    loaded = options.load_files(files, column_names, is_wide=True)
    for warning in loaded.warnings:
        say(f"Warning: {warning}")
    mark_abandoned(loaded)
    mark_cold(loaded)
    mark_warming(loaded)
    write = {TableFormat.JSONL: to_jsonl, TableFormat.CSV: to_csv, TableFormat.PARQUET: to_parquet}[
        to
    ]
    data = write(loaded.table.where(~loaded.table.flag("warmup")))
    if out is None:
        sys.stdout.buffer.writelines(data)
    else:
        write_file(out, data)
