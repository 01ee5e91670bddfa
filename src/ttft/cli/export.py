import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.output import refuse_to_overwrite, say, write_file
from ttft.errors import InputError


class Format(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"
    PARQUET = "parquet"


def export(
    file: options.RecordsFile,
    to: Annotated[Format, typer.Option(help="The format.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: standard output.")
    ] = None,
) -> None:
    """Write a run as a table, one row a request."""
    from ttft.explain.cold import mark_cold
    from ttft.record import export as tables
    from ttft.record.file import read_run
    from ttft.record.table import to_table

    refuse_to_overwrite(file, out)
    run = read_run(file)
    for warning in run.warnings:
        say(f"Warning: {warning}")
    table = to_table(run.records)
    mark_cold(table)
    for record, is_cold in zip(run.records, table.flag("cold"), strict=True):
        record.cold = bool(is_cold)
    records = [record for record in run.records if not record.warmup]
    if to is Format.PARQUET:
        if out is None and sys.stdout.isatty():
            raise InputError("Parquet is not text. Name a file with --out.")
        data = tables.to_parquet(records)
    else:
        data = tables.to_csv(records) if to is Format.CSV else tables.to_jsonl(records)
    if out is None:
        sys.stdout.buffer.write(data)
    else:
        write_file(out, data)
