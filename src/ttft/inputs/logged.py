"""Request bodies of any API, from a log of any size, with any times and counts that it has."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ttft.apis.request import Body
from ttft.apis.segments import Segment, segments_of
from ttft.errors import InputError
from ttft.inputs import cells, times
from ttft.inputs.documents import values_in
from ttft.inputs.names import first_of
from ttft.inputs.text import text_blocks
from ttft.workload.lengths import MAX_TOKENS

_WRAPPERS = ("body", "params", "request")  # Of a batch file's entry, or of a record.
_TIMES = ("due_at", "timestamp", "request_received_at", "created_at", "time", "ts")


class Logged(NamedTuple):
    line: int
    model: str
    segments: list[Segment]
    at_s: float | None
    tokens: int | None  # As the server counted them.
    body: Body


def logged_body(value: object, path: Path, line: int) -> Logged:
    """Checks that it holds a prompt. Its time is left unknown."""
    entry = value if isinstance(value, dict) else {}
    body = next((entry[name] for name in _WRAPPERS if isinstance(entry.get(name), dict)), entry)
    try:
        segments = segments_of(body)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {line}: the body can't be read ({error}).") from None
    if not segments:
        raise InputError(
            f"{path}, line {line}: not a request body (no messages, prompt, input or contents)."
        )
    tokens = entry.get("input_tokens")
    tokens = tokens if isinstance(tokens, int) and 0 < tokens <= MAX_TOKENS else None
    return Logged(line, str(body.get("model", "")), segments, None, tokens, body)


def read_logged(path: Path, with_times: bool = True) -> Iterator[Logged]:
    has_records = has_bodies = False
    spelled_s: dict[str, float] | None = None
    for line, value in values_in(text_blocks(path), path):
        entry = value if isinstance(value, dict) else {}
        if entry.get("type") in ("request", "run", "paint") and "body" not in entry:
            has_records = True
            continue
        has_bodies = True
        time = first_of(entry, _TIMES) if with_times else None
        at_s = cells.plain_number(time, is_time=True)
        at_s /= times.units_per_s(at_s)
        if math.isnan(at_s) and isinstance(time, str):
            spelled_s = _spelled_times_s(path) if spelled_s is None else spelled_s
            at_s = spelled_s.get(time, math.nan)
        yield logged_body(value, path, line)._replace(at_s=at_s if math.isfinite(at_s) else None)
    if has_records and not has_bodies:
        raise InputError(
            f"{path} holds no request bodies. Its records keep no prompts: use "
            "ttft.configure(keep_prompts=True), or ttft proxy --keep-prompts."
        )
    if not has_bodies:
        raise InputError(f"{path} holds no request bodies.")


def _spelled_times_s(path: Path) -> dict[str, float]:
    """A pass of its own, as only all the dates together show their order. A pipe allows none."""
    lines: dict[str, int] = {}
    for line, value in values_in(text_blocks(path), path) if path.is_file() else ():
        if isinstance(value, dict) and isinstance(text := first_of(value, _TIMES), str):
            lines.setdefault(text, line)
    texts = list(lines)
    spelled = times.spelled_times(texts, lambda place: f"{path}, line {lines[texts[place]]}")
    return dict(zip(texts, spelled.seconds.tolist(), strict=True))
