"""A table's columns of text, and which of them become tags."""

import contextlib
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ttft.inputs import cells
from ttft.inputs.batches import SAMPLE_ROWS, Batch
from ttft.inputs.names import Kind, Meaning
from ttft.record.scrubbing import is_secret
from ttft.record.table import TAG
from ttft.record.tabulate import MAX_OWN_NAMES

_MAX_LABEL_CHARS = 200
# Another column is a tag if its first rows hold a few short words, which keeps prompts out.
_MAX_TAG_VALUES = 100
_MIN_ROWS_A_TAG_VALUE = 4
_MAX_TAG_CHARS = 48
# Nobody asked for such a tag, so a heading that only may be private is enough to leave it out.
_PRIVATE_HEADING = re.compile(
    r"(?i)key|auth|prompt|message|text|content|mail|(client|user|remote|source).?(ip|addr)"
)
# The conditions of an experiment, by which people also group and export their rows.
_ALSO_TAGS = ("concurrency", "cache_hit")


def tags_in(batch: Batch, meanings: dict[str, Meaning]) -> dict[str, Meaning]:
    tags: dict[str, Meaning] = {}
    for heading, column in batch.columns.items():
        is_private = _PRIVATE_HEADING.search(heading)
        is_taken = heading in meanings and meanings[heading].name not in _ALSO_TAGS
        if not heading or is_taken or is_private or len(tags) == MAX_OWN_NAMES:
            continue
        sample = texts_of(column[:SAMPLE_ROWS])
        values = set(sample) - {""}
        is_few = 0 < len(values) <= min(_MAX_TAG_VALUES, len(sample) / _MIN_ROWS_A_TAG_VALUE)
        is_short = is_few and max(map(len, values)) <= _MAX_TAG_CHARS
        if is_short and not any(is_secret(heading, value) for value in values):
            tags[heading] = Meaning(TAG + heading, Kind.TEXT)
    return tags


def texts_of(column: Sequence[Any]) -> list[str]:
    if isinstance(column, np.ndarray):
        column = column.tolist()
    with contextlib.suppress(TypeError):
        if "".join(column).isascii():
            return list(column)
    return list(map(_text, column))


def _text(cell: object) -> str:
    if cell is None:
        return ""
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, bool | list | dict):
        cell = json.dumps(cell, ensure_ascii=False, separators=(",", ":"), default=str)
    return str(cell).encode(errors="replace").decode()  # JSON may hold half a surrogate pair.


def label_of(text: str | None, name: str) -> str | None:
    text = unicodedata.normalize("NFC", text or "").strip()
    if text.lower() in cells.EMPTY and not (name == "region" and text.lower() == "na"):
        return None
    if name == "tools":
        parts = text.strip("[]").replace(";", ",").replace("|", ",").split(",")
        text = ",".join(part.strip(" '\"") for part in parts)
    # An export's guard against formulas is not part of the text.
    return (text[1:] if text[:2] in ("'=", "'+", "'-", "'@") else text)[:_MAX_LABEL_CHARS]
