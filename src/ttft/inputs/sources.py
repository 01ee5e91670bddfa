"""Recognising each file by its content, and pooling their requests."""

import contextlib
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ttft.errors import InputError
from ttft.inputs.documents import from_first_value
from ttft.inputs.formats import (
    aiperf,
    guidellm,
    har,
    langfuse,
    langsmith,
    litellm,
    llama_log,
    llmperf,
    ollama_answers,
    otlp,
    otlp_logs,
    own,
    sglang_bench,
    table,
    untimed,
    vllm_bench,
)
from ttft.inputs.formats.file import Format, Guess, InputFile
from ttft.inputs.records import stream_records
from ttft.inputs.tables import is_parquet
from ttft.inputs.text import DamagedFileError, text_blocks
from ttft.record.record import Record, SideCall
from ttft.record.run import Run, RunInfo
from ttft.record.table import Columns, Table, joined

# The first that recognises a file reads it.
FORMATS: list[Format] = [
    own,
    otlp,
    otlp_logs,
    har,
    langsmith,
    litellm,
    langfuse,
    aiperf,
    guidellm,
    sglang_bench,
    vllm_bench,
    llmperf,
    ollama_answers,
    llama_log,
    untimed,
    table,
]

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".har", ".gz")
_ROTATED = re.compile(r"\.(jsonl|csv)\.\d+$")
_HEAD_CHARS = 1 << 16
_NAMED_ROWS = 3
_DAY_MS = 86_400_000
_TOKEN_COUNTS = ("input_tokens", "output_tokens", "cached_tokens")
_FIGURES = ("ttft_ms", "ttfv_ms", "e2e_ms", "itl_ms", *_TOKEN_COUNTS)


@dataclass(slots=True)
class Loaded:
    table: Table  # With any warm-up, and without impossible rows.
    info: RunInfo | None  # Only of a single file.
    warnings: list[str]
    skipped: Counter[str] = field(default_factory=Counter)
    side_calls: list[SideCall] = field(default_factory=list)  # In the order sent.
    guesses: list[Guess] = field(default_factory=list)
    is_window: bool = False  # The latest of a stream, whose conversations keep their numbers.


def load(
    paths: Sequence[Path],
    renames: Mapping[str, str] | None = None,
    is_wide: bool = False,
    is_unbroken: bool = False,
) -> Loaded:
    """`renames` maps our column names to a table's. A wide table keeps the marks.

    An unbroken reading follows each conversation through its whole file, however large.
    """
    runs, parts, warnings = [], [], []
    guesses: list[Guess] = []
    for path, is_named in _files(paths).items():
        run = Run(None, [])
        try:
            with _rereadable(path) as source:
                parts.append(_read(source, run, renames or {}, is_wide, is_unbroken, guesses))
        except InputError as error:
            if is_named:
                raise
            warnings.append(f"Passed over a file. {error}")
            if isinstance(error, DamagedFileError):
                clause = f"{path.name} is damaged, and any requests in it are left out"
                guesses.append(Guess(f"The file {clause}.", clause))
        else:
            runs.append((path, run))
    if not parts:
        raise InputError(" ".join([f"{paths[0]} holds no file of requests.", *warnings[:1]]))
    for path, run in runs:
        warnings += (f"{path.name}: {text}" if runs[1:] else text for text in run.warnings)
    loaded = Loaded(Table.of(joined(parts)), None if runs[1:] else runs[0][1].info, warnings)
    loaded.guesses = list(dict.fromkeys(guesses))
    warnings += (guess.text for guess in loaded.guesses)
    side_calls = (call for _, run in runs for call in run.side_calls)
    loaded.side_calls = sorted(side_calls, key=lambda call: call.due_at)
    _add_paints(loaded.table.columns, {k: v for _, run in runs for k, v in run.painted_ms.items()})
    _drop_impossible(loaded)
    if loaded.table.flag("simulated").any():
        warnings.append("These requests are simulated, not measured.")
    return loaded


def own_records(paths: Sequence[Path]) -> Iterator[Record]:
    """Whole records from files that were loaded, where those are ttft's and can be read again."""
    for path in filter(Path.is_file, _files(paths)):
        with contextlib.suppress(InputError):
            yield from stream_records(path, Run(None, []))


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


@contextlib.contextmanager
def _rereadable(path: Path) -> Iterator[Path]:
    """Recognising a pipe would use up its first rows, so it is copied."""
    if not path.is_fifo():
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch) / path.name
        try:
            with path.open("rb") as pipe, copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
        except OSError as error:
            raise InputError(f"Can't read {path}: {error.strerror}.") from None
        try:
            yield copy
        except InputError as error:
            raise InputError(str(error).replace(str(copy), str(path))) from None


def _read(
    path: Path,
    run: Run,
    renames: Mapping[str, str],
    is_wide: bool,
    is_unbroken: bool,
    guesses: list[Guess],
) -> Columns:
    head = "PAR1" if is_parquet(path) else next(text_blocks(path), "")
    file = InputFile(path, from_first_value(head)[:_HEAD_CHARS], renames, is_wide, run, is_unbroken)
    columns = next(each for each in FORMATS if each.recognises(file)).read(file)
    guesses += file.guesses
    return columns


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
    tokens = (table[name] < 0 for name in _TOKEN_COUNTS)
    # Seven digits, and a file that rounds to milliseconds, may put an end a little too early.
    earliest_end_ms = ttft_ms * 0.999 - 1
    faults |= {
        "a TTFT of zero or less": table.ok & (ttft_ms <= 0),
        "a TTFT of over a day": ttft_ms > _DAY_MS,
        "an end before the first token": table["e2e_ms"] < earliest_end_ms,
        "a negative count of tokens": np.logical_or.reduce(list(tokens)),
    }
    # A failed request is a failure whatever its figures, so only those are left out.
    has_failed = ~table.ok
    spoilt_rows = table.rows[np.logical_or.reduce(list(faults.values())) & has_failed]
    for name in table.columns.numbers.keys() & _FIGURES:
        table.columns.numbers[name][spoilt_rows] = np.nan
    kept = np.ones(len(table), np.bool_)
    for reason, is_spoilt in faults.items():
        is_faulty = is_spoilt & ~has_failed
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
