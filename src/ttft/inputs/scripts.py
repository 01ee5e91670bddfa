"""The traffic that `ttft fix` plays: the requests in a file, or made-up ones of their lengths."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ttft.apis.known import API_NAMES, api_named
from ttft.apis.segments import prompt_text
from ttft.apis.tokens import BYTES_PER_TOKEN
from ttft.errors import InputError
from ttft.inputs.logged import NoBodiesError, holds_records, read_logged
from ttft.inputs.records import stream_records
from ttft.inputs.reference import plain_prompt
from ttft.inputs.sources import load
from ttft.record.run import Run
from ttft.workload.made_up import RequestShape, made_up_lines
from ttft.workload.script import Script, ScriptLine

MOST_REQUESTS = 400
_MOST_CHARS = 32 << 20
_MOST_MADE_UP_TOKENS = 200_000  # Of one prompt.
_NO_PROMPTS = (
    "This file keeps no prompts, so made-up words of the same lengths are sent, and no mend is "
    "tried. To keep them, use --keep-prompts with ttft proxy or ttft run."
)


def read_script(path: Path, concurrency: int | None, most_at_once: int) -> Script:
    """Of a long file, only the first requests are read."""
    try:
        lines = list(_first(_lines(path)))
    except InputError as error:
        lines, refusal = [], error
    else:
        refusal = NoBodiesError(f"{path} holds no request bodies, nor their lengths.")
    if lines:
        if all(each.sent_s is not None for each in lines):  # A record is written as it ends.
            lines.sort(key=lambda each: each.sent_s or 0.0)
        return Script.of(lines, path.name, True, concurrency, most_at_once)
    if not (shapes := _shapes(path)):
        raise refusal
    lines = list(_first(made_up_lines(shapes)))
    script = Script.of(lines, f"the lengths in {path.name}", False, concurrency, most_at_once)
    script.warnings.append(_NO_PROMPTS)
    return script


def _first(lines: Iterable[ScriptLine]) -> Iterator[ScriptLine]:
    chars = 0
    for count, line in enumerate(lines, 1):
        yield line
        chars += len(prompt_text(line.body))
        if count == MOST_REQUESTS or chars > _MOST_CHARS:
            return


def _lines(path: Path) -> Iterator[ScriptLine]:
    if body := plain_prompt(path):
        yield ScriptLine(body)
    elif holds_records(path):
        for record in stream_records(path, Run(None, [])):
            if record.body and prompt_text(record.body):
                api = record.traits.api if record.traits else None
                lasted_ms = record.e2e_ms or record.waited_ms or record.ttft_ms or 0.0
                yield ScriptLine(
                    record.body,
                    api_named(api) if api and api in API_NAMES else None,
                    record.due_at,
                    record.due_at + lasted_ms / 1000,
                    record.output_tokens,
                )
    else:
        for logged in read_logged(path):
            # With no end known, each is taken to have ended before the next was sent.
            yield ScriptLine(logged.body, None, logged.at_s, logged.at_s)


def _shapes(path: Path) -> list[RequestShape]:
    """Empty if it is no file of timed requests either."""
    try:
        loaded = load([path])
    except InputError:
        return []
    if loaded.info and loaded.info.examination:
        raise InputError(f"{path} holds the doctor's probes, not your traffic. Leave --like out.")
    table = loaded.table
    tokens = table.prompt_tokens
    tokens = np.where(np.isnan(tokens), table["prompt_bytes"] / BYTES_PER_TOKEN, tokens)
    shared = np.fmax(table["shared_share"] * tokens, table["cached_tokens"])
    shared = np.nan_to_num(np.fmax(shared, table["planned_cached_tokens"]))
    columns = (tokens, shared, table["output_tokens"], table["conversation"])
    rows = np.flatnonzero((tokens >= 1) & (tokens <= _MOST_MADE_UP_TOKENS))[:MOST_REQUESTS]
    known = (
        [None if math.isnan(value) else value for value in column[rows].tolist()]
        for column in (*columns, table.due_at, table.ended_at)
    )
    return [
        RequestShape(round(size or 0), round(common or 0), round(output or 0) or None, *rest)
        for size, common, output, *rest in zip(*known, strict=True)
    ]
