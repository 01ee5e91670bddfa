"""Reading traces to replay: Mooncake, Azure, and ttft's own records."""

from dataclasses import dataclass, replace
from pathlib import Path

from ttft.apis.request import Body
from ttft.errors import InputError
from ttft.inputs.documents import from_first_value, json_values, read_text
from ttft.inputs.moments import offsets_s
from ttft.inputs.names import plain_name
from ttft.inputs.records import read_run
from ttft.inputs.sheets import sheet_rows, whole_number
from ttft.workload.lengths import MAX_TOKENS
from ttft.workload.turns import Job, Turn

_MOONCAKE_BLOCK_TOKENS = 512
_COLUMNS = {
    "TIMESTAMP": ("timestamp", "time", "arrivaltime"),
    "ContextTokens": (
        "contexttokens",
        "inputlength",
        "inputtokens",
        "prompttokens",
        "requesttokens",
    ),
    "GeneratedTokens": (
        "generatedtokens",
        "outputlength",
        "outputtokens",
        "completiontokens",
        "responsetokens",
    ),
}


@dataclass(frozen=True, slots=True)
class _Entry:
    due_s: float
    input_tokens: int
    output_tokens: int
    blocks: tuple[tuple[int, int], ...] = ()
    body: Body | None = None


def read_trace(path: Path, time_scale: float, length_scale: float) -> tuple[Job, ...]:
    """Times and lengths are multiplied by their scales. Blocks shrink too, and stay shared."""
    text = "" if path.is_dir() else read_text(path)
    if path.is_dir() or '"version"' in text[:64]:
        entries = _own_records(path)
    elif from_first_value(text[:4096]).startswith(("{", "[")):
        entries = _mooncake(text, path)
    else:
        entries = (
            _from_rows(list(sheet_rows(text, path, _COLUMNS, {})), path, 1.0)
            if text.strip()
            else []
        )
    if not entries:
        raise InputError(f"{path} holds no request to replay.")

    def scaled(tokens: int) -> int:
        return min(max(round(tokens * length_scale), 1), MAX_TOKENS)

    jobs = []
    for entry in sorted(entries, key=lambda entry: entry.due_s):
        blocks = tuple((key, scaled(tokens)) for key, tokens in entry.blocks)
        turn = Turn(scaled(entry.input_tokens), scaled(entry.output_tokens), blocks)
        if entry.body and length_scale == 1:
            turn = replace(turn, body=entry.body)
        jobs.append(Job((turn,), entry.due_s * time_scale))
    return tuple(jobs)


def _from_rows(
    rows: list[tuple[int, dict[str, str]]], path: Path, time_units_per_s: float
) -> list[_Entry]:
    if not rows:
        return []
    counts = [
        [
            whole_number(row[name], what, f"{path}, line {line}", MAX_TOKENS)
            for name, what in _COUNTS
        ]
        for line, row in rows
    ]
    times_s = offsets_s([(line, row["TIMESTAMP"]) for line, row in rows], path, time_units_per_s)
    return [
        _Entry(due_s, tokens[0], tokens[1]) for due_s, tokens in zip(times_s, counts, strict=True)
    ]


_COUNTS = (("ContextTokens", "the input length"), ("GeneratedTokens", "the output length"))


def _mooncake(text: str, path: Path) -> list[_Entry]:
    rows, hash_ids = [], []
    keys: dict[int | str, int] = {}
    for line, value in json_values(text, path):
        if not isinstance(value, dict):
            raise InputError(
                f"{path}, line {line}: expected an object with timestamp, "
                "input_length and output_length."
            )
        fields = {plain_name(name): item for name, item in value.items()}
        row = {
            name: next(
                (str(fields[alias]) for alias in aliases if fields.get(alias) is not None), ""
            )
            for name, aliases in _COLUMNS.items()
        }
        for name, field in zip(
            _COLUMNS, ("timestamp", "input_length", "output_length"), strict=True
        ):
            if not row[name]:
                raise InputError(f"{path}, line {line}: {field} is missing.")
        ids = fields.get("hashids") or []
        if not isinstance(ids, list) or not all(isinstance(each, int | str) for each in ids):
            raise InputError(f"{path}, line {line}: hash_ids must be a list of ids.")
        rows.append((line, row))
        hash_ids.append([keys.setdefault(each, len(keys)) for each in ids])
    entries = []
    for entry, ids in zip(_from_rows(rows, path, 1000.0), hash_ids, strict=True):
        starts = range(0, entry.input_tokens, _MOONCAKE_BLOCK_TOKENS)
        sizes = (min(_MOONCAKE_BLOCK_TOKENS, entry.input_tokens - start) for start in starts)
        blocks = tuple(zip(ids, sizes, strict=False))
        entries.append(_Entry(entry.due_s, entry.input_tokens, entry.output_tokens, blocks))
    return entries


def _own_records(path: Path) -> list[_Entry]:
    records = [record for record in read_run(path).records if not record.warmup]
    entries = []
    for record in records:
        input_tokens = record.input_tokens or record.planned_input_tokens
        output_tokens = record.output_tokens or record.planned_output_tokens or 1
        if input_tokens is None:
            raise InputError(f"{path}: the record {record.id} has no prompt length to replay.")
        shared_tokens = record.planned_cached_tokens or 0
        blocks = (
            ((record.group, shared_tokens),) if record.group is not None and shared_tokens else ()
        )
        entries.append(
            _Entry(
                record.due_at - records[0].due_at, input_tokens, output_tokens, blocks, record.body
            )
        )
    return entries
