"""Streaming request bodies from a log of any size, with any times and counts that it has."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from ttft.apis.request import Body
from ttft.apis.segments import Segment, segments_of
from ttft.errors import InputError
from ttft.inputs.bodies import unwrapped
from ttft.inputs.documents import streamed_values
from ttft.inputs.moments import EPOCH_UNITS_PER_S

_TIMES = ("due_at", "timestamp", "request_received_at", "created_at", "time", "ts")


class Logged(NamedTuple):
    line: int
    model: str
    segments: list[Segment]
    at_s: float | None
    tokens: int | None  # As the server counted them.
    body: Body


def read_logged(path: Path) -> Iterator[Logged]:
    has_records = has_bodies = False
    for line, value in streamed_values(path):
        entry = value if isinstance(value, dict) else {}
        if entry.get("type") in ("request", "run", "paint") and "body" not in entry:
            has_records = True
            continue
        body = unwrapped(entry)
        try:
            segments = segments_of(body)
        except (RecursionError, UnicodeError) as error:
            raise InputError(f"{path}, line {line}: the body can't be read ({error}).") from None
        if not segments:
            raise InputError(
                f"{path}, line {line}: not a request body (no messages, prompt, input or contents)."
            )
        tokens, has_bodies = entry.get("input_tokens"), True
        tokens = tokens if isinstance(tokens, int) and 0 < tokens < 1 << 40 else None
        yield Logged(line, str(body.get("model", "")), segments, _time(entry), tokens, body)
    if not has_bodies:
        hint = (
            " Its records keep no prompts: use ttft.configure(keep_prompts=True), or "
            "ttft proxy --keep-prompts."
        ) * has_records
        raise InputError(f"{path} holds no request bodies.{hint}")


def _time(entry: Body) -> float | None:
    value = next((entry[name] for name in _TIMES if name in entry), None)
    try:
        if isinstance(value, str) and ":" in value:
            moment = datetime.fromisoformat(value)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        seconds = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None
    return next((seconds / per_s for least, per_s in EPOCH_UNITS_PER_S if seconds > least), seconds)
