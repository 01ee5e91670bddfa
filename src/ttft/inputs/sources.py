"""Recognising each file by its content, and pooling their requests."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ttft.errors import InputError
from ttft.inputs import own
from ttft.record.file import open_text
from ttft.record.run import Run, RunInfo
from ttft.record.table import Columns, Table, joined
from ttft.record.tabulate import tabulate

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".gz")
_ROTATED = re.compile(r"\.(jsonl|csv)\.\d+$")
_OUR_LINE = re.compile(r'(?=.*"type": ?"(request|run|paint)")\{.*"version": ?\d')
_HEAD_CHARS = 1 << 16
_NAMED_ROWS = 3


@dataclass(slots=True)
class Loaded:
    table: Table  # With any warm-up, and without impossible rows.
    info: RunInfo | None  # Only of a single file.
    warnings: list[str]
    skipped: Counter[str] = field(default_factory=Counter)


def load(
    paths: Sequence[Path], renames: Mapping[str, str] | None = None, is_wide: bool = False
) -> Loaded:
    """`renames` maps our column names to a table's. A wide table keeps the marks."""
    runs, parts, warnings = [], [], []
    for path, is_named in _files(paths).items():
        run = Run(None, [])
        try:
            parts.append(_read(path, run, renames or {}, is_wide))
        except InputError as error:
            if is_named:
                raise
            warnings.append(f"Passed over a file. {error}")
        else:
            runs.append((path, run))
    if not parts:
        raise InputError(" ".join([f"{paths[0]} holds no file of requests.", *warnings[:1]]))
    for path, run in runs:
        warnings += (f"{path.name}: {text}" if runs[1:] else text for text in run.warnings)
    loaded = Loaded(Table.of(joined(parts)), None if runs[1:] else runs[0][1].info, warnings)
    _add_paints(loaded.table.columns, {k: v for _, run in runs for k, v in run.painted_ms.items()})
    _drop_impossible(loaded)
    if loaded.table.flag("simulated").any():
        warnings.append("These requests are simulated, not measured.")
    return loaded


def _files(paths: Sequence[Path]) -> dict[Path, bool]:
    """Each file once, and whether it was named, rather than found in a folder."""
    files: dict[Path, tuple[Path, bool]] = {}
    for path in paths:
        if (path / "records.jsonl").is_file() and (path / "profile.json").is_file():
            path /= "records.jsonl"
        found = sorted(filter(_may_hold_requests, path.rglob("*"))) if path.is_dir() else [path]
        for file in found:
            files.setdefault(file.resolve(), (file, len(found) == 1))
    return dict(files.values())


def _may_hold_requests(path: Path) -> bool:
    has_suffix = path.suffix.lower() in _SUFFIXES or bool(_ROTATED.search(path.name))
    return has_suffix and not path.name.startswith(".") and path.is_file()


def _read(path: Path, run: Run, renames: Mapping[str, str], is_wide: bool) -> Columns:
    try:
        with open_text(path) as file:
            head = file.read(_HEAD_CHARS).lstrip("\ufeff \t\n")
    except (OSError, EOFError) as error:
        raise InputError(f"{path} is damaged ({error}).") from None
    if not head or _OUR_LINE.match(head):
        return own.read(path, run, is_wide)

    from ttft.inputs import otlp, peers, tables

    if head[0] in "{[":
        if '"resourceSpans"' in head or '"resource_spans"' in head or '"scopeSpans"' in head:
            return tabulate(otlp.read(path, run.warnings), is_wide)
        if reader := peers.reader_for(head):
            return tabulate(peers.checked(reader, path), is_wide)
    return tables.read(path, head, renames, run.warnings, is_wide)


def _add_paints(columns: Columns, painted_ms: dict[str, float]) -> None:
    """A front end's wait, beyond the application's, is a last phase."""
    if painted_ms and "ttfv_ms" in columns.numbers:
        numbers = columns.numbers
        whole_ms = np.array([painted_ms.get(id, np.nan) for id in columns.ids.tolist()])
        paint_ms = np.maximum(whole_ms - numbers["ttfv_ms"], 0).astype(numbers["ttfv_ms"].dtype)
        numbers["paint_ms"] = paint_ms
        for name in numbers.keys() & {"ttft_ms", "ttfv_ms", "e2e_ms"}:
            numbers[name] = numbers[name] + np.nan_to_num(paint_ms)


def _drop_impossible(loaded: Loaded) -> None:
    table = loaded.table
    ttft_ms, reasons = table["ttft_ms"], table.labels("impossible")
    faults = {name: reasons.among([name]) for name in reasons.names if name}
    tokens = (table[name] < 0 for name in ("input_tokens", "output_tokens", "cached_tokens"))
    faults |= {
        "a TTFT of zero or less": table.ok & (ttft_ms <= 0),
        "a TTFT of over a day": ttft_ms > 86_400_000,
        "an end before the first token": table["e2e_ms"] < ttft_ms * 0.999 - 1,
        "a negative count of tokens": np.logical_or.reduce(list(tokens)),
    }
    kept = np.ones(len(table), np.bool_)
    for reason, is_faulty in faults.items():
        if count := int((is_faulty & kept).sum()):
            ids = table.columns.ids[np.sort(table.rows[is_faulty & kept])[:_NAMED_ROWS]].tolist()
            named = ", ".join(id[:40] for id in ids) + (" and others" if count > len(ids) else "")
            loaded.warnings.append(
                f"Left out {count:,} of {len(table):,} rows for {reason}: {named}."
            )
            loaded.skipped[reason] = count
            kept &= ~is_faulty
    if loaded.skipped and not kept.any():
        raise InputError(f"No row can be used. {' '.join(loaded.warnings)}")
    loaded.table = table.where(kept)
