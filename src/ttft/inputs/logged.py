"""Request bodies of any API, from a log of any size, with any times and counts that it has."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from ttft.apis.known import API_NAMES
from ttft.apis.request import Body
from ttft.apis.segments import Segment, segments_of
from ttft.errors import InputError
from ttft.inputs import cells, times
from ttft.inputs.documents import values_in
from ttft.inputs.names import first_of
from ttft.inputs.text import line_blocks, text_blocks
from ttft.workload.lengths import MAX_TOKENS

# Of a batch file's entry, of a record, or of LiteLLM's spend log.
_WRAPPERS = ("body", "params", "request", "proxy_server_request")
_TIMES = ("due_at", "timestamp", "request_received_at", "created_at", "time", "ts")
_OUR_LINES = ("request", "run", "paint", "side")
_OUR_OPENING = re.compile(rf'\{{"type": ?"({"|".join(_OUR_LINES)})", ?"version"')
# What LiteLLM's spend log has for messages, by default.
_NOT_STORED: tuple[object, ...] = ("{}", {})


class Logged(NamedTuple):
    line: int
    model: str
    segments: list[Segment]
    at_s: float | None
    tokens: int | None  # As the server counted them.
    body: Body
    cached_tokens: int | None = None  # As the server counted them.
    client: str | None = None
    api: str | None = None


class NoBodiesError(InputError):
    """The file tells of requests, but holds none of their prompts."""


def _wrapped(entry: Body) -> Body | None:
    return next((entry[name] for name in _WRAPPERS if isinstance(entry.get(name), dict)), None)


def _encodable(body: Body) -> Body:
    """JSON may hold half a surrogate pair, as a text cut inside an emoji does. It becomes "?"."""
    try:
        msgspec.json.encode(body)
    except UnicodeEncodeError:
        return dict(json.loads(json.dumps(body, ensure_ascii=False).encode(errors="replace")))
    return body


def logged_body(value: object, path: Path, line: int) -> Logged:
    """Checks that it holds a prompt. Its time is left unknown."""
    entry = value if isinstance(value, dict) else {}
    try:
        body = _encodable(_wrapped(entry) or entry)
        segments = segments_of(body)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {line}: the body can't be read ({error}).") from None
    if not segments:
        raise InputError(
            f"{path}, line {line}: not a request body (no messages, prompt, input or contents)."
        )
    tokens = entry.get("input_tokens")
    tokens = tokens if isinstance(tokens, int) and 0 < tokens <= MAX_TOKENS else None
    logged = Logged(line, str(body.get("model", "")), segments, None, tokens, body)
    if entry.get("type") != "request":  # Others may count cached tokens apart from the input.
        return logged
    cached_tokens, traits = entry.get("cached_tokens"), entry.get("traits")
    traits = traits if isinstance(traits, dict) else {}
    client, api = traits.get("client"), traits.get("api")
    return logged._replace(
        cached_tokens=max(cached_tokens, 0) if isinstance(cached_tokens, int) else None,
        client=client if isinstance(client, str) else None,
        api=api if api in API_NAMES else None,
    )


def holds_records(path: Path) -> bool:
    """Whether it is ttft's own file, and no pipe, so that it can be read twice."""
    return path.is_file() and bool(_OUR_OPENING.match(next(text_blocks(path), "")))


def _entries(path: Path) -> Iterator[tuple[int, object]]:
    if not holds_records(path):
        yield from values_in(text_blocks(path), path)
        return
    for first, block in line_blocks(path):
        for line, text in enumerate(block.split("\n"), first):
            # The reader of records tells a torn line from a bad file, and warns of it.
            with contextlib.suppress(ValueError, RecursionError):
                yield line, json.loads(text)


def read_logged(path: Path, with_times: bool = True) -> Iterator[Logged]:
    has_bodies = False
    how_to_keep = None
    spelled_s: dict[str, float] | None = None
    for line, value in _entries(path):
        entry = value if isinstance(value, dict) else {}
        if entry.get("type") in _OUR_LINES and "body" not in entry:
            how_to_keep = (
                "Its records keep no prompts: use ttft.configure(keep_prompts=True), or "
                "ttft proxy --keep-prompts."
            )
            continue
        if entry.get("messages") in _NOT_STORED and not _wrapped(entry):
            how_to_keep = (
                "The prompts were not stored: in LiteLLM's general_settings, set "
                "store_prompts_in_spend_logs."
            )
            continue
        has_bodies = True
        time = first_of(entry, _TIMES) if with_times else None
        at_s = cells.plain_number(time, is_time=True)
        at_s /= times.units_per_s(at_s)
        if math.isnan(at_s) and isinstance(time, str):
            spelled_s = _spelled_times_s(path) if spelled_s is None else spelled_s
            at_s = spelled_s.get(time, math.nan)
        yield logged_body(value, path, line)._replace(at_s=at_s if math.isfinite(at_s) else None)
    if how_to_keep and not has_bodies:
        raise NoBodiesError(f"{path} holds no request bodies. {how_to_keep}")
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
    return dict(zip(texts, spelled.tolist(), strict=True))
